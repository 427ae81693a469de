"""Padding, flips and affine warps."""

import math

import cv2
import numpy as np

from onecopy.imaging.forms import with_channels
from onecopy.memory.libc import Bytes

Fill = tuple[float, ...]
Matrix = tuple[float, float, float, float, float, float]

PAD_MODES = {
    "constant": cv2.BORDER_CONSTANT,
    "edge": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT_101,
    "symmetric": cv2.BORDER_REFLECT,
}
WARP_MODES = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR}


def pad(pixels: Bytes, sides: tuple[int, int, int, int], fill: Fill, mode: str) -> Bytes:
    """Pad on the left, top, right and bottom."""
    left, top, right, bottom = sides
    if not any(sides):
        return pixels
    return with_channels(cv2.copyMakeBorder(pixels, top, bottom, left, right, PAD_MODES[mode], None, fill))


def flip(pixels: Bytes, *, horizontal: bool) -> Bytes:
    return with_channels(cv2.flip(pixels, int(horizontal)))


def rotation(degrees: float, height: int, width: int) -> Matrix:
    """Return the matrix that turns an image anticlockwise about its middle."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = width / 2, height / 2
    return cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y


def warp(pixels: Bytes, matrix: Matrix, mode: str, fill: Fill, *, soft_edge: bool) -> Bytes:
    """Take output (x, y) from input `matrix @ (x, y, 1)`, both measured from the image's corner.

    A bilinear warp of a tensor fades into the fill (`soft_edge`); Pillow's keeps a hard edge.
    """
    a, b, c, d, e, f = matrix
    # OpenCV measures from the middle of the first pixel. The nudge sends ties the way Pillow does.
    shift = 0.5 - 1e-4
    moved = np.array([[a, b, c + (a + b) / 2 - shift], [d, e, f + (d + e) / 2 - shift]])
    size, flags = pixels.shape[1::-1], WARP_MODES[mode] | cv2.WARP_INVERSE_MAP
    if mode == "nearest" or soft_edge:
        return with_channels(cv2.warpAffine(pixels, moved, size, None, flags, cv2.BORDER_CONSTANT, fill))
    inside = cv2.warpAffine(np.ones(pixels.shape[:2], np.uint8), moved, size, None, cv2.WARP_INVERSE_MAP)
    warped = cv2.warpAffine(pixels, moved, size, None, flags, cv2.BORDER_REPLICATE)
    background = np.zeros_like(warped)
    return with_channels(
        cv2.copyTo(warped, inside, cv2.add(background, (*fill, 0, 0, 0)[:4]) if any(fill) else background)
    )
