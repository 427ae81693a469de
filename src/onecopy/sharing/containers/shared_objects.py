"""What a NumPy array of Python objects becomes, since its elements are addresses in one process."""

from __future__ import annotations

import math
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.stores.blob import Shared
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.shared_list import SharedList


def object_rows(array: NDArray[Any]) -> Iterator[Any]:
    """Yield an array's rows, flat, as tuples where it has several dimensions."""
    return iter(array) if array.ndim == 1 else (tuple(row.flat) for row in array)


class SharedObjects(Shared):
    """Indexed as the array is, and every result is a private copy. `np.asarray` gives all of it."""

    dtype = np.dtype(object)

    def __init__(self, rows: SharedList, shape: tuple[int, ...]) -> None:
        self.rows = rows
        self._blob = rows._blob
        self.shape = shape
        self.ndim = len(shape)
        self.size = math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        first, *rest = (index or (...,)) if type(index) is tuple else (index,)
        if isinstance(first, slice):
            return self._array(self.rows[first])[(slice(None), *rest)]
        if np.asarray(first).dtype.kind in "iu" and np.ndim(first) == 0:
            return self._array([self.rows[first]])[(0, *rest)]
        if np.ndim(first) == 1:
            chosen = self._array(self.rows[np.asarray(first)])
            return chosen[(np.arange(len(chosen)), *rest)]
        return np.asarray(self)[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows) if self.ndim == 1 else (self._array([row])[0] for row in self.rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return self._array(list(self.rows)).astype(dtype or object, copy=False)

    def __getattr__(self, name: str) -> Any:
        """Run the rest of an array's methods, such as `tolist` and `astype`, on a private copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a shared array of objects has no attribute {name!r}")
        return getattr(np.asarray(self), name)

    def __eq__(self, other: object) -> Any:
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return np.asarray(self) != other

    def __repr__(self) -> str:
        return f"<shared array of objects, shape {self.shape}>"

    def __reduce__(self) -> Any:
        return np.asarray(self).__reduce__()

    def _plain_(self) -> NDArray[Any]:
        return np.asarray(self)

    __setitem__ = fill = sort = partition = put = resize = refusal("array", "array.copy()")

    def _array(self, rows: list[Any]) -> NDArray[Any]:
        cells = rows if self.ndim == 1 else [cell for row in rows for cell in row]
        return np.fromiter(cells, object, len(cells)).reshape(len(rows), *self.shape[1:])


ForkingPickler.register(SharedObjects, lambda array: (SharedObjects, (array.rows, array.shape)))
