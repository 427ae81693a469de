"""Crops and resizes that stay close to Pillow's antialiased ones, by the quickest means that does."""

from __future__ import annotations

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image

from onecopy.imaging.decode import Jpeg
from onecopy.imaging.forms import with_channels
from onecopy.memory.libc import Bytes

MODES = ("bilinear", "bicubic", "nearest", "nearest-exact", "box", "hamming", "lanczos")

# Beyond this, plain bilinear skips pixels altogether.
_MOST_PLAIN_SHRINK = 1.6
# The most that (shrink - 1) * mean step between neighbours may be, summed over both axes. On photos
# and on noise, leaving out the antialiasing then costs about 1/255 at most.
_MOST_ALIASING = 6.0
_SAMPLED_ROW_STEP = 23
# A scaled decode is a box filter, which turns fine stripes into coarse ones. For each factor, the least
# shrink in all that smooths those away again.
_SCALED_DECODES = {8: 72, 4: 20, 2: 6}


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def crop(image: Bytes | Jpeg, box: Box) -> Bytes:
    top, left, height, width = box
    pixels = image.decode(top + height) if isinstance(image, Jpeg) else image
    return pixels[top : top + height, left : left + width]


def crop_and_resize(image: Bytes | Jpeg, box: Box, size: tuple[int, int], mode: str, *, exact: bool) -> Bytes:
    """Crop, then resize to (height, width). `exact` forgoes the shortcuts that only augmentation wants."""
    if isinstance(image, Jpeg) and mode in ("bilinear", "bicubic"):
        room = min(box.height / size[0], box.width / size[1])
        if shrink := next((factor for factor, least in _SCALED_DECODES.items() if least <= room), None):
            return _from_scaled_decode(image, box, shrink, size, mode)
    return resize(crop(image, box), size, mode, exact=exact)


def resize(pixels: Bytes, size: tuple[int, int], mode: str, *, exact: bool) -> Bytes:
    height, width, _ = pixels.shape
    if (height, width) == size:
        return pixels
    if mode == "bilinear":
        down, across = height / size[0], width / size[1]
        # Where nothing shrinks, antialiasing changes nothing.
        if (down <= 1 and across <= 1) or (not exact and _hardly_aliases(pixels, down, across)):
            return with_channels(cv2.resize(pixels, size[::-1]))
    return (
        _by_torch(pixels, size, mode) if mode in ("bilinear", "bicubic") else _by_pillow(pixels, size, mode)
    )


def _from_scaled_decode(image: Jpeg, box: Box, shrink: int, size: tuple[int, int], mode: str) -> Bytes:
    top, left, height, width = (side / shrink for side in box)
    small = image.decode(box.top + box.height, shrink)
    # The box now has fractions. Cut first all the same, or the filter would reach outside it.
    small = small[int(top) : math.ceil(top + height), int(left) : math.ceil(left + width)]
    return _by_pillow(small, size, mode, (left % 1, top % 1, left % 1 + width, top % 1 + height))


def _hardly_aliases(pixels: Bytes, down: float, across: float) -> bool:
    """Judge from a few rows whether an image is smooth enough to shrink without antialiasing."""
    if down > _MOST_PLAIN_SHRINK or across > _MOST_PLAIN_SHRINK or 1 in pixels.shape[:2]:
        return False
    rows = pixels[:-1:_SAMPLED_ROW_STEP]
    aliasing = 0.0
    if down > 1:
        aliasing += (down - 1) * cv2.norm(rows, pixels[1::_SAMPLED_ROW_STEP], cv2.NORM_L1)
    if across > 1:
        aliasing += (across - 1) * cv2.norm(rows[:, 1:], rows[:, :-1], cv2.NORM_L1)
    return bool(aliasing <= _MOST_ALIASING * rows.size)


def _by_torch(pixels: Bytes, size: tuple[int, int], mode: str) -> Bytes:
    # A copy of our own: torch would make one on its thread pool, and warns of read-only arrays.
    # With `[None]` for the reshape, the stride of 0 would make torch answer in planes, a slow copy from here.
    batch = torch.from_numpy(np.array(pixels, order="C").reshape(1, *pixels.shape)).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(batch, size, mode=mode, antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _by_pillow(
    pixels: Bytes, size: tuple[int, int], mode: str, box: tuple[float, ...] | None = None
) -> Bytes:
    image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])
    resampling = Image.Resampling[mode.removesuffix("-exact").upper()]
    return with_channels(np.asarray(image.resize(size[::-1], resampling, box)))  # type: ignore[arg-type]
