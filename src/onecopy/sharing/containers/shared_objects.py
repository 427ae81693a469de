"""What a NumPy array of Python objects becomes, since its elements are addresses in one process."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.stores.blob import Shared
from onecopy.sharing.containers.callers import wants_copy
from onecopy.sharing.containers.look_alikes import class_for_others
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.shared_list import SharedList


def object_rows(array: NDArray[Any]) -> Iterator[Any]:
    """Yield an array's rows, flat, as tuples where it has several dimensions."""
    return iter(array) if array.ndim == 1 else (tuple(row.flat) for row in array)


class SharedObjects(Shared):
    """Indexed as the array is, with read-only copies in the place of views. `np.asarray` gives all of it."""

    dtype = np.dtype(object)

    def __init__(self, rows: SharedList, shape: tuple[int, ...]) -> None:
        self.rows = rows
        self._blob = rows._blob
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return class_for_others(self, np.ndarray, "pandas")  # It would pass an ndarray on to C unconverted.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (...,)) if type(index) is tuple else (index,)
        if isinstance(first, slice):
            return self._view(self.rows[first])[(slice(None), *rest)]
        if np.asarray(first).dtype.kind in "iu" and np.ndim(first) == 0:
            return self._view([self.rows[first]])[(0, *rest)]
        if np.ndim(first) == 1:
            chosen = self._array(self.rows[np.asarray(first)])
            return chosen[(np.arange(len(chosen)), *rest)]
        return self._view(list(self.rows))[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows) if self.ndim == 1 else (self._view([row])[0] for row in self.rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._array(list(self.rows)).astype(dtype or object, copy=False)

    def __arrow_array__(self, type: object = None) -> Any:
        return sys.modules["pyarrow"].array(self._plain_(), type)

    def __getattr__(self, name: str) -> Any:
        """Run the rest of an array's methods, such as `tolist` and `astype`, on a private copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a shared array of objects has no attribute {name!r}")
        return getattr(self._view(list(self.rows)), name)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __repr__(self) -> str:
        return f"<shared array of objects, shape {self.shape}>"

    def __reduce__(self) -> Any:
        return self._plain_().__reduce__()

    def _plain_(self) -> NDArray[Any]:
        return self._array(list(self.rows._rows()))

    def _can_change_(self) -> bool:
        return self.rows._can_change_()

    def _count_edits_(self) -> int:
        return self.rows._count_edits_()

    def _edits_(self) -> dict[Any, Any]:
        return self.rows._edits_()

    __setitem__ = fill = sort = partition = put = resize = refusal("array", "array.copy()")

    def _view(self, rows: list[Any]) -> NDArray[Any]:
        """Stand in for a view. A write to it would reach nothing, so only a sample's may be written."""
        array = self._array(rows)
        array.flags.writeable = wants_copy()
        return array

    def _array(self, rows: list[Any]) -> NDArray[Any]:
        cells = rows if self.ndim == 1 else [cell for row in rows for cell in row]
        return np.fromiter(cells, object, len(cells)).reshape(len(rows), *self.shape[1:])


ForkingPickler.register(SharedObjects, lambda array: (SharedObjects, (array.rows, array.shape)))
