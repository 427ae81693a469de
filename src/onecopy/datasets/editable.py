"""A list that reads shared rows, until its first edit gives it a private copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


class EditableList(MutableSequence[Any]):
    def __init__(self, rows: Sequence[Any], before_edit: Callable[[], object] | None = None) -> None:
        self.rows: Any = rows
        self.edited = False
        self._before_edit = before_edit

    def _own(self) -> list[Any]:
        if not self.edited:
            if self._before_edit is not None:
                self._before_edit()
            self.rows, self.edited = list(self.rows), True
        return self.rows  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return list(self.rows[index]) if isinstance(index, slice) else self.rows[index]

    def __iter__(self) -> Iterator[Any]:
        yield from self.rows

    def __setitem__(self, index: Any, value: Any) -> None:
        self._own()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._own()[index]

    def insert(self, index: int, value: Any) -> None:
        self._own().insert(index, value)

    def clear(self) -> None:
        self._own().clear()

    def sort(self, *, key: Callable[[Any], Any] | None = None, reverse: bool = False) -> None:
        self._own().sort(key=key, reverse=reverse)

    def copy(self) -> list[Any]:
        return list(self.rows)

    __copy__ = copy

    def duplicate(self) -> EditableList:
        """Return a list with edits of its own, which still shares the rows that have none."""
        twin = EditableList(self.copy() if self.edited else self.rows, self._before_edit)
        twin.edited = self.edited
        return twin

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __mul__(self, times: int) -> list[Any]:
        return self.copy() * times

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | bytes | tuple) or not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.copy(), dtype)

    def __repr__(self) -> str:
        return repr(self.copy()) if len(self) <= 6 else f"{self[:3]!r}"[:-1] + f", ... {len(self):,} in all]"

    def _fingerprint_(self) -> object:
        return self.rows
