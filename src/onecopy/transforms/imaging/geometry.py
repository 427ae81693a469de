"""Padding with an image's own pixels, and affine and perspective warps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.deferred import cv2
from onecopy.transforms.imaging.edits import Kind, Manner
from onecopy.transforms.imaging.table import FILTERS, NEAREST

if TYPE_CHECKING:
    from cv2.typing import MatLike

Matrix = tuple[float, float, float, float, float, float]
Corners = list[list[int]]

WARP_MODES = {"nearest": "INTER_NEAREST", "bilinear": "INTER_LINEAR", "bicubic": "INTER_CUBIC"}
EXTENDING_MODES = ("edge", "reflect", "symmetric")
_RESAMPLINGS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.NEAREST)


def apply(kind: int, manner: int, values: Sequence[float], pixels: Bytes) -> Bytes:
    """Make a `WARP`, `PERSPECTIVE` or `EXTEND` edit without the C extension."""
    if kind == Kind.EXTEND:
        mode, left, top, right, bottom = map(int, values[:5])
        padding: Any = EXTENDING_MODES[mode]
        extended: Bytes = np.pad(pixels, ((top, bottom), (left, right), (0, 0)), padding)
        return extended
    end = 10 if kind == Kind.WARP else 12
    matrix, filters = [float(value) for value in values[4:end]], range(len(_RESAMPLINGS))
    is_known = values[0] in filters and (manner == Manner.PILLOW or values[0] != FILTERS["bicubic"])
    if not (is_known and all(value in range(256) for value in values[1:4]) and np.isfinite(matrix).all()):
        raise ValueError(f"cannot warp an image by the filter, fill and matrix {list(values[:end])}")
    filter_, fill = int(values[0]), tuple(map(int, values[1 : 1 + pixels.shape[2]]))
    if manner == Manner.PILLOW:
        image = Image.fromarray(pixels if len(fill) == 3 else pixels[:, :, 0])
        method = Image.Transform.AFFINE if kind == Kind.WARP else Image.Transform.PERSPECTIVE
        image = image.transform(image.size, method, matrix, _RESAMPLINGS[filter_], fillcolor=fill)
        return np.array(image).reshape(pixels.shape)
    has_fill = any(fill) or any(values[end : end + 1])
    return _warp_tensor(pixels, matrix, filter_, fill if has_fill else None, manner)


def _warp_tensor(
    pixels: Bytes, matrix: list[float], filter_: int, fill: tuple[int, ...] | None, manner: int
) -> Bytes:
    """torchvision has no public warp that takes an affine matrix, so this repeats its arithmetic."""
    planes = np.ones((pixels.shape[2] + 1, *pixels.shape[:2]), np.float32)
    planes[:-1] = pixels.transpose(2, 0, 1)
    grid, mode = _grid(matrix, *pixels.shape[:2]), "nearest" if filter_ == NEAREST else "bilinear"
    sampled = torch.nn.functional.grid_sample(torch.from_numpy(planes)[None], grid, mode, align_corners=False)
    levels = np.nan_to_num(sampled[0].numpy()).transpose(1, 2, 0)
    levels, cover = levels[:, :, :-1], levels[:, :, -1:]
    if fill is not None:
        color = np.array(fill, np.float32)
        is_v1 = manner == Manner.V1
        levels = levels * cover + (1 - cover) * color if is_v1 else (levels - color) * cover + color
    warped: Bytes = np.rint(levels).astype(np.uint8, order="C")
    return warped


def _grid(matrix: list[float], height: int, width: int) -> torch.Tensor:
    """Return the source of each pixel, from -1 to 1. An affine warp is worked out about the middle."""
    a, b, c, d, e, f, *depth = matrix
    x, y = (0.0, 0.0) if depth else (width / 2, height / 2)
    points = np.ones((1, height, width, 3), np.float32)
    points[..., 0], points[..., 1] = np.arange(width) + 0.5 - x, np.arange(height)[:, None] + 0.5 - y

    def projected(columns: list[list[float]], divisors: tuple[float, float]) -> torch.Tensor:
        theta, scales = (
            torch.tensor(each, dtype=torch.float32, device="cpu") for each in (columns, divisors)
        )
        with torch.autocast("cpu", enabled=False):
            return (
                torch.from_numpy(points).view(1, -1, 3).bmm(theta.T[None] / scales).view(1, height, width, 2)
            )

    grid = projected([[a, b, a * x + b * y - x + c], [d, e, d * x + e * y - y + f]], (width / 2, height / 2))
    return grid / projected([[*depth, 1]] * 2, (1, 1)) - 1 if depth else grid


def _with_channels(pixels: MatLike) -> Bytes:
    return pixels if pixels.ndim == 3 else pixels[:, :, None]  # type: ignore[return-value]


def extend(pixels: Bytes, sides: tuple[int, int, int, int], mode: str) -> Bytes:
    """Pad on the left, top, right and bottom with the image's own pixels, quicker than `np.pad`."""
    left, top, right, bottom = sides
    height, width, channels = pixels.shape
    out = np.empty((top + height + bottom, left + width + right, channels), np.uint8)
    middle = out[top : top + height]
    middle[:, left : left + width] = pixels
    before, after = _borders(left, width, right, mode)
    middle[:, :left], middle[:, left + width :] = pixels.take(before, 1), pixels.take(after, 1)
    before, after = _borders(top, height, bottom, mode)
    out[:top], out[top + height :] = middle.take(before, 0), middle.take(after, 0)
    return out


@lru_cache(maxsize=1024)
def _borders(before: int, size: int, after: int, mode: Any) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the lines of an image that its padding repeats, on either side."""
    lines = np.pad(np.arange(size), (before, after), mode)
    return lines[:before].copy(), lines[before + size :].copy()


def affine(
    center: Sequence[float],
    degrees: float,
    shift: Sequence[float] = (0, 0),
    scale: float = 1.0,
    shear: Sequence[float] = (0.0, 0.0),
) -> Matrix:
    """Return the matrix for `warp` that shears, turns clockwise and scales about `center`, then shifts.

    Points are (x, y), and the shear is in degrees, as in torchvision's `affine`.
    """
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    across, down = math.tan(math.radians(shear[0])), math.tan(math.radians(shear[1]))
    # Undo the turn and the scale, then the shear along y, then that along x.
    d, e = (down * cos - sin) / scale, (down * sin + cos) / scale
    a, b = cos / scale + across * d, sin / scale + across * e
    x, y = center[0] + shift[0], center[1] + shift[1]
    return a, b, center[0] - a * x - b * y, d, e, center[1] - d * x - e * y


def warp(
    pixels: Bytes, matrix: Matrix, mode: str, fill: tuple[int, ...], *, soft_edge: bool = False
) -> Bytes:
    """Take output (x, y) from input `matrix @ (x, y, 1)`, both measured from the image's corner.

    A bilinear warp of a tensor fades into the fill (`soft_edge`); Pillow's keeps a hard edge.
    """
    if extension.kernels and mode in FILTERS and not soft_edge:
        source, out = np.ascontiguousarray(pixels), np.empty(pixels.shape, np.uint8)
        if extension.kernels.warp(source, out, out.shape, matrix, FILTERS[mode], (fill * 3)[:3]):
            return out
    a, b, c, d, e, f = matrix
    # OpenCV measures from the middle of the first pixel. The nudge sends ties the way Pillow does.
    shift = 0.5 - 1e-4
    moved = np.array([[a, b, c + (a + b) / 2 - shift], [d, e, f + (d + e) / 2 - shift]])
    size, flags = pixels.shape[1::-1], getattr(cv2, WARP_MODES[mode]) | cv2.WARP_INVERSE_MAP
    if mode == "nearest" or soft_edge:
        return _with_channels(cv2.warpAffine(pixels, moved, size, None, flags, cv2.BORDER_CONSTANT, fill))
    inside = cv2.warpAffine(np.ones(pixels.shape[:2], np.uint8), moved, size, None, cv2.WARP_INVERSE_MAP)
    warped = cv2.warpAffine(pixels, moved, size, None, flags, cv2.BORDER_REPLICATE)
    return _filled(warped, inside, fill)


def perspective(pixels: Bytes, corners: Corners, targets: Corners, fill: tuple[int, ...]) -> Bytes:
    """Move four (x, y) points to their targets, as Pillow's bilinear warp does."""
    # OpenCV measures from the middle of the first pixel.
    matrix = cv2.getPerspectiveTransform(
        np.array(targets, np.float32) - 0.5, np.array(corners, np.float32) - 0.5
    )
    size, flags = pixels.shape[1::-1], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    inside = cv2.warpPerspective(
        np.ones(pixels.shape[:2], np.uint8), matrix, size, None, cv2.WARP_INVERSE_MAP
    )
    return _filled(cv2.warpPerspective(pixels, matrix, size, None, flags, cv2.BORDER_REPLICATE), inside, fill)


def _filled(warped: MatLike, inside: MatLike, fill: tuple[int, ...]) -> Bytes:
    background = np.zeros_like(warped)
    return _with_channels(
        cv2.copyTo(warped, inside, cv2.add(background, (*fill, 0, 0, 0)[:4]) if any(fill) else background)
    )
