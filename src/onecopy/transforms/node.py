"""A transform is compiled to a tree of nodes, one for each of its steps and containers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch

from onecopy.attributes import instance_dict, package_of
from onecopy.system.patches import unhooked
from onecopy.transforms.geometry import Geometry, Unfusable
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.random_source import Generators
from onecopy.transforms.sample import Sample, Signature

Transform = Callable[..., Any]

NOT_KNOWN = "onecopy does not know it"
ODD_ARGUMENTS = "it is not given the arguments that it takes"


class Verdict(NamedTuple):
    depth: int
    name: str
    reason: str | None  # why it runs as written, "" if it is fused, or None for a heading


@dataclass
class Trace:
    """Follows the types of a sample through the nodes, without running or drawing anything."""

    signatures: list[Signature]  # all that the sample may have by now
    is_bare: bool
    depth: int = 0
    verdicts: list[Verdict] = field(default_factory=list)

    def note(self, transform: object, reason: str | None) -> None:
        self.verdicts.append(Verdict(self.depth, name_of(transform), reason))
        if reason:  # Suppose that it keeps the type. Floats are then real, and no longer bytes in disguise.
            self.signatures = [
                tuple(
                    torch.Tensor if isinstance(entry, ImageType) and entry.floats else entry
                    for entry in types
                )
                for types in self.signatures
            ]


class Node:
    """The base class runs its transform as written."""

    def __init__(self, transform: Transform, reason: str = NOT_KNOWN) -> None:
        self.transform = transform
        self._reason = reason

    @property
    def fuses(self) -> bool:
        """Tell whether anything in it may be fused."""
        return False

    def run(self, sample: Sample) -> None:
        self._run_as_written(sample, self._reason)

    def _run_as_written(self, sample: Sample, reason: str) -> None:
        if sample.count:
            sample.count(self.transform, reason)
        sample.call(without_hook(self.transform))

    def draw_batch(self, geometry: Geometry, random: Generators) -> None:
        """Decide on a whole batch of images at once, or raise `Unfusable`."""
        raise Unfusable("a step decides on one sample at a time")

    def trace(self, trace: Trace) -> None:
        trace.note(self.transform, self._reason)


def without_hook(transform: Transform) -> Transform:
    """Return what calls a transform past our hook on its class, which would only try to fuse it again."""
    original = unhooked(call := type(transform).__call__)
    return transform if original is call else MethodType(original, transform)


def unwrapped(transform: Any) -> Any:
    """Return the user's own callable that a `partial`, a bound method or a wrapper of ours calls."""
    while True:
        if (kind := type(transform)) is partial or kind is MethodType:
            transform = transform.func if kind is partial else transform.__func__
        elif package_of(kind) == "onecopy" and "__wrapped__" in instance_dict(transform):
            transform = instance_dict(transform)["__wrapped__"]
        else:
            return transform


def name_of(transform: object) -> str:
    transform = unwrapped(transform)
    if isinstance(transform, str):
        return transform
    if type(transform).__name__ == "Compose" and (package := package_of(type(transform))) != "torchvision":
        return f"{package}.Compose"  # Several libraries have one.
    has_own_name = not hasattr(type(transform), "__getattr__") and hasattr(transform, "__qualname__")
    return str(getattr(transform if has_own_name else type(transform), "__name__", "a function"))
