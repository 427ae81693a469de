"""`TrivialAugmentWide` and `RandAugment`. Operations and magnitudes are read from the transform itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from onecopy.imaging import color, geometry
from onecopy.imaging.forms import Form
from onecopy.loading.dice import Dice
from onecopy.loading.steps.registry import Fused, fill_of, fuses, is_v2, mode_of, require, require_bytes
from onecopy.memory.libc import Bytes

Choice = tuple[str, list[float], bool]  # an operation, its magnitudes, and whether they may be negated

_COLORS: dict[str, Callable[[Bytes, float], Bytes]] = {
    "Identity": lambda pixels, amount: pixels,
    "Brightness": lambda pixels, amount: color.brightness(pixels, 1 + amount),
    "Color": lambda pixels, amount: color.saturation(pixels, 1 + amount),
    "Contrast": lambda pixels, amount: color.contrast(pixels, 1 + amount),
    "Sharpness": lambda pixels, amount: color.sharpness(pixels, 1 + amount),
    "Posterize": lambda pixels, amount: color.posterize(pixels, int(amount)),
    "Solarize": color.solarize,
    "AutoContrast": lambda pixels, amount: color.autocontrast(pixels),
    "Equalize": lambda pixels, amount: color.equalize(pixels),
}
_WARPS: dict[str, Callable[[float, int, int], geometry.Matrix]] = {
    "ShearX": lambda amount, height, width: (1, amount, 0, 0, 1, 0),
    "ShearY": lambda amount, height, width: (1, 0, 0, amount, 1, 0),
    "TranslateX": lambda amount, height, width: (1, 0, -int(amount), 0, 1, 0),
    "TranslateY": lambda amount, height, width: (1, 0, 0, 0, 1, -int(amount)),
    "Rotate": geometry.rotation,
}


@fuses("TrivialAugmentWide", "RandAugment")
def _policy(step: Any, form: Form) -> Fused:
    require_bytes(form)
    mode, fill = mode_of(step), fill_of(step, form)
    require(mode in geometry.WARP_MODES, f"it interpolates by {mode}")
    rounds, fixed = getattr(step, "num_ops", 1), getattr(step, "magnitude", None)
    choices_for = lru_cache(maxsize=64)(lambda height, width: _choices(step, height, width))
    known = all(name in _COLORS or name in _WARPS for name, _, _ in choices_for(1, 1))
    require(known, "it has an operation that onecopy does not know")

    def apply(pixels: Bytes, dice: Dice) -> Bytes:
        choices = choices_for(*pixels.shape[:2])
        for _ in range(rounds):
            name, amounts, signed = choices[dice.below(len(choices))]
            amount = amounts[dice.below(len(amounts)) if fixed is None or len(amounts) == 1 else fixed]
            pixels = operate(pixels, name, -amount if signed and dice.below(2) else amount, mode, fill, form)
        return pixels

    return Fused(form, apply)


def operate(pixels: Bytes, name: str, amount: float, mode: str, fill: geometry.Fill, form: Form) -> Bytes:
    if name in _COLORS:
        return _COLORS[name](pixels, amount)
    matrix = _WARPS[name](amount, *pixels.shape[:2])
    mode = "nearest" if name.startswith("Translate") else mode  # Whole pixels need no interpolation.
    return geometry.warp(pixels, matrix, mode, fill, soft_edge=form.is_tensor)


def _choices(step: Any, height: int, width: int) -> list[Choice]:
    bins = step.num_magnitude_bins
    if is_v2(step):
        space = {
            name: (of(bins, height, width), signed) for name, (of, signed) in step._AUGMENTATION_SPACE.items()
        }
        if "Solarize" in space:  # v2 keeps its thresholds as fractions.
            space["Solarize"] = space["Solarize"][0] * 255, False
    elif hasattr(step, "num_ops"):
        space = step._augmentation_space(bins, (height, width))
    else:
        space = step._augmentation_space(bins)
    return [
        (name, [0.0] if amounts is None else amounts.reshape(-1).tolist(), signed)
        for name, (amounts, signed) in space.items()
    ]
