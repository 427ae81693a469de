"""Rotations, other affine warps, and perspective."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torchvision.transforms import functional as v1_functional
from torchvision.transforms.v2 import functional as v2_functional

from onecopy.transforms.branching import when
from onecopy.transforms.elementwise import Numbers, everywhere, rounded, truncated
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.agreement import warps_agree
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import WARP_FILTERS, Fill, Operations, Warp
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import (
    LibraryTransform,
    Step,
    bounds,
    mode_name,
    positive_bounds,
    require,
    require_movable,
)


class Warping(Step):
    """A step with an `interpolation` and a `fill`, for which it makes records of torchvision's warps."""

    draws_batches = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._mode, self._fill = mode_name(transform.interpolation), Fill(transform.fill)
        self._library = v2_functional if self.is_v2 else v1_functional
        self._center = center = getattr(transform, "center", None)
        require(self._mode in WARP_FILTERS, f"it interpolates by {self._mode}")
        if center is not None:
            is_point = isinstance(center, list | tuple) and len(center) == 2
            is_point = is_point and all(
                isinstance(each, int | float) and math.isfinite(each) for each in center
            )
            require(is_point, "its center is not two numbers")

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image, self._fill)
        require(self._mode != "bicubic" or not image.is_tensor, "it warps a tensor by bicubic")
        return image

    def require_exact(self, image: ImageType) -> None:
        if self._mode != "nearest":  # `Warp` sees to that one in any case.
            self._require_agreement(image, warps_agree)

    def _warp(self, function: str, **arguments: Numbers) -> Warp:
        return Warp(self._mode, self._fill, self._library, function, arguments)

    def _affine(
        self,
        angle: Numbers = 0.0,
        shift: Sequence[Numbers] = (0, 0),
        scale: Numbers = 1.0,
        shear: Sequence[Numbers] = (0.0, 0.0),
        center: Sequence[float] | None = None,
    ) -> Warp:
        return self._warp(
            "affine", angle=angle, translate=list(shift), scale=scale, shear=list(shear), center=center
        )


class RandomRotation(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._degrees, self._expand = bounds(transform.degrees), transform.expand

    def draw(self, image: Geometry, random: Generators) -> Operations:
        angle, options = random.torch.uniform(*self._degrees), {"expand": True} if self._expand else {}
        return (self._warp("rotate", angle=angle, center=self._center, **options),)


class RandomAffine(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._degrees, self._translate = bounds(transform.degrees), transform.translate
        self._scale = None if transform.scale is None else positive_bounds(transform.scale)
        shear = transform.shear or ()
        self._shears = [bounds(shear[start : start + 2]) for start in range(0, len(shear), 2)]

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator = random.torch
        angle, shift = generator.uniform(*self._degrees), [0, 0]
        if self._translate is not None:
            limits = self._translate[0] * image.width, self._translate[1] * image.height
            shift = [rounded(generator.uniform(-limit, limit)) for limit in limits]
        scale = 1.0 if self._scale is None else generator.uniform(*self._scale)
        shear = [*(generator.uniform(*limits) for limits in self._shears), 0.0, 0.0][:2]
        return (self._affine(angle, shift, scale, shear, self._center),)


class RandomPerspective(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance, self._distortion = transform.p, transform.distortion_scale
        require(0 <= self._distortion <= 1, "its distortion_scale is out of range")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        columns, rows = (
            truncated(self._distortion * (side // 2)) + 1 for side in (image.width, image.height)
        )
        require(everywhere((2 * columns <= image.width) & (2 * rows <= image.height)), "its corners may meet")
        return when(random.torch.chance(self._chance), self._draw_corners, image, random, columns, rows)

    def _draw_corners(
        self, image: Geometry, random: Generators, columns: Numbers, rows: Numbers
    ) -> Operations:
        generator, width, height = random.torch, image.width, image.height
        right, bottom = width - columns, height - rows
        targets = [
            [left + generator.below(columns), top + generator.below(rows)]
            for left, top in ((0, 0), (right, 0), (right, bottom), (0, bottom))
        ]
        corners = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
        return (self._warp("perspective", startpoints=corners, endpoints=targets),)
