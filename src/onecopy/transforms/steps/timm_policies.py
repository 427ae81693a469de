"""timm's `RandAugment` and `AutoAugment`, which are lists of its `AugmentOp`s."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import numpy as np
from PIL import Image

from onecopy.transforms import matrices
from onecopy.transforms.branching import branch, when
from onecopy.transforms.elementwise import Numbers, at_least, at_most, pick, truncated, where
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.agreement import colors_agree, warps_agree
from onecopy.transforms.imaging.edits import Kind
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.table import BICUBIC, BILINEAR, NEAREST
from onecopy.transforms.operations import Adjust, Operation, Operations
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import LibraryTransform, Step, obstacle_in, require
from onecopy.transforms.steps.recognition import UNKNOWN, is_known

_FULL_MAGNITUDE = 10.0
_FILTERS = {
    Image.Resampling.NEAREST: NEAREST,
    Image.Resampling.BILINEAR: BILINEAR,
    Image.Resampling.BICUBIC: BICUBIC,
}


class _Context(NamedTuple):
    """What an operation may need to know beside its level, which is its magnitude over 10."""

    image: Geometry
    generator: Generator
    op: LibraryTransform

    def signed(self, amount: Numbers) -> Numbers:
        return where(self.generator.random() > 0.5, -amount, amount)

    def increasing(self, level: Numbers) -> Numbers:
        return at_least(1.0 + self.signed(level * 0.9), 0.1)

    def fraction(self, level: Numbers) -> Numbers:
        return self.signed(level * self.op.hparams.get("translate_pct", 0.45))

    def pixels(self, level: Numbers) -> Numbers:
        return self.signed(level * self.op.hparams["translate_const"])

    def warp(self, *matrix: Numbers) -> Operation:
        modes = self.op.kwargs["resample"]
        if isinstance(modes, list | tuple):
            filter = pick([_FILTERS[mode] for mode in modes], self.generator.below(len(modes)))
        else:
            filter = _FILTERS[modes]
        return Adjust(Kind.WARP, (filter, *(self.op.kwargs["fillcolor"] * 3)[:3], *matrix))

    def rotate(self, degrees: Numbers) -> Operation:
        return self.warp(*matrices.rotate(self.image, False, degrees))


def _between(low: float, high: float, level: Numbers) -> Numbers:
    return at_most(low + (high - low) * level, high)


def _posterize(bits: Numbers) -> Operation:
    return Adjust(Kind.POSTERIZE, (at_least(at_most(bits, 8), 0),))


_OPERATIONS: dict[str, Callable[[Numbers, _Context], Operation]] = {
    "AutoContrast": lambda level, at: Adjust(Kind.AUTOCONTRAST),
    "Equalize": lambda level, at: Adjust(Kind.EQUALIZE),
    "Invert": lambda level, at: Adjust(Kind.INVERT),
    "Posterize": lambda level, at: _posterize(truncated(level * 4)),
    "PosterizeIncreasing": lambda level, at: _posterize(4 - truncated(level * 4)),
    "PosterizeOriginal": lambda level, at: _posterize(4 + truncated(level * 4)),
    "Solarize": lambda level, at: Adjust(Kind.SOLARIZE, (at_most(truncated(level * 256), 256),)),
    "SolarizeIncreasing": lambda level, at: Adjust(
        Kind.SOLARIZE, (256 - at_most(truncated(level * 256), 256),)
    ),
    "SolarizeAdd": lambda level, at: Adjust(Kind.LIGHTEN_SHADOWS, (at_most(truncated(level * 110), 128),)),
    "Color": lambda level, at: Adjust(Kind.SATURATION, (level * 1.8 + 0.1,)),
    "Contrast": lambda level, at: Adjust(Kind.CONTRAST, (level * 1.8 + 0.1,)),
    "Brightness": lambda level, at: Adjust(Kind.BRIGHTNESS, (level * 1.8 + 0.1,)),
    "Sharpness": lambda level, at: Adjust(Kind.SHARPNESS, (level * 1.8 + 0.1,)),
    "ColorIncreasing": lambda level, at: Adjust(Kind.SATURATION, (at.increasing(level),)),
    "ContrastIncreasing": lambda level, at: Adjust(Kind.CONTRAST, (at.increasing(level),)),
    "BrightnessIncreasing": lambda level, at: Adjust(Kind.BRIGHTNESS, (at.increasing(level),)),
    "SharpnessIncreasing": lambda level, at: Adjust(Kind.SHARPNESS, (at.increasing(level),)),
    "Desaturate": lambda level, at: Adjust(Kind.SATURATION, (1 - _between(0.5, 1.0, level),)),
    "GaussianBlur": lambda level, at: Adjust(Kind.BOX_BLUR, (_between(0.1, 2.0, level),)),
    "GaussianBlurRand": lambda level, at: Adjust(
        Kind.BOX_BLUR, (at.generator.uniform(0.1, 2 * at_most(level, 1)),)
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
    draws_batches = True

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
                all(mode in _FILTERS for mode in modes), "it has an interpolation that Pillow cannot warp by"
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

    def require_exact(self, image: ImageType) -> None:
        self._require_agreement(image, colors_agree, warps_agree)


def _draw_op(
    ops: Sequence[LibraryTransform], choice: Numbers, image: Geometry, random: Generators
) -> Operations:
    """Draw for the chosen op. Its settings are read now, since training scripts change them as they go."""
    if type(choice) is not np.ndarray:
        return _draw_chance(ops, choice, image, random, choice)
    # Ops with equal settings, as most are, draw their chances and levels together.
    settings = [(op.prob, op.magnitude, op.magnitude_std, op.magnitude_max) for op in ops]
    alike = pick([settings.index(each) for each in settings], choice)
    return branch(alike, partial(_draw_chance, ops), image, random, choice)


def _draw_chance(
    ops: Sequence[LibraryTransform], alike: int, image: Geometry, random: Generators, choice: Numbers
) -> Operations:
    op = ops[alike]

    def draw_level(image: Geometry, random: Generators, choice: Numbers) -> Operations:
        magnitude = op.magnitude
        if op.magnitude_std == math.inf:
            magnitude = random.python.uniform(0, magnitude)
        elif op.magnitude_std > 0:
            magnitude = random.python.gauss(magnitude, op.magnitude_std)
        level = at_least(at_most(magnitude, op.magnitude_max or _FULL_MAGNITUDE), 0.0) / _FULL_MAGNITUDE
        return branch(choice, draw_rest, image, random, level)

    def draw_rest(choice: int, image: Geometry, random: Generators, level: Numbers) -> Operations:
        return (_OPERATIONS[ops[choice].name](level, _Context(image, random.python, ops[choice])),)

    return when(op.prob >= 1.0 or random.python.random() <= op.prob, draw_level, image, random, choice)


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
        return [operation for choice in chosen for operation in _draw_op(self._ops, choice, image, random)]


class AutoAugment(_Policy):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform, (op for policy in transform.policy for op in policy))
        self._policies = list(transform.policy)
        require(self._policies, "it has no policies")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return branch(random.python.below(len(self._policies)), self._draw_policy, image, random)

    def _draw_policy(self, choice: int, image: Geometry, random: Generators) -> Operations:
        return [each for op in self._policies[choice] for each in _draw_op((op,), 0, image, random)]
