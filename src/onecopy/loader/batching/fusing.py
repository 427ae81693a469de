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
from onecopy.identity.draws.generators import names_in
from onecopy.results.cached.split.stand_ins import TRANSFORM_NAMES
from onecopy.transforms.fused import fuse, unfused
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.wrappers import can_tell_stand_ins, code_of

Attribute = tuple[dict[str, Any], str, Transform]  # a dataset's attributes, a name among them, and its value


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


def transforms_in(datasets: Iterable[object]) -> Iterator[Attribute]:
    """Yield the transforms that may be fused in some datasets, and in the datasets that those hold."""
    pending, seen = list(datasets), set()
    while pending:
        dataset = pending.pop()
        if id(dataset) in seen:
            continue
        seen.add(id(dataset))
        attributes = getattr(dataset, "__dict__", {})
        for name in TRANSFORM_NAMES:
            if callable(attributes.get(name)) and not any(
                name in names_in(code) and can_tell_stand_ins(code) for code in code_of(type(dataset))
            ):
                yield attributes, name, attributes[name]
        # What a cache's source makes is stored, and must not depend on which loader asked first.
        for value in () if is_a(dataset, StagedDataset) else attributes.values():
            items = value if type(value) in (list, tuple) and value and is_a(value[0], Dataset) else (value,)
            pending += [item for item in items if is_a(item, Dataset)]


class FusingCaller(Caller):
    """For `dataset[index]` on a dataset of ours: it gives real images, from the usual generators."""

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        return self._pipelines.of(transform)(*arguments, **named)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        token = current_caller.set(self)
        try:
            yield
        finally:
            current_caller.reset(token)


class FusedAttributes:
    """Fused twins of the transforms in the user's datasets, which take their places for one batch."""

    def __init__(self, datasets: Iterable[object], pipelines: Pipelines) -> None:
        found = [each for each in transforms_in(datasets) if unfused(each[2]) is each[2]]
        distinct = {id(value): value for _, _, value in found if pipelines.of(value).fuses}
        self._caller = FusingCaller(pipelines)
        self._twins = {key: fuse(value) for key, value in distinct.items()}
        self._attributes = [each for each in found if id(each[2]) in distinct]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        for attributes, name, value in self._attributes:
            if attributes.get(name) is value:
                attributes[name] = self._twins[id(value)]
        try:
            with self._caller.in_place():
                yield
        finally:
            for attributes, name, value in self._attributes:
                if attributes.get(name) is self._twins[id(value)]:
                    attributes[name] = value
