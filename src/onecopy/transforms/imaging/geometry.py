"""Warps, and padding with an image's own pixels, for a machine without the C extension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging.edits import EXTENDING_MODES, Kind, Manner
from onecopy.transforms.imaging.table import BICUBIC, NEAREST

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
    is_known = values[0] in filters and (manner == Manner.PILLOW or values[0] != BICUBIC)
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
