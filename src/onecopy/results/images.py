"""`size=` and `store=` for `cache` and `memoize`, which act on the one image inside a sample or result."""

from __future__ import annotations

import copy
import io
import pickle
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from onecopy.datasets.images.image_store import ImageStore, Size, encode_jpeg
from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.memory import codec
from onecopy.memory.libc import Bytes
from onecopy.stored_names import pickled_by_stored_name
from onecopy.transforms.imaging.decode import Jpeg, open_rgb

_GEOMETRY_NAMES = re.compile(
    r"(^|_)((b|bnd)?box(es)?|masks?|keypoints?|landmarks?|segmentations?|polygons?)$", re.IGNORECASE
)
_NO_IMAGE = (
    "size= and store= act on a PIL image, or on a uint8 array of shape (height, width) or "
    "(height, width, channels)"
)


@dataclass(frozen=True)
class ResultImages:
    """Resizes and encodes the image in each result that is about to be stored."""

    image_store: ImageStore

    @classmethod
    def of(cls, size: Size | None, store: str | None, interpolation: str = "bilinear") -> ResultImages | None:
        """Check the user's arguments. Returns None if they ask for no change."""
        if store not in (None, "pixels", "jpeg"):
            raise ArgumentError(f"store is {store!r}. Here it must be 'pixels' or 'jpeg'.")
        image_store = ImageStore.of(store, size, interpolation)
        return None if size is None and store != "jpeg" else cls(image_store)

    @property
    def key(self) -> tuple[object, ...]:
        """What a cache's key must hold of these options."""
        return self.image_store.key

    def arguments(self) -> dict[str, Any]:
        """Return what `of` takes."""
        return {name: getattr(self.image_store, name) for name in ("size", "store", "interpolation")}

    def prepare(self, result: object) -> Any:
        """Return what to give `codec.encode` in place of `result`, which is left as it is.

        Only `codec.decode` makes a usable value of it again, with an image of the original type.
        """
        image = self._find_image(result)
        stored: object = self._resized(image)
        if self.image_store.store == "jpeg":
            stored = _AsJpeg(stored)
        return copy.deepcopy(result, {id(image): stored})

    def _find_image(self, result: object) -> Image.Image | Bytes:
        found = _Contents(result)
        if not found.images:
            raise UnsupportedError(
                f"{_NO_IMAGE}, and this {type(result).__name__} holds none. Return the image in one of "
                "those forms, or leave them out."
            )
        if len(found.images) > 1:
            raise UnsupportedError(
                f"size= and store= act on one image, and this {type(result).__name__} holds "
                f"{len(found.images)} images or masks. Leave them out, and resize in your own code."
            )
        if found.geometry and self.image_store.size is not None:
            raise UnsupportedError(
                f"size= would resize the image but not {found.geometry} beside it, which may be a mask or "
                "boxes. Leave size out, and resize both in your own code."
            )
        return next(iter(found.images.values()))

    def _resized(self, image: Image.Image | Bytes) -> Image.Image | Bytes:
        resize = self.image_store.resized
        if isinstance(image, Image.Image) or self.image_store.size is None:
            return resize(image)  # type: ignore[no-any-return]
        if image.ndim == 2 or image.shape[2] == 3:
            return np.asarray(resize(Image.fromarray(image)))
        # One channel at a time, since Pillow would take a second or fourth one for transparency.
        return np.dstack([resize(Image.fromarray(plane)) for plane in image.transpose(2, 0, 1)])


class _Contents(pickle.Pickler):
    """The images in a value, and what looks like their masks or boxes. A pickler meets all that is stored."""

    def __init__(self, value: object) -> None:
        super().__init__(io.BytesIO(), protocol=5)
        self.images: dict[int, Image.Image | Bytes] = {}
        self.geometry = ""
        try:
            self.dump(value)
        except Exception as error:
            raise UnsupportedError(
                f"the result cannot be pickled ({error}). Return arrays, tensors, images or plain values."
            ) from error

    def persistent_id(self, value: Any) -> bool | None:
        """Note a value. Any answer but None keeps the pickler from looking inside it."""
        if is_storable_image(value):
            self.images[id(value)] = value
            return True
        if isinstance(value, np.ndarray | torch.Tensor):
            if sum(side != 1 for side in value.shape) > 1 or _is_box(value.reshape(-1)[:5].tolist()):
                self.geometry = self.geometry or f"the {type(value).__name__} of shape {tuple(value.shape)}"
            return True
        if isinstance(value, dict):
            for key, item in value.items():
                if isinstance(key, str) and _GEOMETRY_NAMES.search(key) and not _is_flag_or_name(item):
                    self.geometry = self.geometry or repr(key)
        elif isinstance(value, list | tuple) and _is_box(value):
            self.geometry = self.geometry or f"the four numbers {value!r}"
        return None


def is_storable_image(value: object) -> bool:
    return isinstance(value, Image.Image) or (
        type(value) in (np.ndarray, np.memmap)
        and isinstance(value, np.ndarray)
        and value.dtype == np.uint8
        and value.size > 0
        and (value.ndim == 2 or (value.ndim == 3 and value.shape[2] <= 4))
    )


def _is_box(values: list[Any] | tuple[Any, ...]) -> bool:
    """Tell four coordinates in pixels from four labels or fractions, which no resize changes."""
    return len(values) == 4 and all(isinstance(value, Real) for value in values) and max(values) > 1


def _is_flag_or_name(value: object) -> bool:
    return value is None or isinstance(value, bool | str)


class _AsJpeg:
    """Pickles as a JPEG, and is unpickled as the image or array that it was made from."""

    def __init__(self, image: Any) -> None:
        self._info: dict[Any, Any] | None
        if isinstance(image, Image.Image):
            self._shape, self._info, kind = None, image.info, f"has mode {image.mode}"
        else:
            self._shape, self._info, kind = image.shape, None, f"has shape {image.shape}"
            image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image)
        if image.mode not in ("RGB", "L"):
            raise UnsupportedError(
                f"store='jpeg' holds RGB and gray images, and this one {kind}. Use store='pixels'."
            )
        self._mode, self._data = image.mode, encode_jpeg(image)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_jpeg, (np.frombuffer(self._data, np.uint8), self._mode, self._shape, self._info)


@pickled_by_stored_name
def _from_jpeg(
    data: Bytes, mode: str, shape: tuple[int, ...] | None, info: dict[Any, Any] | None
) -> Image.Image | Bytes | Jpeg:
    if codec.is_lazy(data) and mode == "RGB" and shape is None and (whole := Jpeg.parse(data)):
        return whole
    image = open_rgb(data) if mode == "RGB" else open_rgb(data).getchannel(0)
    if shape is not None:
        return np.array(image).reshape(shape)
    image.info = info or {}
    return image
