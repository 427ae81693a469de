"""torchvision's `AutoAugment`, `RandAugment` and `TrivialAugmentWide`.

Their operations and magnitudes are read from the transform itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from onecopy.memory.libc import Bytes
from onecopy.system.torch_internals import augmentation_policies, augmentation_space
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging import color
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Operation
from onecopy.transforms.random_source import Generator, Generators
from onecopy.transforms.steps.base import LibraryTransform, Operations, require, require_bytes
from onecopy.transforms.steps.warps import Warping

_BLENDS: dict[str, Callable[..., Bytes]] = {
    "Brightness": color.brightness,
    "Color": color.saturation,
    "Contrast": color.contrast,
    "Sharpness": color.sharpness,
}
_PLAIN = {"AutoContrast": color.autocontrast, "Equalize": color.equalize, "Invert": color.invert}
_OTHERS = ("Identity", "Posterize", "Solarize", "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")
_AUTO_AUGMENT_BINS = 10


class _Policy(Warping):
    needs_one_image = True
    _moves_masks = False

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

    def annotation_class(self, kind: type) -> type:
        require(kind is np.ndarray, "it does not take masks, boxes or keypoints")
        return kind

    def _draw_sign(self, generator: Generator) -> int:
        return -1 if (generator.random() <= 0.5 if self.is_v2 else generator.below(2)) else 1

    def _operation(self, image: Geometry, name: str, amount: float) -> Operations:
        if name in _BLENDS:
            return (Adjust(_BLENDS[name], (1 + amount,)),)
        if name in _PLAIN:
            return (Adjust(_PLAIN[name]),)
        if name == "Posterize":
            return (Adjust(color.posterize, (int(amount),)),)
        if name == "Solarize":  # v2 keeps its thresholds as fractions.
            return (Adjust(color.solarize, (amount * 255 if self.is_v2 else amount,)),)
        if name == "Rotate":
            return (self._rotation(image, amount),)
        if name.startswith("Shear"):
            degrees = math.degrees(math.atan(amount))
            shear = (degrees, 0.0) if name == "ShearX" else (0.0, degrees)
            return (self._affine(image, shear=shear, center=[0, 0]),)
        if name.startswith("Translate"):
            return (
                self._affine(image, shift=(int(amount), 0) if name == "TranslateX" else (0, int(amount))),
            )
        return ()


class RandAugment(_Policy):
    """Also `TrivialAugmentWide`, which makes one operation and draws its magnitude."""

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._count, self._bin = getattr(transform, "num_ops", 1), getattr(transform, "magnitude", None)
        is_valid = self._bin is None or self._bin in range(transform.num_magnitude_bins)
        require(is_valid, "its magnitude is not one of its bins")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, space = random.torch, self._space(image.height, image.width)
        operations: list[Operation] = []
        for _ in range(self._count):
            name = self._names[generator.below(len(space))]
            (amounts, is_signed), amount = space[name], 0.0
            if amounts:
                amount = amounts[generator.below(len(amounts)) if self._bin is None else self._bin]
            sign = self._draw_sign(generator) if is_signed else 1
            operations.extend(self._operation(image, name, sign * amount))
        return operations


class AutoAugment(_Policy):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._policies = augmentation_policies(transform)
        require(all(len(policy) == 2 for policy in self._policies), "a policy is not two operations")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, space = random.torch, self._space(image.height, image.width)
        policy = self._policies[generator.below(len(self._policies))]
        if not self.is_v2:  # v1 draws everything first, and v2 only what it comes to need.
            rolls = [generator.random() for _ in policy]
            signs = [1 if generator.below(2) else -1 for _ in policy]
        operations: list[Operation] = []
        for position, (name, chance, level) in enumerate(policy):
            if (generator.random() if self.is_v2 else rolls[position]) <= float(np.float32(chance)):
                amounts, is_signed = space[name]
                amount = amounts[level] if amounts and level is not None else 0.0
                if is_signed:
                    amount *= self._draw_sign(generator) if self.is_v2 else signs[position]
                operations.extend(self._operation(image, name, amount))
        return operations
