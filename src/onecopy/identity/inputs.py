"""All that a dataset's loads read, and noticing that it has changed: for `cache` and `loader=`.

`is_intact` takes microseconds, and sees all edits of small values and those of a sample's own row. `changes`
also hashes the large values again, which is worth it once for each pass.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Iterable
from operator import is_
from typing import Any

from onecopy.identity.contents import Contents, contents_of
from onecopy.identity.evidence import Evidence, unhashed
from onecopy.identity.files import look_at, working_directory
from onecopy.identity.guard import moved_among
from onecopy.identity.hashing import fingerprint
from onecopy.identity.rows import columns_of, has_row
from onecopy.identity.values import WatchedValue

_LONGEST_COMPARED_TABLE = 256  # A longer one is compared by row.
_MOST_LINKS = 8  # Each costs every miss a look at the storage.


class Inputs:
    """`instance` is the object whose method was followed, or a copy of that."""

    def __init__(
        self, values: Iterable[WatchedValue], instance: object, length: int = 0, known: Known | None = None
    ) -> None:
        """`known` hashes the values for which their own digests only stand in."""
        self.instance = instance
        self._length = length
        self._known = known or {}
        self._values = list(values)
        self._columns = {each: columns_of(each.value, length) for each in self._values if each.expires}
        self._columns |= {each: columns_of(each.value, length) for each in self._values if self._is_long(each)}
        self._gather()

    def of_copy(self, instance: object) -> Inputs:
        twin = object.__new__(Inputs)
        vars(twin).update(vars(self), instance=instance, _values=list(self._values), _columns=dict(self._columns))
        return twin

    @property
    def values(self) -> list[WatchedValue]:
        return self._values

    def is_intact(self, index: int | None = None) -> bool:
        instance = self.instance
        try:
            if not all(map(is_, [read(instance) for read in self._reads], self._held)) and not all(
                each.is_in_place(instance) for each in self._values
            ):
                return False
        except Exception:  # What held a value is gone, or never was there.
            if not all(each.is_in_place(instance) for each in self._values):
                return False
        for is_unedited in self._tests:
            if not is_unedited():
                return False
        if self.expires and time.monotonic() > self.expires:
            return False
        return index is None or not self._rows or has_row(self._rows, index)

    def changes(self, *, hashing: bool) -> list[tuple[WatchedValue, WatchedValue]]:
        """Return each value that is not as it was, with what is in its place now. That counts from here on."""
        found = []
        for value in list(self._values):
            is_doubtful = hashing and value.digest and (value.expires or self._columns.get(value))
            if is_doubtful or not value.is_intact(self.instance):
                later = value.again(self.instance, self._inspect_for(value))
                if not later.equals(value, self._known.get(value.label)):
                    found.append((value, later))
                self._replace(value, later, keeps_rows=not found and later.value is value.value)
        self._gather()
        return found

    def absorb(self, index: int | None = None) -> list[WatchedValue]:
        """After a load, take what has changed for that load's own doing, and return it."""
        changed = [
            each
            for each in self._values
            if not each.is_intact(self.instance)
            or (index is not None and not has_row(self._columns.get(each, []), index))
        ]
        for value in changed:
            self._values[self._values.index(value)] = value.again(self.instance, unhashed)
            self._columns.pop(value, None)
        if changed:
            self._gather()
        return changed
