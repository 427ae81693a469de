"""What stands for arrays, tensors and tables in a digest. They are read in pieces, and never copied whole."""

from __future__ import annotations

import array
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from onecopy.attributes import is_a, package_of
from onecopy.identity.long_lists import LongList
from onecopy.memory.codec import CHUNK_BYTES, array_chunks, tensor_chunks

_MOST_COPIED_BYTES = 32 << 20  # by a value's own pickle
_MOST_REPEATED_BYTES = 1 << 30  # A view that repeats its elements is read element by element up to this size.
_MOST_ITEMS = 1 << 14  # that are Python objects at one time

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
    if text_as_objects or values.dtype.hasobject:
        tag = str(values.dtype) if text_as_objects else "objects"
        if values.ndim == 0 or len(values) <= (step := _step(len(values), values.nbytes, values.size)):
            return tag, values.shape, values.tolist()
        pieces = (values[start : start + step] for start in range(0, len(values), step))
        return _listed(tag, values.shape, pieces, values.nbytes)
    return _numbers_form(values.dtype, values.shape, [values])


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
    # A power of two, since the size of equal tables differs a little with how they are laid out.
    step = 1 << max(CHUNK_BYTES * length // nbytes, 1).bit_length() - 1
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


def _step(length: int, nbytes: int, items: int) -> int:
    """Return how many rows may be turned into Python objects at once."""
    return max(min(CHUNK_BYTES * length // max(nbytes, 1), _MOST_ITEMS * length // max(items, 1)), 1)


def _listed(tag: str, shape: tuple[int, ...], pieces: Iterable[NDArray[Any]], nbytes: int) -> LongList:
    return LongList(tag, shape, chain.from_iterable(piece.tolist() for piece in pieces), nbytes)


def _numbers_form(dtype: np.dtype[Any], shape: tuple[int, ...], pieces: Iterable[NDArray[Any]]) -> object:
    content = bytes_digest(chunk for piece in pieces for chunk in array_chunks(np.asarray(piece, dtype)))
    return "array", dtype.descr if dtype.names else str(dtype), shape, content


def _column(column: Any) -> object:
    """Return the values of a column or an index. Text counts the same whether Python or Arrow holds it."""
    pandas = sys.modules["pandas"]
    if column.dtype.name == "category":
        return column.array.codes, _column(column.dtype.categories), column.dtype.ordered
    is_computed = isinstance(column, pandas.RangeIndex | pandas.MultiIndex)
    if not is_computed and isinstance(column.dtype, np.dtype):
        return column.to_numpy()  # a view
    rows, nbytes = (column, 0) if is_computed else (column.array, column.array.nbytes)
    step = _step(len(rows), nbytes, len(rows))
    if len(rows) > step:
        return Deferred(partial(_long_column_form, rows, step, nbytes))
    # With a gap, integers would become floats, which lose digits.
    return column.to_numpy(object if column.dtype.kind in "iu" and column.hasnans else None)


def _long_column_form(rows: Any, step: int, nbytes: int) -> object:
    pandas, starts = sys.modules["pandas"], range(0, len(rows), step)
    gap = None
    if not isinstance(rows, pandas.Index):
        gaps = (at + int(row) for at in starts for row in np.flatnonzero(pandas.isna(rows[at : at + step])))
        gap = next(gaps, None)

    def pieces() -> Iterator[NDArray[Any]]:
        for start in starts:
            piece = rows[start : start + step]
            if gap is not None:  # A gap anywhere decides what all the rows become, so each piece gets one.
                piece = piece._concat_same_type([piece, rows[gap : gap + 1]])
                yield piece.to_numpy(object if rows.dtype.kind in "iu" else None)[:-1]
            else:  # A slice of a `MultiIndex` would convert the labels of all the rows.
                yield (piece.remove_unused_levels() if type(piece) is pandas.MultiIndex else piece).to_numpy()

    if next(pieces()).dtype.hasobject:
        return _listed("objects", (len(rows),), pieces(), nbytes)
    return _numbers_form(reduce(np.promote_types, (each.dtype for each in pieces())), (len(rows),), pieces())
