"""All that a dataset's loads read, and noticing that it has changed: for `cache` and `loader=`.

`is_intact` takes microseconds, and sees the edits of small values and of a sample's own row. `changes` can
also hash the large values again, which is worth it once for each pass.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np

from onecopy.attributes import package_of
from onecopy.identity import passes
from onecopy.identity.contents import contents_of
from onecopy.identity.places import ABSENT
from onecopy.identity.rows import Column, columns_of, has_its_constants, has_row
from onecopy.identity.values import Inspect, WatchedValue
from onecopy.memory.codec import is_plain_tensor

_LONGEST_COMPARED_TABLE = 256  # A longer one is compared by row.
_IMMUTABLE_PACKAGES = ("pyarrow", "datasets")
_PATIENCE = 50  # Between passes, hashing takes 1/50 of the time at most, however many sources there are.

_not_before = 0.0


class Change(NamedTuple):
    before: WatchedValue
    later: WatchedValue  # what is in its place now
    is_late: bool = False  # whether only hashing has shown it, so that loads may have met it already


class Inputs:
    """`instance` is the object whose method was followed, or a copy of that."""

    def __init__(self, values: Iterable[WatchedValue], instance: object, length: int = 0) -> None:
        self.instance = instance
        self._length = length
        self._columns = {value: self._columns_of(value) for value in values}
        self._gather()

    def of_copy(self, instance: object) -> Inputs:
        twin = object.__new__(Inputs)
        vars(twin).update(vars(self), instance=instance, _columns=dict(self._columns))
        return twin

    @property
    def values(self) -> list[WatchedValue]:
        return list(self._columns)

    def is_intact(self, index: int | None = None) -> bool:
        """If it is False, ask for the `changes`, of which there may be none."""
        instance, (attributes, held, reads, tests, rows) = self.instance, self._quick
        try:
            is_same = all(map(is_, attributes(instance), held))
            for read, value in reads:
                is_same = is_same and read(instance) is value
        except Exception:  # What held a value is gone.
            is_same = False
        if not is_same:  # An equal number is no change.
            is_same = not any(self._differs(value, index) for value in self.values)
        for is_unedited in tests:
            is_same = is_same and is_unedited()
        if rows and index is not None and is_same:
            is_same = has_row(rows, index)
        return is_same and ((now := time.monotonic()) < self._expires or now < _not_before)

    def changes(
        self, index: int | None = None, *, hashing: bool = False, inspect: Inspect = contents_of
    ) -> list[Change]:
        """Return each value that is not as it was. What is in its place now counts from here on."""
        global _not_before
        started = time.monotonic()
        has_expired = started >= max(self._expires, _not_before) and not passes.in_worker
        hashing |= has_expired
        found = []
        for value, columns in list(self._columns.items()):
            is_seen = self._differs(value, index)
            may_differ = hashing and _may_hide_edits(value, columns)
            if is_seen or (may_differ and not has_its_constants(value.value, columns)):
                later = value.again(self.instance, inspect)
                is_equal = later.equals(value)
                if not is_equal:
                    found.append(Change(value, later, not is_seen))
                del self._columns[value]
                self._columns[later] = columns if is_equal and not is_seen else self._columns_of(later)
        self._gather()
        if has_expired:
            _not_before = time.monotonic() + _PATIENCE * (time.monotonic() - started)
        return found

    def absorb(self, index: int | None = None) -> list[Change]:
        """After a load, return what it has changed itself. Of that, only first values are still watched."""
        if self.is_intact(index):
            return []
        found = []
        for value in [each for each in self._columns if self._differs(each, index)]:
            del self._columns[value]
            later = value.again(self.instance)
            if not later.equals(value):
                found.append(Change(value, later))
            if value.is_unset:
                self._columns[later] = self._columns_of(later)
        self._gather()
        return found

    def _differs(self, value: WatchedValue, index: int | None) -> bool:
        columns = self._columns.get(value)
        return not value.is_intact(self.instance) or bool(
            columns and index is not None and not has_row(columns, index)
        )

    def _columns_of(self, value: WatchedValue) -> list[Column]:
        is_large = value.is_data and (value.expires or self._length > _LONGEST_COMPARED_TABLE)
        return columns_of(value.value, self._length) if is_large and self._length else []

    def _gather(self) -> None:
        """Lay out for `is_intact` what takes the fewest calls."""
        values = [each for each in self._columns if each.slot != (id(each.value), None)]  # Not the constants.
        named = [each for each in values if type(each.read) is attrgetter and each.value is not ABSENT]
        names = ["__class__", "__class__", *(each.label.partition(".")[2] for each in named)]
        # A frame's rows do not show that a column has been replaced.
        snapshots = [
            each.snapshot
            for each, columns in self._columns.items()
            if each.snapshot and (not columns or hasattr(each.value, "iloc"))
        ]
        self._quick: tuple[Any, ...] = (  # In one assignment, since other threads may be reading.
            attrgetter(*names),
            [self.instance.__class__] * 2 + [each.value for each in named],
            [
                (each.now if each.value is ABSENT else each.read, each.value)
                for each in values
                if each.read and each not in named
            ],
            [each.is_intact for each in snapshots],
            [column for columns in self._columns.values() for column in columns],
        )
        due = [each.expires for each in self._columns if each.expires and _may_hide_edits(each, [])]
        self._expires = min(due) if due and not passes.in_worker else math.inf


def _may_hide_edits(value: WatchedValue, columns: list[Column]) -> bool:
    if not value.digest or package_of(type(value.value)) in _IMMUTABLE_PACKAGES:
        return False
    if passes.in_worker and not (type(value.value) is np.ndarray or is_plain_tensor(value.value)):
        return False  # Only shared memory can change there, and hashing a list would copy its pages.
    return bool(value.expires or columns)
