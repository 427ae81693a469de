"""Colour jitter, gray, blur and the single colour operations."""

from __future__ import annotations

from onecopy.transforms.branching import only
from onecopy.transforms.elementwise import Numbers, everywhere, pick
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.agreement import colors_agree
from onecopy.transforms.imaging.edits import NO_EDIT, Kind
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Operations
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import (
    LibraryTransform,
    Step,
    bounds,
    positive_bounds,
    require,
    require_bytes,
    require_movable,
)

# For each transform that applies one operation by chance: the operation, and its setting with its limit.
SINGLE_OPERATIONS: dict[str, tuple[Kind, dict[str, float]]] = {
    "RandomAdjustSharpness": (Kind.SHARPNESS, {"sharpness_factor": 1e30}),
    "RandomAutocontrast": (Kind.AUTOCONTRAST, {}),
    "RandomEqualize": (Kind.EQUALIZE, {}),
    "RandomInvert": (Kind.INVERT, {}),
    "RandomPosterize": (Kind.POSTERIZE, {"bits": 8}),
    "RandomSolarize": (Kind.SOLARIZE, {"threshold": 255}),
}
_JITTERS = (Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE)
_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


class _Coloring(Step):
    draws_batches = True

    def require_exact(self, image: ImageType) -> None:
        self._require_agreement(image, colors_agree)

    def _edit(self, kind: Numbers, *values: Numbers) -> Operations:
        return (Adjust(kind, values, self.is_v2),)


class ColorJitter(_Coloring):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        settings = transform.brightness, transform.contrast, transform.saturation, transform.hue
        self._ranges = {kind: bounds(setting) for kind, setting in enumerate(settings) if setting is not None}
        for kind, (low, high) in self._ranges.items():
            require(-0.5 <= low <= high <= 0.5 if kind == _HUE else low >= 0, "a factor is out of its range")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator = random.torch
        order = generator.permutation(4)
        ranges = self._ranges
        factors = [generator.uniform(*ranges[kind]) if kind in ranges else 0.0 for kind in range(4)]
        kinds = [_JITTERS[kind] if kind in ranges else NO_EDIT for kind in range(4)]
        return [Adjust(pick(kinds, kind), (pick(factors, kind),), self.is_v2) for kind in order]


class RandomPhotometricDistort(ColorJitter):
    draws_batches = False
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
        order = (kind for kind in (_BRIGHTNESS, *middle) if kind in factors)
        operations = [Adjust(_JITTERS[kind], (factors[kind],), self.is_v2) for kind in order]
        if generator.chance(chance):
            operations.append(Adjust(Kind.PERMUTE, generator.permutation(image.type.channels)))
        return operations


class RandomChannelPermutation(_Coloring):
    needs_one_depth = True

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return self._edit(Kind.PERMUTE, *random.torch.permutation(image.type.channels))


class Grayscale(_Coloring):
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
        return self._edit(Kind.GRAY, self.output_type(image.type).channels)


class ToRgb(_Coloring):
    needs_one_depth = True

    def output_type(self, image: ImageType) -> ImageType:
        require_bytes(image)
        return image._replace(channels=3)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return () if image.type.channels == 3 else self._edit(Kind.GRAY, 3)


class RandomGrayscale(_Coloring):
    needs_one_depth = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance = transform.p

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return only(random.torch.chance(self._chance), self._edit(Kind.GRAY, image.type.channels))


class GaussianBlur(_Coloring):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._kernel = transform.kernel_size[0], transform.kernel_size[-1]  # width and height
        self._sigma = positive_bounds(transform.sigma)

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image)
        return image

    def draw(self, image: Geometry, random: Generators) -> Operations:
        fits = (self._kernel[0] // 2 < image.width) & (self._kernel[1] // 2 < image.height)
        require(everywhere(fits), "its kernel is larger than an image")
        return self._edit(Kind.BLUR, *self._kernel, random.torch.uniform(*self._sigma))


class SingleOperation(_Coloring):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        kind, limits = SINGLE_OPERATIONS[type(transform).__name__]
        for name, limit in limits.items():
            require(0 <= getattr(transform, name) <= limit, f"its {name} is out of range")
        self._operation = Adjust(kind, tuple(getattr(transform, name) for name in limits), self.is_v2)
        self._chance = transform.p

    def draw(self, image: Geometry, random: Generators) -> Operations:
        if self._operation.kind is Kind.POSTERIZE:  # Some releases refuse any others, and some do not.
            (bits,) = self._operation.values
            require(type(bits) is int and bits > 0, "its bits are not an int from 1 to 8")
        return only(random.torch.chance(self._chance), (self._operation,))
