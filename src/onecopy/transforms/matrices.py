"""The matrices of warps, for one sample or a batch. Each takes a point of the result to its source.

Where a pixel falls on a tie, the last bit of a matrix decides it. So these have the library's very numbers,
and no sum may be rearranged. The functions and their arguments have torchvision's names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onecopy.transforms.elementwise import Numbers, each
from onecopy.transforms.geometry import Geometry

Matrix = Sequence[Numbers]
Point = Sequence[Numbers]  # x and y, from the image's corner
_RADIANS = math.pi / 180


def rotate(image: Geometry, is_v2: bool, angle: Numbers, center: Point | None = None) -> Matrix:
    """Turn anticlockwise by some degrees."""
    if image.type.kind != "pil":
        return affine(image, is_v2, -(angle % 360 if is_v2 else angle), center=center)
    x, y = center or (image.width / 2, image.height / 2)
    turn = -(angle % 360 * _RADIANS)
    cos, sin = each(_pillows_cos, turn), each(_pillows_sin, turn)
    return cos, sin, x - (cos * x + sin * y), -sin, cos, y + (sin * x - cos * y)


def _pillows_cos(radians: float) -> float:
    return round(math.cos(radians), 15)


def _pillows_sin(radians: float) -> float:
    return round(math.sin(radians), 15)


def affine(
    image: Geometry,
    is_v2: bool,
    angle: Numbers,
    translate: Point = (0, 0),
    scale: Numbers = 1.0,
    shear: Point = (0.0, 0.0),
    center: Point | None = None,
) -> Matrix:
    """Shear, turn clockwise and scale about `center`, and then shift. The shear is in degrees too."""
    turn, lean = angle * _RADIANS, shear[1] * _RADIANS
    slope, stretch = each(math.tan, shear[0] * _RADIANS), each(math.cos, lean)
    cos, sin = each(math.cos, turn - lean), each(math.sin, turn - lean)
    d, e = -(sin / stretch), cos / stretch
    if is_v2:
        a, b = each(math.cos, turn) + d * slope, each(math.sin, turn) + e * slope
    else:
        a, b = each(math.cos, turn) - sin * slope / stretch, each(math.sin, turn) + cos * slope / stretch
    a, b, d, e = a / scale, b / scale, d / scale, e / scale

    middle = image.width / 2, image.height / 2
    left, top = (0.0, 0.0) if image.type.kind == "pil" else middle  # torchvision's origin
    x, y = center or middle
    x, y = x - left, y - top
    to_x, to_y = x + translate[0], y + translate[1]
    if is_v2:
        c, f = x - a * to_x - b * to_y, y - d * to_x - e * to_y
    else:
        c, f = x - (a * to_x + b * to_y), y - (d * to_x + e * to_y)
    return a, b, c - (a * left + b * top - left), d, e, f - (d * left + e * top - top)


def perspective(startpoints: Sequence[Point], endpoints: Sequence[Point]) -> Matrix | None:
    """Move four points to four others. Return None if no warp does."""
    batch = np.shape(endpoints[0][0])
    system, wanted = np.zeros((*batch, 4, 2, 8)), np.empty((*batch, 4, 2))
    for corner, (source, (x, y)) in enumerate(zip(startpoints, endpoints)):
        for axis, value in enumerate(source):
            terms = {3 * axis: x, 3 * axis + 1: y, 3 * axis + 2: 1, 6: -value * x, 7: -value * y}
            for column, term in terms.items():
                system[..., corner, axis, column] = term
            wanted[..., corner, axis] = value
    # A closed form would be quicker, but where it gives 0 torch's solver leaves a trace, which decides ties.
    sides = (torch.from_numpy(side.reshape(*batch, 8, -1)) for side in (system, wanted))
    try:
        solution = torch.linalg.lstsq(*sides, driver="gels").solution.float().numpy()
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return None
    matrix: Any = solution[..., 0].T
    return list(matrix) if np.isfinite(matrix).all() else None
