"""Whether the kernel's edits have the pixels of this machine's Pillow, torch and torchvision.

It repeats their x86-64 builds. Others fuse other multiplications with their sums, and a release may differ.
"""

from __future__ import annotations

import functools

import numpy as np

from onecopy.transforms.imaging import color, geometry
from onecopy.transforms.imaging.edits import Kind, Manner
from onecopy.transforms.imaging.render import edited
from onecopy.transforms.imaging.table import BICUBIC, BILINEAR, NEAREST

# Their round numbers put many pixels on a tie, and many levels on a whole number.
_WARPS = (
    (Kind.WARP, (0.6, 0.8, -7.3, -0.8, 0.6, 20.1)),
    (Kind.WARP, (1, 0.2, -3, 0.2, 1, -4)),
    (Kind.PERSPECTIVE, (1.2, 0.2, -3, 0.2, 1.2, -4, 0, 0)),
)
_COLORS = (
    *((kind, (0.6,)) for kind in (Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.SHARPNESS)),
    (Kind.SATURATION, (1.3,)),
    (Kind.HUE, (-0.13,)),
    (Kind.GRAY, (3,)),
    (Kind.AUTOCONTRAST, ()),
    (Kind.BOX_BLUR, (1.3,)),
)


@functools.cache
def warps_agree(manner: Manner) -> bool:
    pixels = np.random.default_rng(0).integers(0, 11, (41, 37, 3), np.uint8) * np.uint8(25)
    filters = (NEAREST, BILINEAR, BICUBIC) if manner == Manner.PILLOW else (NEAREST, BILINEAR)
    edits = [(kind, manner, (filter, 1, 2, 3, *matrix)) for kind, matrix in _WARPS for filter in filters]
    return all(np.array_equal(edited(pixels, [edit]), geometry.apply(*edit, pixels)) for edit in edits)


@functools.cache
def colors_agree(manner: Manner) -> bool:
    pixels = np.random.default_rng(0).integers(20, 240, (41, 37, 3), np.uint8)
    edits = [(kind, manner, values) for kind, values in _COLORS]
    return all(np.array_equal(edited(pixels, [edit]), color.apply(*edit, pixels)) for edit in edits)
