"""What a call writes without reading it, which a hit would leave undone.

That matters if it adds to a container of its instance, or if a dataset's own code reads the place.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

from onecopy.attributes import is_a
from onecopy.identity.definitions import is_users, is_users_module
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.places import Place

_READING_METHODS = ("__getitem__", "__getitems__", "__iter__")


class Effects:
    def __init__(self, found: Dependencies) -> None:
        read = {value.slot for value in found.values}
        self._appended = [place for place in found.appended if place.slot not in read]
        self._assigned = [place for place in found.assigned if place.slot not in read]
        self._datasets: set[tuple[type, str]] = set()  # whose code has been looked through
        self._read_by_datasets: list[Place] = []

    def sizes(self, instance: object) -> list[object]:
        """Return what `after_call` takes."""
        return [_size(place, instance) for place in self._appended]

    def after_call(self, instance: object, sizes: list[object]) -> str | None:
        """Name a place in which the call has left something that matters."""
        grown = [place for place, size in zip(self._appended, sizes) if _size(place, instance) != size]
        if not grown and not self._assigned:
            return None
        for place in grown:
            if place.label.startswith("self."):
                return place.label
        for dataset, method in _reading_datasets(instance):
            self._look_through(dataset, method)
        # An assignment counts even if it leaves the value as it was, since after other calls it would not.
        return next((each.label for each in (*grown, *self._assigned) if self._is_read(each)), None)

    def _is_read(self, place: Place) -> bool:
        return any(place is each for each in self._read_by_datasets)

    def _look_through(self, dataset: object, method: str) -> None:
        if (type(dataset), method) in self._datasets:
            return
        values = [value for value in Dependencies(method, dataset).values if value.is_data]
        slots, held = {value.slot for value in values}, {id(value.value) for value in values}
        for place in (*self._appended, *self._assigned):
            is_container = is_a(place.value, (list, deque, set, dict))
            if place.slot in slots or place.slot[0] in held or (is_container and id(place.value) in held):
                self._read_by_datasets.append(place)
        self._datasets.add((type(dataset), method))


def _size(place: Place, instance: object) -> object:
    with suppress(Exception):
        held = instance if place.read is None else place.read(instance)
        # A buffer that is full keeps its length.
        return len(held), held and is_a(held, (list, deque)) and (id(held[0]), id(held[-1]))  # type: ignore[arg-type, index]
    return None


def _reading_datasets(instance: object) -> Iterator[tuple[object, str]]:
    """Yield the instance if it is a dataset, and the user's datasets that are making this call."""
    for method in _READING_METHODS:
        if is_users(getattr(type(instance), method, None)):
            yield instance, method
    frame: FrameType | None = sys._getframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if (
            code.co_name in _READING_METHODS
            and code.co_argcount
            and is_users_module(frame.f_globals.get("__name__"))
        ):
            yield frame.f_locals.get(code.co_varnames[0]), code.co_name
