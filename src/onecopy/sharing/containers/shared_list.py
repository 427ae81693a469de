"""A read-only list whose rows lie in shared memory. Reading one makes a fresh copy and dirties no page."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import ArgumentError, OutOfRangeError, UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter, Shared
from onecopy.sharing.containers.blocks import BLOCK_BITS, BLOCK_ROWS, Block, ListWriter, Reader
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.regions import ListLayout, Region
from onecopy.stored_names import public

_ROW_MASK = BLOCK_ROWS - 1


def write_rows(writer: BlobWriter, rows: Iterable[object]) -> ListLayout:
    """Stream rows into a blob, and return what `SharedList` needs to find them.

    Nothing else may append to `writer` until this returns.
    """
    if type(rows) is SharedList and rows._field is None and not rows._parts:
        return rows._layout._replace(start=writer.append(rows._region.data))
    blocks = ListWriter(writer)
    blocks.add_rows(rows)
    return blocks.finish()


@public
class SharedList(Shared, Sequence[Any]):
    """A list that every process on the machine reads from one copy. Made by `share`.

    It is read-only, and each row that you read is a fresh copy. A slice, a sum, a copy or a pickle of it is
    an ordinary list. It crosses `multiprocessing` as a small handle.

    Example:
        >>> rows = onecopy.share([("cat.jpg", 0), ("dog.jpg", 1)])
        >>> rows[1], list(rows.column(1))
        (('dog.jpg', 1), [0, 1])
    """

    def __init__(
        self,
        blob: Blob,
        layout: ListLayout,
        parts: dict[int, Any] | None = None,
        field: int | str | None = None,
    ) -> None:
        """`parts` are rows of a short list that are shared values themselves, by position."""
        if not isinstance(blob, Blob):
            raise UnsupportedError("a SharedList is not constructed directly. Call onecopy.share(rows).")
        self._blob = blob
        self._layout = layout = ListLayout(*layout)
        self._parts = parts or {}
        self._field = field
        self._length = layout.length
        self._region = Region(blob, layout.start, layout.size)
        self._readers: list[Reader | None] = [None] * -(-layout.length // BLOCK_ROWS)

    @property
    def nbytes(self) -> int:
        """The shared memory that the rows take."""
        return self._layout.size

    def column(self, field: int | str) -> SharedList:
        """Return a list of `row[field]` for each row, which copies nothing.

        Args:
            field: A position in rows that are tuples or lists, or a key in rows that are dicts.
        """
        if self._field is not None:
            raise UnsupportedError("this list is a column already. Use [row[field] for row in column].")
        return SharedList(self._blob, self._layout, self._parts, field)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: object) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            if isinstance(index, slice):
                return [self[row] for row in range(self._length)[index]]
            if getattr(index, "ndim", 0) == 1:
                return self._select(np.asarray(index))
            index = self._position(index)
        return (self._readers[index >> BLOCK_BITS] or self._open(index >> BLOCK_BITS))(index & _ROW_MASK)

    def __iter__(self) -> Iterator[Any]:
        if self._parts:
            return map(self._open(0), range(self._length))
        return chain.from_iterable(block.rows(self._field) for block in self._blocks())

    def __contains__(self, value: object) -> bool:
        return value in iter(self)

    def index(self, value: object, start: int = 0, stop: int | None = None) -> int:
        start, stop, _ = slice(start, stop).indices(self._length)
        try:
            return start + operator.indexOf(islice(self, start, stop), value)
        except ValueError as error:
            raise ArgumentError(f"{reprlib.repr(value)} is not in the list") from error

    def count(self, value: object) -> int:
        return operator.countOf(iter(self), value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | SharedList):
            return NotImplemented
        if (
            isinstance(other, SharedList)
            and not self._parts
            and self._fingerprint_() == other._fingerprint_()
        ):
            return True
        return len(other) == self._length and all(map(operator.eq, self, other))

    def __add__(self, other: object) -> list[Any]:
        return [*self, *other] if isinstance(other, list | SharedList) else NotImplemented

    def __radd__(self, other: object) -> list[Any]:
        return [*other, *self] if isinstance(other, list) else NotImplemented

    def __mul__(self, times: int) -> list[Any]:
        return list(self) * times

    __rmul__ = __mul__

    def copy(self) -> list[Any]:
        return list(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        views = [block.integers(self._field) for block in self._blocks()]
        if not views or self._parts or any(view is None for view in views):
            return np.array(list(self), dtype)
        return np.concatenate(views, dtype=np.int64).astype(dtype or np.int64, copy=False)

    def __repr__(self) -> str:
        shown = [*map(reprlib.repr, islice(self, 3)), *["..."] * (self._length > 3)]
        return f"<SharedList of {self._length:,} rows: [{', '.join(shown)}]>"

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def _fingerprint_(self) -> object:
        return "shared list", self._layout.digest, self._parts, self._field

    append = extend = insert = pop = remove = clear = sort = reverse = refusal("list", "list(rows)")
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append

    def _position(self, index: Any) -> int:
        try:
            position = operator.index(index)
        except TypeError:
            raise UnsupportedError(
                f"list indices must be integers or slices, not {type(index).__name__}"
            ) from None
        if not -self._length <= position < self._length:
            raise OutOfRangeError(f"index {position} is out of range for a list of {self._length:,} rows")
        return position % self._length

    def _select(self, indices: NDArray[Any]) -> list[Any]:
        if indices.dtype == bool:
            if len(indices) != self._length:
                raise OutOfRangeError(f"a mask of {len(indices):,} does not fit {self._length:,} rows")
            indices = np.flatnonzero(indices)
        return [self[row] for row in indices.tolist()]

    def _blocks(self) -> Iterator[Block]:
        return (Block(self._region, self._layout, number) for number in range(len(self._readers)))

    def _open(self, number: int) -> Reader:
        block, parts, field = Block(self._region, self._layout, number), self._parts, self._field
        stored = block.reader(field)

        def part_or_stored(row: int) -> Any:
            if row not in parts:
                return stored(row)
            return parts[row] if field is None else parts[row][field]

        read = self._readers[number] = part_or_stored if parts else stored
        return read


ForkingPickler.register(
    SharedList, lambda rows: (SharedList, (rows._blob, rows._layout, rows._parts, rows._field))
)
