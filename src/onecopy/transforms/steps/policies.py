"""torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`.

Their operations and magnitudes are read from the transform itself.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from onecopy.system.torch_internals import augmentation_policies, augmentation_space
from onecopy.transforms.branching import branch, when
from onecopy.transforms.elementwise import Numbers, as_one, each, pick, truncated, where
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.agreement import colors_agree, warps_agree
from onecopy.transforms.imaging.edits import Kind
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Operation, Operations
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import LibraryTransform, require, require_bytes
from onecopy.transforms.steps.warps import Warping

_BLENDS = {
    "Brightness": Kind.BRIGHTNESS,
    "Color": Kind.SATURATION,
    "Contrast": Kind.CONTRAST,
    "Sharpness": Kind.SHARPNESS,
}
_PLAIN = {"AutoContrast": Kind.AUTOCONTRAST, "Equalize": Kind.EQUALIZE, "Invert": Kind.INVERT}
_OTHERS = ("Identity", "Posterize", "Solarize", "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_AUTO_AUGMENT_BINS = 10


class _Policy(Warping):
    draws_batches = needs_one_image = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        bins = getattr(transform, "num_magnitude_bins", _AUTO_AUGMENT_BINS)
        self._space = lru_cache(maxsize=256)(partial(augmentation_space, transform, bins))
        self._names = list(self._space(1, 1))
        known = {*_BLENDS, *_PLAIN, *_OTHERS}.issuperset(self._names)
        require(known, "it has an operation that onecopy does not know")

    def output_type(self, image: ImageType) -> ImageType:
        require_bytes(image)
        return super().output_type(image)

    def require_exact(self, image: ImageType) -> None:
        self._require_agreement(image, colors_agree, warps_agree)

    def annotation_class(self, kind: type) -> type:
        require(kind is np.ndarray, "it does not take masks, boxes or keypoints")
        return kind

    def _space_of(self, image: Geometry) -> Any:
        height, width = as_one(image.height), as_one(image.width)
        require(np.ndarray not in (type(height), type(width)), "its amounts depend on each image's size")
        return self._space(height, width)

    def _draw_sign(self, generator: Generator) -> Numbers:
        return where(generator.random() <= 0.5 if self.is_v2 else generator.below(2), -1, 1)

    def _operation(self, image: Geometry, name: str, amount: Numbers) -> Operations:
        if name in _BLENDS:
            return (Adjust(_BLENDS[name], (1 + amount,), self.is_v2),)
        if name in _PLAIN:
            return (Adjust(_PLAIN[name], (), self.is_v2),)
        if name == "Posterize":
            return (Adjust(Kind.POSTERIZE, (truncated(amount),), self.is_v2),)
        if name == "Solarize":  # v2 keeps its thresholds as fractions.
            return (Adjust(Kind.SOLARIZE, (amount * 255 if self.is_v2 else amount,), self.is_v2),)
        if name == "Rotate":
            return (self._warp("rotate", angle=amount),)
        if name.startswith("Shear"):
            degrees = each(math.atan, amount) * (180 / math.pi)
            shear = (degrees, 0.0) if name == "ShearX" else (0.0, degrees)
            return (self._affine(shear=shear, center=[0, 0]),)
        if name.startswith("Translate"):
            pixels = truncated(amount)
            return (self._affine(shift=(pixels, 0) if name == "TranslateX" else (0, pixels)),)
        return ()


class RandAugment(_Policy):
    """Also `TrivialAugmentWide`, which makes one operation and draws its magnitude."""

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._count, self._bin = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)
        bins = range(transform.num_magnitude_bins)
        require(len(bins) > 1, "it has fewer than two bins")
        is_valid = self._bin is None or (self._bin in bins and np.asarray(self._bin).dtype.kind == "i")
        require(is_valid, "its magnitude is not one of its bins")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        draw, operations = partial(self._draw_one, self._space_of(image)), list[Operation]()
        for _ in range(self._count):
            operations += branch(random.torch.below(len(self._names)), draw, image, random)
        return operations

    def _draw_one(self, space: Any, choice: int, image: Geometry, random: Generators) -> Operations:
        generator, name = random.torch, self._names[choice]
        (amounts, is_signed), amount = space[name], 0.0
        if amounts:
            amount = pick(amounts, generator.below(len(amounts)) if self._bin is None else self._bin)
        return self._operation(image, name, self._draw_sign(generator) * amount if is_signed else amount)


class AutoAugment(_Policy):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._policies = augmentation_policies(transform)
        require(all(len(policy) == 2 for policy in self._policies), "a policy is not two operations")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        draw = partial(self._draw_policy, self._space_of(image))
        return branch(random.torch.below(len(self._policies)), draw, image, random)

    def _draw_policy(self, space: Any, choice: int, image: Geometry, random: Generators) -> Operations:
        generator, policy = random.torch, self._policies[choice]
        rolls: list[Numbers] = [None] * len(policy)
        signs = rolls
        if not self.is_v2:  # v1 draws everything first, and v2 only what it comes to need.
            rolls = [generator.random() for _ in policy]
            signs = [where(generator.below(2), 1, -1) for _ in policy]
        operations: list[Operation] = []
        for (name, chance, level), roll, sign in zip(policy, rolls, signs):
            applies = (generator.random() if self.is_v2 else roll) <= float(np.float32(chance))
            operations += when(applies, partial(self._draw_one, space, name, level), image, random, sign)
        return operations

    def _draw_one(
        self, space: Any, name: str, level: int | None, image: Geometry, random: Generators, sign: Numbers
    ) -> Operations:
        amounts, is_signed = space[name]
        amount = amounts[level] if amounts and level is not None else 0.0
        if is_signed:
            amount = amount * (self._draw_sign(random.torch) if self.is_v2 else sign)
        return self._operation(image, name, amount)
