"""The forms in which an image is cached: the options, and the payload of each."""

from __future__ import annotations

import io
import operator
import pickle
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from PIL import ExifTags, Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize

from onecopy.errors import ArgumentError
from onecopy.memory.codec import Pixels
from onecopy.memory.libc import Buffer, Bytes
from onecopy.transforms.imaging.decode import Info, Jpeg, check_whole, open_rgb, read_info
from onecopy.transforms.imaging.jpeg import indexed
from onecopy.transforms.imaging.resize import resize_exactly

Size = int | tuple[int, int]
Interpolation: TypeAlias = str | InterpolationMode

STORES = ("file", "pixels", "jpeg")
JPEG_QUALITY = 90
MAX_SIDE = 16384
_MAX_EXIF_BYTES = 65533  # One JPEG marker holds it.
_SHAPE = struct.Struct("<II24x")  # height and width; then RGB rows; then a pickle of the image's `info`
PIXELS_OFFSET = _SHAPE.size


@dataclass(frozen=True)
class ImageStore:
    store: str
    size: tuple[int, ...] | None  # the shorter side, or the height and width
    interpolation: str

    @classmethod
    def of(cls, store: str | None, size: object, interpolation: Interpolation) -> ImageStore:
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

    def describe(self, *, own_loader: bool = False) -> str:
        """Name the stored form for people."""
        size = "" if self.size is None or self.store == "file" else f" at {'x'.join(map(str, self.size))}"
        return ("loader's result" if own_loader and self.store == "pixels" else self.store) + size

    def resized(self, image: object) -> Any:
        return (
            image
            if self.size is None
            else resize(image, list(self.size), InterpolationMode(self.interpolation))
        )

    def from_file(self, data: Bytes) -> list[Buffer]:
        if self.store == "file":
            check_whole(data)
            return indexed(data)
        return self._from_pixels(*self._decode_and_resize(data))

    def from_image(self, image: Image.Image) -> list[Buffer]:
        return self._from_pixels(np.asarray(self.resized(image)), image.info)

    def _from_pixels(self, pixels: Bytes, info: Info) -> list[Buffer]:
        if self.store == "jpeg":
            image = Image.fromarray(pixels)
            image.info = info
            return indexed(encode_jpeg(image, **_metadata(image)))
        return [_SHAPE.pack(*pixels.shape[:2]), pixels.reshape(-1), pickle.dumps(info)]

    def _decode_and_resize(self, data: Bytes) -> tuple[Bytes, Info]:
        """Return the pixels and the `info` of `self.resized(open_rgb(data))`, by the quickest way."""
        if (jpeg := Jpeg.parse(data)) is None:
            image = self.resized(open_rgb(data))
            return np.asarray(image), image.info
        info = read_info(data)
        return resize_exactly(jpeg, self._resized_shape(*jpeg.shape[:2]), self.interpolation), info

    def _resized_shape(self, height: int, width: int) -> tuple[int, int]:
        if self.size is None:
            return height, width
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = self.size[0], int(self.size[0] * max(height, width) / min(height, width))
        return (long, short) if width <= height else (short, long)

    def to_image(self, payload: Bytes) -> Image.Image:
        if self.store != "pixels":
            image = open_rgb(payload)
            return self.resized(image) if self.store == "file" else image
        stored = _stored_pixels(payload)
        height, width, _ = stored.array.shape
        image = Image.frombytes("RGB", (width, height), payload[_SHAPE.size :].data)
        image.info = stored.info
        return image

    def to_lazy_image(self, payload: Bytes) -> Pixels | Jpeg:
        """Return the image with as little work as can be: a view, or a JPEG that is yet to be decoded."""
        if self.store == "pixels":
            return _stored_pixels(payload)
        if self.store == "file" and self.size is not None:
            return Pixels(*self._decode_and_resize(payload))
        return Jpeg.parse(payload) or Pixels(np.asarray(open_rgb(payload)), read_info(payload))


def _stored_pixels(payload: Bytes) -> Pixels:
    height, width = _SHAPE.unpack_from(payload)  # type: ignore[arg-type]
    array: Bytes = np.ndarray((height, width, 3), np.uint8, payload, _SHAPE.size)
    return Pixels(array, pickle.loads(payload[_SHAPE.size + array.size :].data))


def encode_jpeg(image: Image.Image, **metadata: bytes) -> bytes:
    output = io.BytesIO()
    image.save(output, "JPEG", quality=JPEG_QUALITY, **metadata)
    return output.getvalue()


def _metadata(image: Image.Image) -> dict[str, bytes]:
    """Return the EXIF and the colour profile, which transforms such as `exif_transpose` read."""
    exif = image.info.get("exif", b"")
    if not (isinstance(exif, bytes) and exif.startswith(b"Exif") and len(exif) <= _MAX_EXIF_BYTES):
        exif = b""
    # PNG and WebP files, and XMP, hold the orientation in ways that a JPEG cannot take over as they are.
    with suppress(Exception):  # Broken metadata is no reason to lose the pixels.
        tags, kept = image.getexif(), Image.Exif()
        kept.load(exif)
        if not exif and tags and len(whole := tags.tobytes()) <= _MAX_EXIF_BYTES:
            exif = whole
        elif (orientation := tags.get(ExifTags.Base.Orientation)) != kept.get(ExifTags.Base.Orientation):
            kept[ExifTags.Base.Orientation] = orientation
            exif = kept.tobytes()
    return {"exif": exif, "icc_profile": image.info.get("icc_profile") or b""}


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
