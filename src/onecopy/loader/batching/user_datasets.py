"""Fusing the transforms of datasets that have their own `__getitem__`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import Dataset

from onecopy.attributes import is_a
from onecopy.datasets.leaf import Readable
from onecopy.datasets.reader import Reader, current_reader
from onecopy.identity.draws.generators import names_in
from onecopy.loader.batching.readers import Pipelines, Transform
from onecopy.results.cached.split.stand_ins import TRANSFORM_NAMES
from onecopy.transforms.fused import fuse, unfused
from onecopy.transforms.wrappers import can_tell_stand_ins, code_of

Attribute = tuple[dict[str, Any], str, Transform]  # a dataset's attributes, a name among them, and its value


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
        for value in () if is_a(dataset, Readable) else attributes.values():
            items = value if type(value) in (list, tuple) and value and is_a(value[0], Dataset) else (value,)
            pending += [item for item in items if is_a(item, Dataset)]


class _InnerReader(Reader):
    """For a dataset of ours that the user's code reads: it gets real images, from the usual generators."""

    def __init__(self, pipelines: Pipelines) -> None:
        self._pipelines = pipelines

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        return self._pipelines.of(transform)(*arguments, **named)


class FusedAttributes:
    """The fused twins of such transforms, which take their places while a batch is made."""

    def __init__(self, datasets: Iterable[object], pipelines: Pipelines) -> None:
        found = [each for each in transforms_in(datasets) if unfused(each[2]) is each[2]]
        distinct = {id(value): value for _, _, value in found if pipelines.of(value).fuses}
        self._reader = _InnerReader(pipelines)
        self._twins = {key: fuse(value) for key, value in distinct.items()}
        self._attributes = [each for each in found if id(each[2]) in distinct]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        for attributes, name, value in self._attributes:
            if attributes.get(name) is value:
                attributes[name] = self._twins[id(value)]
        token = current_reader.set(self._reader)
        try:
            yield
        finally:
            current_reader.reset(token)
            for attributes, name, value in self._attributes:
                if attributes.get(name) is self._twins[id(value)]:
                    attributes[name] = value
