"""An unknown step, such as a preset or a maker of views, and the transforms that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch

from onecopy.attributes import is_a, package_of, walk
from onecopy.transforms.albumentations_compose import is_compose
from onecopy.transforms.containers import CONTAINERS
from onecopy.transforms.everywhere import QuietFusing, is_hooked
from onecopy.transforms.node import Node, Trace, Transform
from onecopy.transforms.sample import Sample
from onecopy.transforms.steps.known import step_class

_MOST_ITEMS, _MOST_PARTS = 256, 4096  # More are data or a network, and no steps.


class Precompiled:
    """A callable that stands for another, `__wrapped__`, which is compiled in its place."""

    __wrapped__: Transform


class OwnCode(Node):
    """Runs as written, while the hooks fuse what it calls. Only `trace` looks at what it holds."""

    def __init__(self, transform: Transform, compile_step: Callable[[Transform], Node]) -> None:
        super().__init__(transform)
        self._compile_step = compile_step
        self._fusing = QuietFusing()

    def run(self, sample: Sample) -> None:
        with self._fusing.in_place():
            super().run(sample)

    def trace(self, trace: Trace) -> None:
        held = list(held_transforms(self.transform))
        if not held:
            super().trace(trace)
            return
        images = [signature[:1] for signature in trace.signatures]
        trace.note(self.transform, "it is your own code, but the transforms that it calls are fused")
        for name, transform in held:
            inner = Trace(images, True, trace.depth + 1, trace.verdicts)
            inner.note(name, None)
            inner.depth += 1
            self._compile_step(transform).trace(inner)


def held_transforms(holder: object) -> Iterator[tuple[str, Transform]]:
    """Yield what is fused when an object's code calls it, with the name under which the object holds it."""
    found = walk(holder, enter=lambda value: value is holder or _may_hold_steps(value), max_items=_MOST_ITEMS)
    for path, value in islice(found, _MOST_PARTS):
        if value is not holder and is_fused_when_called(value):
            yield path.replace("._modules", "").removeprefix(".__self__").removeprefix("."), value


def is_fused_when_called(value: object) -> bool:
    kind = type(value)
    if is_a(value, Precompiled) or is_compose(kind):
        return True
    return is_hooked(kind) and (kind in CONTAINERS or bool(step_class(kind)))


def _may_hold_steps(value: Any) -> bool:
    if is_a(value, (list, tuple, dict)):
        return True
    kind = type(value)
    is_closed = package_of(kind) == "onecopy" or is_a(value, torch.Tensor) or step_class(kind)
    return not (is_closed or is_fused_when_called(value))
