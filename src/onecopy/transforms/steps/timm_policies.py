"""timm's `RandAugment` and `AutoAugment`, which are lists of its `AugmentOp`s."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

from PIL import Image

from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging import color, geometry
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Operation
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import LibraryTransform, Operations, Step, obstacle_in, require
from onecopy.transforms.steps.recognition import UNKNOWN, is_known

_FULL_MAGNITUDE = 10.0
_MODES = {
    Image.Resampling.NEAREST: "nearest",
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
}


class _Context(NamedTuple):
    """What an operation may need to know beside its level, which is its magnitude over 10."""

    image: Geometry
    generator: Generator
    op: LibraryTransform

    def signed(self, amount: float) -> float:
        return -amount if self.generator.random() > 0.5 else amount

    def increasing(self, level: float) -> float:
        return max(0.1, 1.0 + self.signed(level * 0.9))

    def fraction(self, level: float) -> float:
        return self.signed(level * self.op.hparams.get("translate_pct", 0.45))

    def pixels(self, level: float) -> float:
        return self.signed(level * self.op.hparams["translate_const"])

    def warp(self, *matrix: float) -> Operation:
        mode = self.op.kwargs["resample"]
        if isinstance(mode, list | tuple):
            mode = mode[self.generator.below(len(mode))]
        return Adjust(geometry.warp, (matrix, _MODES[mode], tuple(self.op.kwargs["fillcolor"])))

    def rotate(self, degrees: float) -> Operation:
        return self.warp(*geometry.affine((self.image.width / 2, self.image.height / 2), -degrees))


def _between(low: float, high: float, level: float) -> float:
    return min(high, low + (high - low) * level)


def _posterize(bits: int) -> Operation:
    return Adjust(color.posterize, (max(0, min(bits, 8)),))


_OPERATIONS: dict[str, Callable[[float, _Context], Operation]] = {
    "AutoContrast": lambda level, at: Adjust(color.autocontrast),
    "Equalize": lambda level, at: Adjust(color.equalize),
    "Invert": lambda level, at: Adjust(color.invert),
    "Posterize": lambda level, at: _posterize(int(level * 4)),
    "PosterizeIncreasing": lambda level, at: _posterize(4 - int(level * 4)),
    "PosterizeOriginal": lambda level, at: _posterize(4 + int(level * 4)),
    "Solarize": lambda level, at: Adjust(color.solarize, (min(256, int(level * 256)),)),
    "SolarizeIncreasing": lambda level, at: Adjust(color.solarize, (256 - min(256, int(level * 256)),)),
    "SolarizeAdd": lambda level, at: Adjust(color.lighten_shadows, (min(128, int(level * 110)),)),
    "Color": lambda level, at: Adjust(color.saturation, (level * 1.8 + 0.1,)),
    "Contrast": lambda level, at: Adjust(color.contrast, (level * 1.8 + 0.1,)),
    "Brightness": lambda level, at: Adjust(color.brightness, (level * 1.8 + 0.1,)),
    "Sharpness": lambda level, at: Adjust(color.sharpness, (level * 1.8 + 0.1,)),
    "ColorIncreasing": lambda level, at: Adjust(color.saturation, (at.increasing(level),)),
    "ContrastIncreasing": lambda level, at: Adjust(color.contrast, (at.increasing(level),)),
    "BrightnessIncreasing": lambda level, at: Adjust(color.brightness, (at.increasing(level),)),
    "SharpnessIncreasing": lambda level, at: Adjust(color.sharpness, (at.increasing(level),)),
    "Desaturate": lambda level, at: Adjust(color.saturation, (1 - _between(0.5, 1.0, level),)),
    "GaussianBlur": lambda level, at: Adjust(color.box_blur, (_between(0.1, 2.0, level),)),
    "GaussianBlurRand": lambda level, at: Adjust(
        color.box_blur, (at.generator.uniform(0.1, 2 * min(level, 1)),)
    ),
    "Rotate": lambda level, at: at.rotate(at.signed(level * 30)),
    "ShearX": lambda level, at: at.warp(1, at.signed(level * 0.3), 0, 0, 1, 0),
    "ShearY": lambda level, at: at.warp(1, 0, 0, at.signed(level * 0.3), 1, 0),
    "TranslateX": lambda level, at: at.warp(1, 0, at.pixels(level), 0, 1, 0),
    "TranslateY": lambda level, at: at.warp(1, 0, 0, 0, 1, at.pixels(level)),
    "TranslateXRel": lambda level, at: at.warp(1, 0, at.fraction(level) * at.image.width, 0, 1, 0),
    "TranslateYRel": lambda level, at: at.warp(1, 0, 0, 0, 1, at.fraction(level) * at.image.height),
}


class _Policy(Step):
    def __init__(self, transform: LibraryTransform, ops: Iterable[LibraryTransform]) -> None:
        super().__init__(transform)
        timm = sys.modules[type(transform).__module__]
        require(is_known(timm.AugmentOp), UNKNOWN)
        self._fill_depths = set()
        for op in ops:
            require(
                type(op) is timm.AugmentOp and _is_as_shipped(op, timm), "it has an operation of your own"
            )
            modes, fill = op.kwargs["resample"], op.kwargs["fillcolor"]
            modes = modes if isinstance(modes, list | tuple) else [modes]
            require(
                all(mode in _MODES for mode in modes), "it has an interpolation that Pillow cannot warp by"
            )
            is_color = isinstance(fill, tuple) and all(
                type(value) is int and 0 <= value <= 255 for value in fill
            )
            require(is_color, "its fill is not a tuple of bytes")
            self._fill_depths.add(len(fill))

    def output_type(self, image: ImageType) -> ImageType:
        require(image.kind == "pil", "its input is not a PIL image")
        require(self._fill_depths <= {image.channels}, "its fill is not a byte for each channel")
        return image

    def _draw_all(self, ops: Iterable[LibraryTransform], image: Geometry, generator: Generator) -> Operations:
        """Each op's settings are read now, since training scripts change them as they go."""
        operations = []
        for op in ops:
            if op.prob < 1.0 and generator.random() > op.prob:
                continue
            magnitude = op.magnitude
            if op.magnitude_std == math.inf:
                magnitude = generator.uniform(0, magnitude)
            elif op.magnitude_std > 0:
                magnitude = generator.gauss(magnitude, op.magnitude_std)
            level = max(0.0, min(magnitude, op.magnitude_max or _FULL_MAGNITUDE)) / _FULL_MAGNITUDE
            operations.append(_OPERATIONS[op.name](level, _Context(image, generator, op)))
        return operations


def _is_as_shipped(op: LibraryTransform, timm: ModuleType) -> bool:
    if op.name not in _OPERATIONS or set(op.kwargs) != {"resample", "fillcolor"} or obstacle_in(op):
        return False
    functions = op.aug_fn, op.level_fn
    is_timms = all(
        function is None or getattr(function, "func", function).__module__ == timm.__name__
        for function in functions
    )
    # By name, since a copy of a `partial` is not equal to it.
    shipped = timm.NAME_TO_OP[op.name], timm.LEVEL_TO_ARG[op.name]
    return is_timms and list(map(repr, functions)) == list(map(repr, shipped))


class RandAugment(_Policy):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform, transform.ops)
        self._ops, self._count = list(transform.ops), transform.num_layers
        weights = transform.choice_weights
        self._weights = None if weights is None else list(weights)
        choices = len(self._ops) if weights is None else sum(weight > 0 for weight in weights)
        require(choices >= (1 if weights is None else self._count), "it has too few operations")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        chosen = random.numpy.several(len(self._ops), self._count, self._weights)
        return self._draw_all([self._ops[index] for index in chosen], image, random.python)


class AutoAugment(_Policy):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform, (op for policy in transform.policy for op in policy))
        self._policies = list(transform.policy)
        require(self._policies, "it has no policies")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator = random.python
        return self._draw_all(self._policies[generator.below(len(self._policies))], image, generator)
