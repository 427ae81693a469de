"""An image on its way through fused steps: bytes, and what is still to be done to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from onecopy.memory.libc import Bytes
from onecopy.samples import PENDING, SCALARS, items_of, replace_at
from onecopy.system.recycling import empty_sample
from onecopy.system.torch_internals import pytree_containers, tree_map_only
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.decode import Jpeg
from onecopy.transforms.imaging.forms import (
    RGB,
    STORAGE_DTYPES,
    AnyImage,
    ImageType,
    pixels_of,
    size_of,
    to_pil,
    to_tensor,
)
from onecopy.transforms.imaging.patches import write_patches
from onecopy.transforms.imaging.render import render_frame

# A source may wait for its batch if it has at most this many times the pixels of its result.
_MOST_WAITING_RATIO = 4


class LazyImage(Geometry):
    """Stands for the image of `type` that the library would hold. Its source is never written to."""

    def __init__(
        self, source: Bytes | Jpeg, type: ImageType = RGB, info: dict[Any, Any] | None = None
    ) -> None:
        self.source = source  # (height, width, channels)
        self.type, self.channels = type, type.channels
        self.info = info  # of a PIL image: an unknown step may read its EXIF data
        self._borrowed: AnyImage | None = None  # the user's image, until we have a source of our own
        self._reset(source.shape[0], source.shape[1])

    @classmethod
    def of(cls, image: AnyImage, image_type: ImageType) -> LazyImage:
        """Start from a real image, of which only the part that is needed will be converted."""
        info = image.info if isinstance(image, Image.Image) else None
        if info is not None and (pending := vars(image).get(PENDING)) and (lazy := pending.resumed(image)):
            lazy.info = info
            return lazy  # type: ignore[no-any-return]
        lazy = cls(_NO_PIXELS, image_type, info)
        lazy._borrowed = image
        lazy._reset(*size_of(image))
        return lazy

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.type.channels

    @property
    def is_encoded(self) -> bool:
        return type(self.source) is Jpeg

    def pixels(self) -> Bytes:
        """Return the bytes with the geometry applied. They may be a view of the source."""
        self._take_borrowed()
        source = self.source
        if type(source) is np.ndarray and self._is_only_cropped():
            return source[self.top : self.top + self.height, self.left : self.left + self.width]
        return self._new_pixels()

    def set_pixels(self, pixels: Bytes) -> None:
        self.source, self._borrowed, self.edits, self._reads_source = pixels, None, (), True
        self._reset(pixels.shape[0], pixels.shape[1])

    def _is_only_cropped(self) -> bool:
        return self.filter is None and not (self.edits or self.fill or self.hflip or self.vflip)

    def resize_in_cache(self, height: int, width: int, mode: str) -> bool:
        """Leave a leading resize to an image that is not decoded yet, whose cache may hold the result."""
        image: Any = self._borrowed
        # torch picks other nearest pixels than Pillow does.
        if not self._is_only_cropped() or self.type.kind != "pil":
            return False
        pending = vars(image).get(PENDING) if isinstance(image, Image.Image) else None
        if not pending or image.size != (self.width, self.height):
            return False
        if (resized := pending.resized(image, (width, height), mode)) is not None:
            self.set_pixels(resized if type(resized) is np.ndarray else pixels_of(resized))
        return resized is not None

    def apply_library(self, function: Callable[[Any], AnyImage]) -> None:
        """Have the library move the bytes, where no kernel of ours gives its exact result."""
        pixels = self.pixels()
        if self.type.is_tensor:
            self.set_pixels(pixels_of(function(torch.from_numpy(pixels.transpose(2, 0, 1).copy()))))
        else:
            self.set_pixels(pixels_of(function(to_pil(pixels))))

    def release_source(self) -> None:
        """Let go of the user's image, which may change, and of a large one that waits for a small crop."""
        if isinstance(self._borrowed, Image.Image):  # Its pixels come as a copy.
            self._take_borrowed()
        source = self.source
        limit = _MOST_WAITING_RATIO * self.height * self.width * self.type.channels
        if self._borrowed is not None or (type(source) is np.ndarray and _whole_size(source) > limit):
            self.set_pixels(self._new_pixels())

    def write(self, out: NDArray[Any], channels_last: bool = False) -> None:
        """Write into a (channels, height, width) array, or (height, width, channels) if `channels_last`.

        An array of bytes gets the bytes alone, without the floats and patches.
        """
        self._take_borrowed()
        floats = None if out.dtype == np.uint8 else self.type.floats
        render_frame(self.source, out, *self.recipe(), channels_last, floats)
        if self.patches and floats is not None:
            write_patches(self.patches, out.transpose(2, 0, 1) if channels_last else out)

    def finish(self) -> AnyImage:
        """Return the real image, which shares no memory with the source."""
        kind, dtype = self.type.kind, self.type.dtype
        if kind == "array":
            return self._new_pixels()
        if kind == "pil":
            image = to_pil(self.pixels())
            image.info = dict(self.info or ())
            return image
        planes, sample = empty_sample((self.type.channels, self.height, self.width), STORAGE_DTYPES[dtype])
        self.write(planes)
        return to_tensor(sample, self.type)

    def _new_pixels(self) -> Bytes:
        self._take_borrowed()
        pixels = np.empty((self.height, self.width, self.channels), np.uint8)
        if pixels.size:
            self.write(pixels, channels_last=True)
        return pixels

    def _take_borrowed(self) -> None:
        """Get a source of our own: the cache's bytes if the image is not decoded, or else its pixels."""
        pending = isinstance(self._borrowed, Image.Image) and vars(self._borrowed).get(PENDING)
        if pending and (stored := pending.source(self._borrowed)) is not None:
            self.source, self._borrowed = stored, None
        if self._borrowed is None:
            return
        top, left, height, width, *rest = self.edits[0].values if self.edits else self.frame()
        self.source, self._borrowed = pixels_of(self._borrowed, (top, left, height, width)), None
        if self.edits:
            self.edits = (self.edits[0]._replace(values=(0, 0, height, width, *rest)), *self.edits[1:])
        else:
            self.top = self.left = 0


_NO_PIXELS = np.empty((0, 0, 0), np.uint8)


def _whole_size(pixels: Bytes) -> int:
    """Count the bytes that an array keeps alive, unless it is a view of a flat buffer such as the cache."""
    base = pixels.base
    return int(base.size if type(base) is np.ndarray and base.ndim > 1 else pixels.size)


def finished(value: Any) -> Any:
    """Return a sample with a real image in place of each lazy one. All else stays the very same object."""
    kind = type(value)
    if kind is LazyImage:
        return value.finish()
    if (items := items_of(value)) is None:
        return tree_map_only(LazyImage, LazyImage.finish, value) if kind in pytree_containers else value
    for key, item in [(key, item) for key, item in items if type(item) not in SCALARS]:
        if (real := finished(item)) is not item:
            value = replace_at(value, (key,), real)
    return value
