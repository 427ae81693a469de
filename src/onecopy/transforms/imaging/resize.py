"""Crops and antialiased resizes of one image, to a (height, width, channels) array."""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.decode import Jpeg, decode_with_library
from onecopy.transforms.imaging.render import render_image
from onecopy.transforms.imaging.table import FILTERS, Box

__all__ = ["MODES", "Box", "crop", "resize", "resize_exactly"]

MODES = ("bilinear", "bicubic", "nearest", "nearest-exact", "box", "hamming", "lanczos")

# Late releases of Pillow 12 change the order of the passes for an image this many times as tall as wide.
_VERY_TALL = 100


def crop(image: Bytes | Jpeg, box: Box) -> Bytes:
    """Return a view of an array, or decode that much of a JPEG."""
    top, left, height, width = box
    if isinstance(image, Jpeg):
        return _rendered(image, box, (height, width), "bilinear")
    return image[top : top + height, left : left + width]


def resize(image: Bytes | Jpeg, size: tuple[int, int], mode: str) -> Bytes:
    """Resize to (height, width). Without the C extension, the pixels are only close to Pillow's."""
    box = Box(0, 0, *image.shape[:2])
    if size == box[2:]:
        return crop(image, box)
    return _rendered(image, box, size, mode) if mode in FILTERS else _by_pillow(crop(image, box), size, mode)


def resize_exactly(image: Bytes | Jpeg, size: tuple[int, int], mode: str) -> Bytes:
    """Resize to (height, width) with the very pixels of Pillow's `Image.resize`."""
    height, width, _ = image.shape
    if extension.kernels and height <= _VERY_TALL * width and _kernel_matches_pillow():
        return resize(image, size, mode)
    return _by_pillow(decode_with_library(image.data) if isinstance(image, Jpeg) else image, size, mode)


@functools.cache
def _kernel_matches_pillow() -> bool:
    """Pillow-SIMD rounds otherwise than Pillow, and so may a later release."""
    pixels = np.random.default_rng(0).integers(0, 256, (41, 37, 3), np.uint8)
    return all(
        np.array_equal(resize(pixels, size, mode), _by_pillow(pixels, size, mode))
        for size in ((30, 27), (21, 27), (20, 27), (40, 50), (60, 9), (5, 4))
        for mode in FILTERS
    )


def _rendered(image: Bytes | Jpeg, box: Box, size: tuple[int, int], mode: str) -> Bytes:
    pixels = np.empty((*size, image.shape[2]), np.uint8)
    render_image(image, pixels, box, size, filter=FILTERS[mode], channels_last=True)
    return pixels


def _by_pillow(pixels: Bytes, size: tuple[int, int], mode: str) -> Bytes:
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    resampling = Image.Resampling[mode.removesuffix("-exact").upper()]
    return np.asarray(image.resize(size[::-1], resampling)).reshape(*size, -1)
