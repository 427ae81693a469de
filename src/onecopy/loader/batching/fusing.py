"""Compiling a pass's transforms, and fusing them in datasets that are read as written."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch.utils.data import Dataset

from onecopy.attributes import is_a
from onecopy.datasets.leaf import StagedDataset
from onecopy.datasets.stage import Caller, Transform, current_caller
from onecopy.results.cached.split.stand_ins import TRANSFORM_NAMES
from onecopy.transforms.everywhere import QuietFusing, is_fusing
from onecopy.transforms.own_code import is_fused_when_called
from onecopy.transforms.pipeline import Pipeline


class Pipelines:
    """Each transform, compiled once. One that a whole pass has not used is forgotten."""

    def __init__(self) -> None:
        self._used: dict[int, Pipeline] = {}  # by the id of the transform, which the pipeline keeps alive
        self._unused: dict[int, Pipeline] = {}

    def of(self, transform: Transform) -> Pipeline:
        key = id(transform)
        if key not in self._used:
            self._used[key] = self._unused.get(key) or Pipeline(transform)
        return self._used[key]

    def begin_pass(self) -> None:
        self._used, self._unused = {}, self._used

    @classmethod
    def of_copies(cls, transforms: Iterable[Transform]) -> Pipelines:
        """Compile transforms as they are now, so that no later edit reaches them. They must be kept alive."""
        pipelines = cls()
        for key, transform in {id(each): each for each in transforms}.items():
            with suppress(Exception):  # Someone has attached a thing to it that cannot be copied.
                pipelines._used[key] = Pipeline(copy.deepcopy(transform))
        return pipelines

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipelines, ()


def transforms_in(datasets: Iterable[object]) -> Iterator[Transform]:
    """Yield, for `explain`, the transforms of some datasets and of the datasets that those hold."""
    pending, seen = list(datasets), set()
    while pending:
        dataset = pending.pop()
        if id(dataset) in seen:
            continue
        seen.add(id(dataset))
        attributes = getattr(dataset, "__dict__", {})
        for name, value in attributes.items():
            if callable(value) and (name in TRANSFORM_NAMES or is_fused_when_called(value)):
                yield value
        for value in () if is_a(dataset, StagedDataset) else attributes.values():
            items = value if type(value) in (list, tuple) and value and is_a(value[0], Dataset) else (value,)
            pending += [item for item in items if is_a(item, Dataset)]


class FusingCaller(Caller):
    """For `dataset[index]`: it gives real images, from the usual generators."""

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        return (self._pipelines.of(transform) if is_fusing() else transform)(*arguments, **named)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Our datasets then call through it, and the hooks fuse what the user's code calls."""
        token = current_caller.set(self)
        try:
            with QuietFusing().in_place():
                yield
        finally:
            current_caller.reset(token)
