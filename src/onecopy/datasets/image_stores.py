"""The forms in which an image is cached: the options, and the payload of each."""

from __future__ import annotations

import operator
import pickle
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize

from onecopy.errors import ArgumentError
from onecopy.imaging.decode import Jpeg, check_whole, encode_jpeg, open_rgb, read_info
from onecopy.memory.libc import Buffer, Bytes

STORES = ("file", "pixels", "jpeg")
JPEG_QUALITY = 90
MAX_SIDE = 16384
_SHAPE = struct.Struct("<II24x")  # height and width; then RGB rows; then a pickle of the image's `info`


@dataclass(frozen=True)
class ImageForm:
    store: str
    size: tuple[int, ...] | None  # the shorter side, or the height and width
    interpolation: str

    @classmethod
    def of(cls, store: str | None, size: Any, interpolation: Any) -> ImageForm:
        if store is not None and store not in STORES:
            raise ArgumentError(f"store is {store!r}. It must be 'file', 'pixels' or 'jpeg'.")
        try:
            mode = InterpolationMode(
                interpolation.lower() if isinstance(interpolation, str) else interpolation
            )
        except ValueError:
            known = ", ".join(repr(mode.value) for mode in InterpolationMode)
            raise ArgumentError(f"interpolation is {interpolation!r}. It must be one of {known}.") from None
        sides = None if size is None else _sides(size)
        return cls(store or ("pixels" if sides else "file"), sides, mode.value if sides else "bilinear")

    @property
    def key(self) -> tuple[object, ...]:
        """What decides the stored bytes. A file is stored as it is, whatever size it is read at."""
        return ("file",) if self.store == "file" else (self.store, self.size, self.interpolation)

    def resized(self, image: Any) -> Any:
        return (
            image
            if self.size is None
            else resize(image, list(self.size), InterpolationMode(self.interpolation))
        )

    def from_file(self, data: Bytes) -> list[Buffer]:
        if self.store == "file":
            check_whole(data)
            return [data]
        return self.from_image(open_rgb(data))

    def from_image(self, image: Image.Image) -> list[Buffer]:
        image = self.resized(image)
        if self.store == "jpeg":
            return [encode_jpeg(image, JPEG_QUALITY)]
        return [_SHAPE.pack(image.height, image.width), image.tobytes(), pickle.dumps(image.info)]

    def to_image(self, payload: Bytes) -> Image.Image:
        if self.store != "pixels":
            image = open_rgb(payload)
            return self.resized(image) if self.store == "file" else image
        height, width = _SHAPE.unpack_from(payload)  # type: ignore[arg-type]
        image = Image.frombytes("RGB", (width, height), payload[_SHAPE.size :].data)
        image.info = self.to_info(payload)
        return image

    def to_info(self, payload: Bytes) -> Any:
        if self.store != "pixels":
            return read_info(payload)
        height, width = _SHAPE.unpack_from(payload)  # type: ignore[arg-type]
        return pickle.loads(payload[_SHAPE.size + 3 * height * width :].data)

    def to_pixels(self, payload: Bytes) -> Bytes | Jpeg:
        """Return the image with as little work as can be: a view, or a JPEG that is yet to be decoded."""
        if self.store == "pixels":
            height, width = _SHAPE.unpack_from(payload)  # type: ignore[arg-type]
            return np.ndarray((height, width, 3), np.uint8, payload, _SHAPE.size)
        whole = self.store == "jpeg" or self.size is None
        return (whole and Jpeg.parse(payload)) or np.asarray(self.to_image(payload))


def _sides(size: Any) -> tuple[int, ...]:
    try:
        sides = tuple(map(operator.index, size if isinstance(size, list | tuple) else [size]))
    except TypeError:
        sides = ()
    if len(sides) not in (1, 2) or not all(0 < side <= MAX_SIDE for side in sides):
        raise ArgumentError(
            f"size is {size!r}. Give the shorter side or (height, width), in pixels from 1 to {MAX_SIDE}."
        )
    return sides
