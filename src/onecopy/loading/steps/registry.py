"""Which transforms can be fused, and turning a list of them into one run over bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torchvision import transforms
from torchvision.transforms import v2

from onecopy.imaging.decode import Jpeg
from onecopy.imaging.deferred import Deferred, realized
from onecopy.imaging.forms import Form
from onecopy.imaging.geometry import Fill
from onecopy.imaging.resize import Box
from onecopy.loading.dice import Dice
from onecopy.memory.libc import Bytes


class Patch(NamedTuple):
    """Floats to write over a finished image."""

    box: Box
    values: NDArray[np.float32]  # broadcasts to (channels, height, width)


# An operation never writes to its input, which may be the cache itself.
Operation = Callable[[Any, Dice], Any]
PatchOperation = Callable[[list[Patch], tuple[int, ...], Dice], None]


@dataclass
class Fused:
    """What one transform comes to, given the form of its input."""

    form: Form
    operation: Operation | None = None
    takes: type | None = None  # Besides pixels: a `Jpeg`, of which it decodes what it needs, or a `Deferred`.
    defers: bool = False  # It may return a `Deferred`.
    patching: PatchOperation | None = None


class Unfusable(Exception):
    """Says why a transform of a known type has to run as written."""


Builder = Callable[[Any, Form], Fused]
_builders: dict[type, Builder] = {}


def fuses(*names: str) -> Callable[[Builder], Builder]:
    """Register a builder for the v1 and v2 transforms of these names, by exact type."""

    def register(builder: Builder) -> Builder:
        for module in (transforms, v2):
            _builders.update({getattr(module, name): builder for name in names if hasattr(module, name)})
        return builder

    return register


def is_known(step: object) -> bool:
    return type(step) in _builders


def is_v2(step: object) -> bool:
    return isinstance(step, v2.Transform)


def fuse(step: Any, form: Form) -> Fused:
    require(is_known(step), "its type is not one that onecopy knows")
    changed = getattr(step, "_forward_hooks", None) or getattr(step, "_forward_pre_hooks", None)
    require(not changed and "forward" not in vars(step), "it has been hooked or patched")
    fused = _builders[type(step)](step, form)
    if fused.form.kind == "tv_image" and not is_v2(step):  # v1 computes with torch, which unwraps it.
        fused.form = fused.form._replace(kind="tensor")
    return fused


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unfusable(reason)


def require_bytes(form: Form) -> None:
    require(form.kind != "array", "its input is a NumPy array")
    require(form.floats is None, "it comes after the step to floats")


def require_movable(form: Form, *, fills: bool = False) -> None:
    """Moving pixels commutes with the step to floats, so it can be done first, on bytes."""
    require(form.kind != "array", "its input is a NumPy array")
    require(not form.patched, "it comes after RandomErasing on floats")
    if fills and form.floats is not None:
        require(not any(form.floats.bias), "it fills floats with a constant")


def mode_of(step: Any) -> str:
    return str(getattr(step.interpolation, "value", step.interpolation))


def fill_of(step: Any, form: Form) -> Fill:
    fill = step.fill or 0
    values = tuple(fill) if isinstance(fill, list | tuple) else (fill,)
    plain = len(values) in (1, form.channels) and all(isinstance(value, int | float) for value in values)
    require(plain, "its fill is not a number for each channel")
    require(form.floats is None or not any(values), "it fills floats with a constant")
    return tuple(map(int, values)) * (form.channels // len(values))


@dataclass
class Run:
    """The longest stretch of fusable steps at the start of a list."""

    form: Form
    count: int = 0
    operations: list[Operation] = field(default_factory=list)
    patchings: list[PatchOperation] = field(default_factory=list)
    obstacle: str = ""  # why the next step is not part of it


def compile_run(steps: Sequence[Any], form: Form) -> Run:
    """The run's operations take pixels or a `Jpeg`, and give pixels or a `Deferred`."""
    run = Run(form)
    lazy: type | None = Jpeg  # what the next operation may be given in place of pixels
    for step in steps:
        try:
            fused = fuse(step, run.form)
        except Unfusable as reason:
            run.obstacle = str(reason)
            break
        if fused.operation is not None:
            run.operations += [realized] * (lazy not in (None, fused.takes)) + [fused.operation]
            lazy = Deferred if fused.defers else None
        if fused.patching is not None:
            run.patchings.append(fused.patching)
        run.form, run.count = fused.form, run.count + 1
    if lazy is Jpeg:
        run.operations.append(realized)
    return run


def by_chance(chance: float, operation: Operation) -> Operation:
    return lambda pixels, dice: operation(pixels, dice) if dice.random() < chance else pixels


@fuses("RandomApply")
def _random_apply(step: Any, form: Form) -> Fused:
    run = compile_run(list(step.transforms), form)
    require(not run.obstacle, f"of a step inside it: {run.obstacle}")
    same = run.form[1:] == form[1:] and run.form.is_tensor == form.is_tensor and not run.patchings
    require(same, "the steps inside it change the image's type")

    def apply(pixels: Bytes, dice: Dice) -> Bytes:
        for operation in run.operations:
            pixels = operation(pixels, dice)
        return realized(pixels)

    return Fused(form, by_chance(step.p, apply))


@fuses("Identity")
def _identity(step: Any, form: Form) -> Fused:
    return Fused(form)
