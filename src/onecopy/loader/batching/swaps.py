"""Keeping a transform that is swapped in or edited during a pass out of that pass.

Workers have copies of the datasets. But the training process reads the datasets themselves as the first
batch is asked for, where it makes a sample or a label on its own, and where it starts workers again.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from operator import is_
from typing import Any

from onecopy.attributes import instance_dict, is_a, package_of, walk
from onecopy.datasets.leaf import StagedDataset
from onecopy.identity.passes import datasets_within
from onecopy.results.cached.inputs import TRANSFORMS
from onecopy.results.cached.leaf import CachedSource
from onecopy.transforms.fused import FusedTransform

_GONE = object()
_CONTAINERS = list, dict, OrderedDict
_MOST_ITEMS, _MOST_PARTS = 256, 4096  # More are data or a network, not the settings of steps.


class PassTransforms:
    """The callables that some datasets held when a pass began, and perhaps their settings."""

    def __init__(self, dataset: object, *, with_settings: bool) -> None:
        datasets = list(datasets_within(dataset))
        # Any other empty attribute may be a handle that opens later, and must then stay.
        self._places: list[tuple[dict[str, Any], str]] = [
            (held, name)
            for each in datasets
            for held in [instance_dict(each)]
            for name, value in list(held.items())
            if callable(value) or (value is None and (name in TRANSFORMS or is_a(each, StagedDataset)))
        ]
        self._values = self._now()
        # One that is assigned through `cache` is split anew, and the leaf moves on to another cache.
        self._leaves = {each: vars(each).copy() for each in datasets if type(each) is CachedSource}
        self._settings = Settings(self._values if with_settings else ())

    @contextmanager
    def as_begun(self) -> Iterator[None]:
        """Like `in_place`, with the settings too: for the moment at which copies are taken."""
        with self.in_place(), self._settings.in_place():
            yield

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put them back for a while. What the datasets' own code assigns meanwhile belongs to the pass."""
        swapped, moved = [], []
        try:
            for leaf, state in self._leaves.items():
                if leaf.assigned is not state["assigned"] or leaf.after is not state["after"]:
                    moved.append((vars(leaf), vars(leaf).copy()))
                    vars(leaf).update(state)
            for (held, name), ours in zip(self._places, self._values):
                theirs = held.get(name, _GONE)
                if theirs is not ours and ours is not _GONE and (theirs is None or callable(theirs)):
                    swapped.append((held, name, theirs))
                    held[name] = ours
            yield
        finally:
            self._values = self._now()
            self._leaves = {leaf: vars(leaf).copy() for leaf in self._leaves}
            for held, state in moved:
                held.update(state)
            for held, name, theirs in swapped:
                held[name] = theirs

    def _now(self) -> list[object]:
        return [held.get(name, _GONE) for held, name in self._places]


class Settings:
    """The attributes of some callables, and of the callables and short lists and dicts within them.

    A deep copy would not do: a bound method would take its whole dataset along, and a lock cannot be copied.
    """

    def __init__(self, transforms: Iterable[object] = ()) -> None:
        found = walk(tuple(transforms), enter=_holds_settings, max_items=_MOST_ITEMS)
        parts = [part for _, part in islice(found, _MOST_PARTS) if _holds_settings(part)]
        containers = (part if type(part) in _CONTAINERS else instance_dict(part) for part in parts)
        self._containers: list[Any] = [
            each for each in containers if type(each) in _CONTAINERS and len(each) <= _MOST_ITEMS
        ]
        self._contents = [each.copy() for each in self._containers]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put them back for a while. What the callables themselves assign meanwhile belongs to the pass."""
        edited = []
        try:
            for container, ours in zip(self._containers, self._contents):
                if not _holds(container, ours):
                    edited.append((container, container.copy()))
                    _refill(container, ours)
            yield
        finally:
            self._contents = [each.copy() for each in self._containers]
            for container, theirs in edited:
                _refill(container, theirs)


def _holds_settings(value: object) -> bool:
    kind = type(value)
    if kind is tuple or kind in _CONTAINERS or is_a(value, FusedTransform):
        return True
    # Our own callables, such as a memoized function, have state that must never be turned back.
    return callable(value) and not is_a(value, type) and package_of(kind) != "onecopy"


def _holds(container: Any, contents: Any) -> bool:
    if len(container) != len(contents) or not all(map(is_, container, contents)):
        return False
    return type(container) is list or all(map(is_, container.values(), contents.values()))


def _refill(container: Any, contents: Any) -> None:
    if type(container) is list:
        container[:] = contents
        return
    # Never by `clear`: another thread may be reading an attribute that has not changed.
    container.update(contents)
    for key in container.keys() - contents.keys():
        del container[key]
