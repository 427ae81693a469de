"""Image files to RGB pixels, as torchvision's default loader gives them. EXIF orientation is ignored.

Each function takes a bare file, or a JPEG with our index before it. Three decoders give the same pixels:
the C extension's is the quickest, simplejpeg also reads progressive JPEGs, and Pillow reads all the rest.
"""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from onecopy.memory.libc import Bytes
from onecopy.system.patches import storing
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.deferred import simplejpeg
from onecopy.transforms.imaging.jpeg import file_of, size_of
from onecopy.transforms.imaging.table import ROW

Info = dict[Any, Any]  # Pillow's `Image.info`

_END_OF_JPEG = b"\xff\xd9"


class DecodeError(OSError):
    """A file is no image, or not a whole one."""


class ClippingError(DecodeError):
    """A gray image has values that are no bytes, which Pillow would cut off to make it RGB."""


def open_rgb(data: Bytes) -> Image.Image:
    """Decode with Pillow, which also enforces its limit on pixels per image."""
    with _opened(data) as image:
        rgb = image.convert("RGB")
    if image.mode.startswith(("I", "F")):  # Pillow scales all other deep images as it reads them.
        values = np.asarray(image)
        if not np.array_equal(values, np.asarray(rgb.getchannel(0))):
            raise ClippingError(
                f"its values run from {values.min():g} to {values.max():g}, and RGB holds only whole numbers "
                "from 0 to 255. Give the dataset a loader= of your own that scales them or returns an array, "
                "with the files in a local folder"
            )
    return rgb


def decode_with_library(data: Bytes) -> Bytes:
    """Return the pixels of a file that the C extension cannot read."""
    if Jpeg.parse(data):
        # Strict, since otherwise a fatal error that follows a warning passes, with the pixels unwritten.
        with suppress(ValueError):
            pixels: Bytes = simplejpeg.decode_jpeg(file_of(data), strict=True)
            return pixels
    return np.asarray(open_rgb(data))


def read_info(data: Bytes) -> Info:
    """Return what Pillow finds in a file's header, such as its EXIF data."""
    with _opened(data) as image:
        return image.info


@contextmanager
def _opened(data: Bytes) -> Iterator[Image.Image]:
    try:
        with storing():  # These bytes have a cache of their own.
            image = Image.open(io.BytesIO(file_of(data)))  # type: ignore[arg-type]
        yield image
    except UnidentifiedImageError:
        raise DecodeError(
            "the file is " + ("in no format that Pillow knows" if len(data) else "empty")
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise DecodeError(error) from error


def check_whole(data: Bytes) -> None:
    """Raise unless a file is a whole image. A JPEG with a header and an end is spared the decoding."""
    if not (data[-2:].tobytes() == _END_OF_JPEG and Jpeg.parse(data)):
        open_rgb(data)


class Jpeg(NamedTuple):
    """A JPEG that is decoded only once it is known how much of it is needed."""

    data: Bytes
    shape: tuple[int, int, int]

    @classmethod
    def parse(cls, data: Bytes) -> Jpeg | None:
        """Return None for what should go to Pillow: other formats, CMYK, and images above its limit."""
        height, width = size_of(data)
        if not 0 < height * width <= (Image.MAX_IMAGE_PIXELS or np.inf):
            return None
        return cls(data, (height, width, 3))

    def decode(self) -> Bytes:
        """Return all the pixels. `render` decodes only a part."""
        if extension.kernels:
            pixels, row = np.empty(self.shape, np.uint8), np.zeros(1, ROW)
            row["nbytes"] = len(self.data)
            row["height"] = row["box_height"] = row["resized_height"] = self.shape[0]
            row["width"] = row["box_width"] = row["resized_width"] = self.shape[1]
            undecoded = extension.kernels.render(row, (self.data,), pixels, True, None)
            if not undecoded:
                return pixels
        return decode_with_library(self.data)
