"""A list of fixed length whose rows lie in shared memory. Reading one dirties no page."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, islice
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, TypeGuard

import numpy as np
from numpy.typing import NDArray

from onecopy.attributes import ATOMS
from onecopy.errors import ArgumentError, OutOfRangeError, UnsupportedError
from onecopy.memory.codec import is_plain_tensor
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.aliases import hand_out_linked
from onecopy.sharing.containers.blocks import BLOCK_BITS, BLOCK_ROWS, Block, ListWriter, Reader
from onecopy.sharing.containers.callers import wants_copy
from onecopy.sharing.containers.loans import Loans
from onecopy.sharing.containers.look_alikes import BUILT_INS, LookAlike
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.regions import ListLayout, Region
from onecopy.stored_names import public

_ROW_MASK = BLOCK_ROWS - 1


def write_rows(writer: BlobWriter, rows: Iterable[object]) -> ListLayout:
    """Stream rows into a blob, and return what `SharedList` needs to find them.

    Nothing else may append to `writer` until this returns.
    """
    if type(rows) is SharedList and rows._field is None and not (rows._parts or rows._edits_()):
        return rows._layout._replace(start=writer.append(rows._region.data))
    blocks = ListWriter(writer)
    blocks.add_rows(rows)
    return blocks.finish()


class Editing(NamedTuple):
    """Where a list's edited rows are kept. Lists with rows in common have `links` and the same `loans`."""

    loans: Loans
    links: ListLayout | None = None


@public
class SharedList(LookAlike, Sequence[Any]):
    """A list that every process on the machine reads from one copy. Made by `share`.

    It passes `isinstance(rows, list)`. Rows cannot be added, removed or replaced. An edit inside a row takes
    effect in this process, except that a dataset's `__getitem__` gets a copy to edit. A slice, a sum, a copy
    or a pickle of it is an ordinary list. It crosses `multiprocessing` as a small handle.

    Example:
        >>> rows = onecopy.share([("cat.jpg", 0), ("dog.jpg", 1)])
        >>> rows[1], list(rows.column(1))
        (('dog.jpg', 1), [0, 1])
    """

    _origin = "list"

    def __init__(
        self,
        blob: Blob,
        layout: ListLayout,
        parts: dict[int, Any] | None = None,
        field: int | str | None = None,
        editing: Editing | None = None,
        origin: str = "list",
    ) -> None:
        """`parts` are rows of a short list that are shared values themselves, by position."""
        self._blob = blob
        self._layout = layout = ListLayout(*layout)
        self._parts = parts or {}
        self._field = field
        self._editing = editing or Editing(Loans())
        self._origin = origin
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
        return SharedList(self._blob, self._layout, self._parts, field, self._editing)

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
        return self._rows(as_copy=wants_copy())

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
        if not self._goes_with(other):
            return NotImplemented
        if isinstance(other, SharedList):
            if not (self._parts or self._edits_()) and self._fingerprint_() == other._fingerprint_():
                return True
            return len(other) == self._length and all(map(operator.eq, self._rows(), other._rows()))
        return len(other) == self._length and all(map(operator.eq, self._rows(), other))

    def __add__(self, other: Any) -> Any:
        if not self._goes_with(other):
            return NotImplemented
        return [*self, *other] if isinstance(other, list) else self._like_origin([*self, *other])

    def __radd__(self, other: Any) -> Any:
        if not self._goes_with(other):
            return NotImplemented
        return [*other, *self] if isinstance(other, list) else (*other, *self)

    def __mul__(self, times: int) -> Any:
        return self._like_origin(list(self) * times)

    __rmul__ = __mul__

    def copy(self) -> list[Any]:
        return list(self)

    @property
    def __array__(self) -> Callable[..., NDArray[Any]]:
        """Only integers have this. Other rows go through a list, so that pandas keeps a tuple in one cell."""
        views = [None if self._parts else block.integers(self._field) for block in islice(self._blocks(), 1)]
        if not views or views[0] is None:
            raise AttributeError("__array__")
        return self._as_array

    @property
    def __torch_function__(self) -> Callable[..., Any]:
        """`torch.stack` takes nothing but a true list. Only tensors have this, which `LongTensor` refuses."""
        if not is_plain_tensor(self[0] if self else None):
            raise AttributeError("__torch_function__")
        return _call_with_built_ins

    def __repr__(self) -> str:
        shown = [*map(reprlib.repr, islice(self._rows(), 3)), *["..."] * (self._length > 3)]
        return f"<SharedList of {self._length:,} rows: [{', '.join(shown)}]>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._origin == "tuple":
            return tuple, (list(self._rows()),)
        return list, (), None, self._rows()

    def _can_change_(self) -> bool:
        return bool(self._parts) or not self._is_constant

    @cached_property
    def _is_constant(self) -> bool:
        return all(block.is_constant for block in self._blocks())

    def _count_edits_(self) -> int:
        return self._editing.loans.count_edits(quickly=True)

    def _edits_(self) -> dict[Any, Any]:
        return self._editing.loans.edits()

    def _fingerprint_(self) -> tuple[Any, ...]:
        edits = sorted(self._edits_().items())
        return "shared list", self._layout.digest, self._parts, self._field, *edits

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

    def _goes_with(self, other: object) -> TypeGuard[Sequence[Any]]:
        return isinstance(other, (list, SharedList, BUILT_INS[self._origin]))

    def _like_origin(self, rows: list[Any]) -> Sequence[Any]:
        return tuple(rows) if self._origin == "tuple" else rows

    def _as_array(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        views = [block.integers(self._field) for block in self._blocks()]
        if any(view is None for view in views) or self._edits_():
            return np.array(list(self._rows()), dtype)
        return np.concatenate(views, dtype=np.int64).astype(dtype or np.int64, copy=False)

    def _rows(self, *, as_copy: bool = True) -> Iterator[Any]:
        def of_block(number: int, block: Block) -> Iterator[Any]:
            is_as_stored = as_copy or (block.is_flat and self._field is not None)
            if not self._parts and (block.is_constant or (is_as_stored and not self._editing.loans.rows)):
                return block.rows(self._field)
            hand_out = partial(self._hand_out(block, number), as_copy=is_as_stored)
            return map(hand_out, count(), block.rows(None))

        return chain.from_iterable(map(of_block, count(), self._blocks()))

    def _open(self, number: int) -> Reader:
        block, field, loans = Block(self._region, self._layout, number), self._field, self._editing.loans
        stored, whole, hand_out = block.reader(field), block.reader(None), self._hand_out(block, number)
        is_simple = field is None and not self._parts

        def read_cell(row: int) -> Any:
            return hand_out(row, whole(row), True) if loans.rows else stored(row)

        def read_row(row: int) -> Any:
            value = whole(row)
            as_copy = type(value) in ATOMS or wants_copy(3)
            return value if as_copy and is_simple and not loans.rows else hand_out(row, value, as_copy)

        read: Reader = read_row
        if block.is_flat and not self._parts and (block.is_constant or field is not None):
            read = stored if block.is_constant else read_cell
        self._readers[number] = read
        return read

    def _hand_out(self, block: Block, number: int) -> Callable[..., Any]:
        """Return a function from a stored row to what its reader gets. It does not keep this list alive."""
        loans, parts, field = self._editing.loans, self._parts, self._field
        links = SharedList(self._blob, self._editing.links) if self._editing.links else None
        first, is_flat = number << BLOCK_BITS, block.is_flat

        def hand_out(row: int, stored: object, as_copy: bool) -> Any:
            if row in parts:
                value = parts[row]
            elif as_copy and not loans.rows:
                value = stored
            elif links is None:
                value = loans.hand_out(first + row, stored, as_copy=as_copy, is_flat=is_flat)
            else:
                value = hand_out_linked(loans, links[first + row], stored, as_copy=as_copy)
            return value if field is None else value[field]

        return hand_out


def _call_with_built_ins(function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
    return function(
        *_as_built_in(args), **{name: _as_built_in(each) for name, each in (kwargs or {}).items()}
    )


def _as_built_in(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_as_built_in, value))
    return value._like_origin(list(value._rows())) if isinstance(value, SharedList) else value


def _send(rows: SharedList) -> tuple[Any, ...]:
    return SharedList, (rows._blob, rows._layout, rows._parts, rows._field, rows._editing, rows._origin)


ForkingPickler.register(SharedList, _send)
