"""Colour jitter, gray, blur and the single colour operations."""

from __future__ import annotations

from collections.abc import Callable

from onecopy.memory.libc import Bytes
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging import color
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Operation
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import (
    LibraryTransform,
    Operations,
    Step,
    bounds,
    require,
    require_bytes,
    require_movable,
)

# For each transform that applies one operation by chance: the operation, and its setting with its limit.
SINGLE_OPERATIONS: dict[str, tuple[Callable[..., Bytes], dict[str, float]]] = {
    "RandomAdjustSharpness": (color.sharpness, {"sharpness_factor": float("inf")}),
    "RandomAutocontrast": (color.autocontrast, {}),
    "RandomEqualize": (color.equalize, {}),
    "RandomInvert": (color.invert, {}),
    "RandomPosterize": (color.posterize, {"bits": 8}),
    "RandomSolarize": (color.solarize, {"threshold": 255}),
}
_JITTERS = (color.brightness, color.contrast, color.saturation, color.hue)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class ColorJitter(Step):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        settings = transform.brightness, transform.contrast, transform.saturation, transform.hue
        self._ranges = {kind: bounds(setting) for kind, setting in enumerate(settings) if setting is not None}
        for kind, (low, high) in self._ranges.items():
            require(-0.5 <= low <= high <= 0.5 if kind == _HUE else low >= 0, "a factor is out of its range")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator = random.torch
        order = generator.permutation(4)
        factors = {kind: generator.uniform(*limits) for kind, limits in self._ranges.items()}
        return [_jitter(kind, factors[kind]) for kind in order if kind in factors]


class RandomPhotometricDistort(ColorJitter):
    needs_one_depth = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance = transform.p
        require(len(self._ranges) == 4, "one of its ranges is missing")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, chance = random.torch, self._chance
        factors = {
            kind: generator.uniform(*limits)
            for kind, limits in self._ranges.items()
            if generator.chance(chance)
        }
        middle = (_CONTRAST, _SATURATION, _HUE) if generator.chance(0.5) else (_SATURATION, _HUE, _CONTRAST)
        operations = [_jitter(kind, factors[kind]) for kind in (_BRIGHTNESS, *middle) if kind in factors]
        if generator.chance(chance):
            operations.append(Adjust(color.permute, (generator.permutation(image.type.channels),)))
        return operations


def _jitter(kind: int, factor: float) -> Operation:
    return Adjust(_JITTERS[kind], (factor,))


class RandomChannelPermutation(Step):
    needs_one_depth = True

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (Adjust(color.permute, (random.torch.permutation(image.type.channels),)),)


class Grayscale(Step):
    needs_one_depth = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._channels = transform.num_output_channels
        require(self._channels in (1, 3), "it asks for neither one channel nor three")

    def output_type(self, image: ImageType) -> ImageType:
        require_bytes(image)
        if image.is_tensor and image.channels == 1 and not self.is_v2:  # v1 leaves a gray tensor as it is.
            return image
        return image._replace(channels=self._channels)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (Adjust(color.gray, (self.output_type(image.type).channels,)),)


class ToRgb(Step):
    needs_one_depth = True

    def output_type(self, image: ImageType) -> ImageType:
        require_bytes(image)
        return image._replace(channels=3)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return () if image.type.channels == 3 else (Adjust(color.gray, (3,)),)


class RandomGrayscale(Step):
    needs_one_depth = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance = transform.p

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (Adjust(color.gray, (image.type.channels,)),) if random.torch.chance(self._chance) else ()


class GaussianBlur(Step):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._kernel = transform.kernel_size[0], transform.kernel_size[-1]  # width and height
        self._sigma = bounds(transform.sigma)

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image)
        return image

    def draw(self, image: Geometry, random: Generators) -> Operations:
        fits = self._kernel[0] // 2 < image.width and self._kernel[1] // 2 < image.height
        require(fits, "its kernel is larger than an image")
        return (Adjust(color.blur, (self._kernel, random.torch.uniform(*self._sigma))),)


class SingleOperation(Step):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        kernel, limits = SINGLE_OPERATIONS[type(transform).__name__]
        for name, limit in limits.items():
            require(0 <= getattr(transform, name) <= limit, f"its {name} is out of range")
        self._operation = Adjust(kernel, tuple(getattr(transform, name) for name in limits))
        self._chance = transform.p

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (self._operation,) if random.torch.chance(self._chance) else ()
