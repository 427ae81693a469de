"""Resizing one image before it is stored, to a (height, width, channels) array."""

from __future__ import annotations

import functools

import numpy as np
from PIL import Image

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.decode import Jpeg
from onecopy.transforms.imaging.render import render_frame
from onecopy.transforms.imaging.table import FILTERS

MODES = ("bilinear", "bicubic", "nearest", "nearest-exact", "box", "hamming", "lanczos")

# Late releases of Pillow 12 change the order of the passes for an image this many times as tall as wide.
_VERY_TALL = 100


def resize_exactly(image: Bytes | Jpeg, size: tuple[int, int], mode: str) -> Bytes:
    """Resize to (height, width) with the very pixels of Pillow's `Image.resize`."""
    height, width, _ = image.shape
    has_kernel = mode in FILTERS and height <= _VERY_TALL * width
    if size != (height, width) and has_kernel and kernel_matches_pillow():
        return _rendered(image, size, mode)
    pixels = image.decode() if isinstance(image, Jpeg) else image
    return pixels if size == (height, width) else _by_pillow(pixels, size, mode)


def kernel_matches_pillow() -> bool:
    """Pillow-SIMD rounds otherwise than Pillow, and so may a later release."""
    return extension.kernels is not None and _agree_on_noise()


@functools.cache
def _agree_on_noise() -> bool:
    pixels = np.random.default_rng(0).integers(0, 256, (41, 37, 3), np.uint8)
    return all(
        np.array_equal(_rendered(pixels, size, mode), _by_pillow(pixels, size, mode))
        for size in ((30, 27), (21, 27), (20, 27), (40, 50), (60, 9), (5, 4))
        for mode in FILTERS
    )


def _rendered(image: Bytes | Jpeg, size: tuple[int, int], mode: str) -> Bytes:
    height, width, channels = image.shape
    pixels = np.empty((*size, channels), np.uint8)
    frame = (0, 0, height, width, *size, 0, 0, *size, 0, 0, FILTERS[mode], 0, 0, 0)
    render_frame(image, pixels, frame, channels_last=True)
    return pixels


def _by_pillow(pixels: Bytes, size: tuple[int, int], mode: str) -> Bytes:
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    resampling = Image.Resampling[mode.removesuffix("-exact").upper()]
    return np.asarray(image.resize(size[::-1], resampling)).reshape(*size, -1)
