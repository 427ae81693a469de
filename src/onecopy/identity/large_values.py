"""What stands for arrays, tensors and tables in a digest. They are read in pieces, and never copied whole."""

from __future__ import annotations

import array
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from onecopy.attributes import is_a, package_of
from onecopy.memory.codec import CHUNK_BYTES, array_chunks, tensor_chunks

_MOST_COPIED_BYTES = 32 << 20  # by a value's own pickle
_MOST_REPEATED_BYTES = 1 << 30  # A view that repeats its elements is read element by element up to this size.
_MOST_ITEMS, _MOST_LISTED_BYTES = 1 << 14, 8 << 20  # that are Python objects at one time

_has_limits = ContextVar("has_limits", default=True)


@dataclass
class Deferred:
    """Counts as a value whose canonical form `form` returns, though that value is never made."""

    form: Callable[[], object]


@contextmanager
def without_limits() -> Iterator[None]:
    """Hash all values as small ones are hashed, at any cost. So did the releases, whose keys this finds."""
    token = _has_limits.set(False)
    try:
        yield
    finally:
        _has_limits.reset(token)


def may_copy(nbytes: int) -> bool:
    return nbytes <= _MOST_COPIED_BYTES or not _has_limits.get()


def bytes_digest(chunks: Iterable[Any]) -> bytes:
    hasher = xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.digest()


def buffer_form(buffer: Any) -> tuple[str, bytes]:
    with memoryview(buffer) as view:
        return "buffer", bytes_digest([view] if view.c_contiguous else array_chunks(np.asarray(view)))


def array_form(values: NDArray[Any], *, text_as_objects: bool = False) -> object:
    if values.dtype.kind != "T" and (layout := _distinct(values.shape, values.strides, values.nbytes)):
        forwards = values[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in values.strides)]
        return "view", values.shape, values.strides, np.lib.stride_tricks.as_strided(forwards, *layout)
    if not (text_as_objects or values.dtype.hasobject):
        content = bytes_digest(array_chunks(np.asarray(values)))
        return "array", values.dtype.descr if values.dtype.names else str(values.dtype), values.shape, content
    tag = str(values.dtype) if text_as_objects else "objects"

    def listed(rows: NDArray[Any]) -> object:
        return tag, rows.shape, rows.tolist()

    return _in_pieces(listed, values, values.nbytes) if values.ndim else listed(values)


def tensor_content(tensor: Any) -> object:
    if layout := _distinct(tensor.shape, tensor.stride(), tensor.numel() * tensor.element_size()):
        return tensor.stride(), bytes_digest(tensor_chunks(tensor.detach().as_strided(*layout)))
    return bytes_digest(tensor_chunks(tensor))


def frame_form(table: Any) -> object:
    frame = sys.modules["pandas"].DataFrame(table)
    return "frame", _column(frame.index), [(name, _column(column)) for name, column in frame.items()]


def slices_of(table: Any) -> Iterator[object] | None:
    """Cut a large table whose pickle would copy it into parts that may be pickled. Otherwise return None."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    axes: tuple[slice, ...] = ()  # before the one that is cut
    if is_a(table, np.ndarray) and table.ndim and _has_numpys_slices(type(table)):
        axes, nbytes = (slice(None),) * int(np.argmax(table.shape)), table.nbytes
    elif pandas and is_a(table, pandas.arrays.ArrowExtensionArray):
        nbytes = table.nbytes
    elif polars and is_a(table, (polars.DataFrame, polars.Series)):
        nbytes = table.estimated_size()
    else:
        nbytes = len(table) * table.itemsize if type(table) is array.array else 0
    if may_copy(nbytes):
        return None
    length = table.shape[len(axes)] if axes else len(table)
    step = _rows_within(CHUNK_BYTES, nbytes, length)
    cuts = (slice(start, start + step) for start in range(0, length, step))
    return (table[(*axes, cut) if axes else cut] for cut in cuts)


def _has_numpys_slices(kind: Any) -> bool:
    """Tell a class of arrays whose slices together hold all that its pickle does."""
    methods = "__getitem__", "__reduce__", "__reduce_ex__"
    return package_of(kind) == "numpy" or all(getattr(kind, m) is getattr(np.ndarray, m) for m in methods)


def _distinct(
    shape: Sequence[int], strides: Sequence[int], nbytes: int
) -> tuple[list[int], list[int]] | None:
    """Return a shape and strides that reach each element of a huge expanded or unfolded view only once."""
    if nbytes <= _MOST_REPEATED_BYTES or not _has_limits.get():
        return None
    axes: list[tuple[int, int]] = []  # the stride of each, and the distance between its ends
    for stride, size in sorted(zip(map(abs, strides), shape)):
        if distance := stride * (size - 1):
            while axes and stride <= axes[-1][1]:  # The two overlap, so they become one.
                inner, covered = axes.pop()
                stride, distance = math.gcd(stride, inner), distance + covered
            axes.append((stride, distance))
    sizes = [distance // stride + 1 for stride, distance in reversed(axes)]
    is_repeating = 2 * math.prod(sizes) <= math.prod(shape)
    return (sizes, [stride for stride, _ in reversed(axes)]) if is_repeating else None


def _rows_within(most: int, total: int, length: int) -> int:
    """Return a power of two, since the size of equal tables differs a little with how they are laid out."""
    return 1 << max(most * length // max(total, 1), 1).bit_length() - 1


def _in_pieces(form: Callable[[Any], object], table: Any, nbytes: int) -> object:
    """Return a table's form or, if it is too large to be turned into Python objects at once, its pieces'."""
    length, rows = len(table), getattr(table, "iloc", table)
    step = min(
        _rows_within(_MOST_ITEMS, table.size, length), _rows_within(_MOST_LISTED_BYTES, nbytes, length)
    )
    if length <= step or not _has_limits.get():
        return form(table)

    def piece_at(start: int) -> object:
        return form(rows[start : start + step])

    return "pieces", [Deferred(partial(piece_at, start)) for start in range(0, length, step)]


def _column(column: Any) -> object:
    """Return the values of a column or an index. Short texts count the same in Python and in Arrow."""
    pandas = sys.modules["pandas"]
    if column.dtype.name == "category":
        return column.array.codes, _column(column.dtype.categories), column.dtype.ordered
    is_computed = isinstance(column, pandas.RangeIndex | pandas.MultiIndex)
    if not is_computed and isinstance(column.dtype, np.dtype):
        return column.to_numpy()  # a view
    return Deferred(partial(_in_pieces, _converted_form, column, 0 if is_computed else column.array.nbytes))


def _converted_form(column: Any) -> object:
    if isinstance(column, sys.modules["pandas"].MultiIndex):  # A slice would convert the labels of all rows.
        column = column.remove_unused_levels()
    # With a gap, integers would become floats, which lose digits.
    return array_form(column.to_numpy(object if column.dtype.kind in "iu" and column.hasnans else None))
