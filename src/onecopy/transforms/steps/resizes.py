"""The steps that resize."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onecopy.transforms import operations
from onecopy.transforms.elementwise import Numbers, everywhere, pick, rounded, truncated, where
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.resize import MODES, kernel_matches_pillow
from onecopy.transforms.imaging.table import FILTERS
from onecopy.transforms.operations import Operations
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import (
    LibraryTransform,
    Step,
    bounds,
    mode_name,
    pair,
    require,
    require_movable,
)

ATTEMPTS = 10  # at a rectangle that fits, in torchvision and timm alike


class _Resizing(Step):
    _is_fixed = False

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        interpolation = transform.interpolation
        self._picks_mode = isinstance(interpolation, list | tuple)  # timm's "random"
        self._modes = [mode_name(mode) for mode in (interpolation if self._picks_mode else [interpolation])]
        self._antialias = getattr(transform, "antialias", True)

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image)
        for mode in self._modes:
            require(mode in MODES, f"it interpolates by {mode}")
            if image.is_tensor and not mode.startswith("nearest"):
                require(self._antialias, "it resizes a tensor without antialiasing")
                # Bicubic overshoots, which bytes cut off and floats keep.
                modes = ("bilinear", "bicubic") if image.floats is None else ("bilinear",)
                require(mode in modes, f"it resizes this tensor by {mode}")
        return image

    def require_exact(self, image: ImageType) -> None:
        if any(mode in FILTERS for mode in self._modes):  # The library does the others for us.
            require(not image.is_tensor, "a fused resize of a tensor would round otherwise")
            require(kernel_matches_pillow(), "an exact resize needs the C extension and stock Pillow")

    def _draw_mode(self, random: Generators) -> Any:
        if not self._picks_mode:
            return self._modes[0]
        choice = random.python.below(len(self._modes))
        if type(choice) is int:
            return self._modes[choice]
        require(all(mode in FILTERS for mode in self._modes), "only its library has one of its filters")
        return pick([FILTERS[mode] for mode in self._modes], choice)

    def _resize(self, height: Numbers, width: Numbers, random: Generators) -> Operations:
        mode = self._draw_mode(random)
        mask_mode = mode if type(mode) is str and mode == "nearest-exact" else "nearest"
        return (operations.Resize(height, width, mode, mask_mode, self._is_fixed and not self._picks_mode),)


class Resize(_Resizing):
    draws_batches = _is_fixed = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        require(transform.size is not None, "it has no size")
        self._size, self._longest = pair(transform.size), transform.max_size
        self._keeps_ratio = isinstance(transform.size, int) or len(transform.size) == 1
        fits = self._longest is None or (self._keeps_ratio and self._longest > self._size[0])
        require(fits, "its max_size does not fit its size")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        height, width = (
            _keeping_ratio(image, self._size[0], self._longest) if self._keeps_ratio else self._size
        )
        return self._resize(height, width, random)


def _keeping_ratio(image: Geometry, short: Numbers, longest: int | None) -> tuple[Numbers, Numbers]:
    height, width = image.height, image.width
    is_upright = width <= height
    long = truncated(where(is_upright, short * height / width, short * width / height))
    if longest is not None:
        short = where(long > longest, truncated(longest * short / long), short)
        long = where(long > longest, longest, long)
    return where(is_upright, long, short), where(is_upright, short, long)


class RandomResize(_Resizing):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._sides = range(transform.min_size, transform.max_size)
        require(self._sides, "its range of sizes is empty")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        short = self._sides[random.torch.below(len(self._sides))]
        return self._resize(*_keeping_ratio(image, short, None), random)


class RandomShortestSize(_Resizing):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._sides, self._longest = list(transform.min_size), transform.max_size

    def draw(self, image: Geometry, random: Generators) -> Operations:
        height, width = image.height, image.width
        factor = self._sides[random.torch.below(len(self._sides))] / min(height, width)
        if self._longest is not None:
            factor = min(factor, self._longest / max(height, width))
        return self._resize(int(height * factor), int(width * factor), random)


class ScaleJitter(_Resizing):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._width, self._height = transform.target_size
        self._scale = bounds(transform.scale_range)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        single, (low, high) = np.float32, self._scale  # torchvision computes this in float32.
        scale = single(low) + single(random.torch.random()) * single(high - low)
        factor = single(min(self._height / image.height, self._width / image.width)) * scale
        return self._resize(int(single(image.height) * factor), int(single(image.width) * factor), random)


class RandomResizedCrop(_Resizing):
    draws_batches = True
    _least_side = 1

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._size = pair(transform.size)
        self._scale, self._ratio = bounds(transform.scale), bounds(transform.ratio)
        require(self._scale[0] >= 0 and self._ratio[0] > 0, "its scale or ratio is not positive")

    def _generator(self, random: Generators) -> Generator:
        return random.torch

    def draw(self, image: Geometry, random: Generators) -> Operations:
        height, width, least = image.height, image.width, self._least_side

        def attempt(generator: Generator) -> tuple[Numbers, ...]:
            area, aspect = (
                height * width * generator.uniform(*self._scale),
                generator.log_uniform(*self._ratio),
            )
            down, across = rounded((area / aspect) ** 0.5), rounded((area * aspect) ** 0.5)
            return (least <= down) & (down <= height) & (least <= across) & (across <= width), down, across

        generator = self._generator(random)
        fits, down, across = generator.retry(attempt, times=ATTEMPTS, draws=2)
        top = generator.below(height - down + 1, needed=fits)
        left = generator.below(width - across + 1, needed=fits)
        if not everywhere(fits):  # Take as much of the middle as the ratio allows.
            narrowest, widest = self._ratio
            down = where(fits, down, where(width / height < narrowest, rounded(width / narrowest), height))
            across = where(fits, across, where(width / height > widest, rounded(height * widest), width))
            top, left = where(fits, top, (height - down) // 2), where(fits, left, (width - across) // 2)
        return operations.Crop(top, left, down, across), operations.Resize(
            *self._size, self._draw_mode(random)
        )


class TimmRandomResizedCrop(RandomResizedCrop):
    _least_side = 0

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        require(len(transform.size) == 2, "its size has only one side")

    def _generator(self, random: Generators) -> Generator:
        return random.python


class TimmResizeKeepRatio(_Resizing):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._size, self._longest = pair(transform.size), transform.longest
        self._scale_chance, self._scale = transform.random_scale_prob, transform.random_scale_range
        self._aspect_chance, self._aspect = transform.random_aspect_prob, transform.random_aspect_range
        self._scales_area = transform.random_scale_area

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, ratios = random.python, (image.height / self._size[0], image.width / self._size[1])
        shrink = max(ratios) * self._longest + min(ratios) * (1.0 - self._longest)
        scale = stretch = 1.0
        if self._scale_chance > 0 and generator.chance(self._scale_chance):
            scale = generator.uniform(*self._scale)
            scale = 1.0 / math.sqrt(scale) if self._scales_area else scale
        if self._aspect_chance > 0 and generator.chance(self._aspect_chance):
            stretch = math.sqrt(generator.log_uniform(*self._aspect))
        height, width = image.height * (scale / stretch) / shrink, image.width * (scale * stretch) / shrink
        return self._resize(round(height), round(width), random)
