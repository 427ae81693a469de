"""Rotations, other affine warps, and perspective."""

from __future__ import annotations

from collections.abc import Sequence

from torchvision.transforms import functional as v1_functional
from torchvision.transforms.v2 import functional as v2_functional

from onecopy.transforms.elementwise import anywhere
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging import geometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import WARP_FILTERS, Fill, Warp
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import (
    LibraryTransform,
    Operations,
    Step,
    bounds,
    mode_name,
    require,
    require_movable,
)

# torchvision fades the edge of a tensor into its fill twice. Below this side, that edge counts in the mean.
_SMALL_SIDE = 200


class Warping(Step):
    """A step with an `interpolation` and a `fill`, for which it makes records of torchvision's warps."""

    _moves_masks = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._mode, self._fill = mode_name(transform.interpolation), Fill(transform.fill)
        self._library = v2_functional if self.is_v2 else v1_functional
        self._center = getattr(transform, "center", None)
        require(self._mode in WARP_FILTERS, f"it interpolates by {self._mode}")

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image, self._fill)
        require(self._mode != "bicubic" or not image.is_tensor, "it warps a tensor by bicubic")
        return image

    def _needs_library(self, image: Geometry, angle: float) -> bool:
        """Tell whether edges or ties between two pixels matter, which only the library decides alike."""
        fades = (
            self._mode == "bilinear" and image.type.is_tensor and self._fill.of_type(image.type) is not None
        )
        if fades and min(image.height, image.width) < _SMALL_SIDE:
            return True
        if anywhere(angle % 180 == 90):  # Every pixel may be a tie.
            return True
        # What is moved without blending may be a mask: gray, or a PIL image with a colour for each class.
        return (
            self._moves_masks
            and self._mode == "nearest"
            and (image.type.channels == 1 or not image.type.is_tensor)
        )

    def _rotation(self, image: Geometry, angle: float, *, expand: bool = False) -> Warp:
        center = self._center or (image.width / 2, image.height / 2)
        matrix = None if expand or self._needs_library(image, angle) else geometry.affine(center, -angle)
        arguments = {"angle": angle, "expand": expand, "center": self._center}
        return Warp(matrix, self._mode, self._fill, self._library, "rotate", arguments)

    def _affine(
        self,
        image: Geometry,
        angle: float = 0.0,
        shift: Sequence[int] = (0, 0),
        scale: float = 1.0,
        shear: Sequence[float] = (0.0, 0.0),
        center: Sequence[float] | None = None,
    ) -> Warp:
        matrix = geometry.affine(center or (image.width / 2, image.height / 2), angle, shift, scale, shear)
        arguments = {"angle": angle, "translate": list(shift), "scale": scale, "shear": list(shear)}
        arguments["center"] = center
        usable = None if self._needs_library(image, angle) else matrix
        return Warp(usable, self._mode, self._fill, self._library, "affine", arguments)


class RandomRotation(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._degrees, self._expand = bounds(transform.degrees), transform.expand

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (self._rotation(image, random.torch.uniform(*self._degrees), expand=self._expand),)


class RandomAffine(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._degrees, self._translate = bounds(transform.degrees), transform.translate
        self._scale = None if transform.scale is None else bounds(transform.scale)
        shear = transform.shear or ()
        self._shears = [bounds(shear[start : start + 2]) for start in range(0, len(shear), 2)]

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator = random.torch
        angle, shift = generator.uniform(*self._degrees), [0, 0]
        if self._translate is not None:
            limits = self._translate[0] * image.width, self._translate[1] * image.height
            shift = [round(generator.uniform(-limit, limit)) for limit in limits]
        scale = 1.0 if self._scale is None else generator.uniform(*self._scale)
        shear = [*(generator.uniform(*limits) for limits in self._shears), 0.0, 0.0][:2]
        return (self._affine(image, angle, shift, scale, shear, self._center),)


class RandomPerspective(Warping):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance, self._distortion = transform.p, transform.distortion_scale
        require(0 <= self._distortion <= 1, "its distortion_scale is out of range")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, width, height = random.torch, image.width, image.height
        columns, rows = (int(self._distortion * (side // 2)) + 1 for side in (width, height))
        require(2 * columns <= width and 2 * rows <= height, "its corners may meet")
        if not generator.chance(self._chance):
            return ()
        right, bottom = width - columns, height - rows
        targets = [
            [left + generator.below(columns), top + generator.below(rows)]
            for left, top in ((0, 0), (right, 0), (right, bottom), (0, bottom))
        ]
        corners = [[0, 0], [width - 1, 0], [width - 1, height - 1], [0, height - 1]]
        arguments = {"startpoints": corners, "endpoints": targets}
        return (Warp(None, self._mode, self._fill, self._library, "perspective", arguments),)
