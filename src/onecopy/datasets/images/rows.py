"""The rows of an image dataset: shared by the machine, and yet the user's to edit."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob
from onecopy.sharing.containers.shared_list import SharedList, write_rows


def share_rows(rows: Iterable[object], placement: Placement) -> SharedList:
    blob = Blob.of_content("shared", "rows", placement, lambda writer: pickle.dumps(write_rows(writer, rows)))
    return SharedList(blob, pickle.loads(blob.root))


def with_suffix(rows: SharedList, suffix: str) -> Sequence[Any]:
    """Return paths, or (path, label) rows, in which each path ends in `suffix`. Nothing is copied."""
    return _Suffixed(rows, suffix) if suffix else rows


class _Suffixed(Sequence[object]):
    def __init__(self, rows: SharedList, suffix: str) -> None:
        self._rows = rows
        self._suffix = suffix

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int | slice) -> Any:
        found = self._rows[index]
        return list(map(self._extended, found)) if type(found) is list else self._extended(found)

    def __iter__(self) -> Iterator[object]:
        return map(self._extended, self._rows)

    def _extended(self, row: Any) -> Any:
        return row + self._suffix if type(row) is str else (row[0] + self._suffix, row[1])

    def _fingerprint_(self) -> object:
        return self._rows, self._suffix


class EditableList(MutableSequence[Any]):
    """A list that reads shared rows, until its first edit gives it a private copy."""

    def __init__(self, rows: Sequence[object], before_edit: Callable[[], object] | None = None) -> None:
        self.rows: Any = rows
        self.edited = False
        self._before_edit = before_edit

    def _own(self) -> list[object]:
        if not self.edited:
            if self._before_edit is not None:
                self._before_edit()
            self.rows, self.edited = list(self.rows), True
        return self.rows  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int | slice) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[object]:
        yield from self.rows

    def __setitem__(self, index: Any, value: object) -> None:
        self._own()[index] = value

    def __delitem__(self, index: int | slice) -> None:
        del self._own()[index]

    def insert(self, index: int, value: object) -> None:
        self._own().insert(index, value)

    def clear(self) -> None:
        self._own().clear()

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self._own().sort(key=key, reverse=reverse)

    def copy(self) -> list[object]:
        return list(self.rows)

    __copy__ = copy

    def duplicate(self) -> EditableList:
        """Return a list with edits of its own, which still shares the rows that have none."""
        twin = EditableList(self.copy() if self.edited else self.rows, self._before_edit)
        twin.edited = self.edited
        return twin

    def __add__(self, other: Iterable[object]) -> list[object]:
        return [*self, *other]

    def __radd__(self, other: Iterable[object]) -> list[object]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[object]:
        return self.copy() * times

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | bytes | tuple) or not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[np.generic]:
        return np.array(self.copy(), dtype)

    def __repr__(self) -> str:
        return repr(self.copy()) if len(self) <= 6 else f"{self[:3]!r}"[:-1] + f", ... {len(self):,} in all]"

    def _fingerprint_(self) -> object:
        return self.rows

    def __reduce__(self) -> tuple[object, ...]:
        return list, (), None, iter(self)


def is_edited(rows: Sequence[object]) -> bool:
    """A subclass that pickles its own attributes gets plain lists back, which may hold any edit."""
    return type(rows) is not EditableList or rows.edited


ForkingPickler.register(EditableList, lambda rows: (EditableList, ((),), vars(rows)))
