"""A pandas frame or series whose columns lie in shared memory, by pickle's out-of-band buffers.

Columns of Python strings become Arrow strings first, since only those lie in buffers.
"""

from __future__ import annotations

import copy
import pickle
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pandas as pd  # type: ignore[import-untyped, unused-ignore]

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter, Shared
from onecopy.sharing.containers.buffer_pickles import Spans, read_pickle, refer_to, write_pickle
from onecopy.stored_names import pickled_by_stored_name


class _SharedPandas(Shared):
    """What is computed from it is a plain frame or series, and a column assigned to it is private."""

    def __reduce__(self: Any) -> Any:
        # A deep copy, since protocol 5 would load read-only buffers as read-only.
        return copy.copy, (self.copy(),)

    def _plain_(self: Any) -> Any:
        return self.copy(deep=False)


class SharedFrame(_SharedPandas, pd.DataFrame):  # type: ignore[misc]
    @staticmethod
    def _constructor_sliced(data: Any = None, *arguments: Any, **options: Any) -> Any:
        """pandas wraps a subclass's column once more, and a write to that one's `.values` would be lost."""
        is_column = type(data) is pd.Series and not (arguments or options)
        return data if is_column else pd.Series(data, *arguments, **options)


class SharedSeries(_SharedPandas, pd.Series):  # type: ignore[misc]
    pass


def write_frame(writer: BlobWriter, frame: Any) -> tuple[bytes, Spans]:
    frame = frame.copy(deep=False)
    if frame.ndim == 1:
        frame = _with_arrow_text(frame)
    else:
        for position in range(frame.shape[1]):
            if (column := _with_arrow_text(frame.iloc[:, position])).dtype != frame.dtypes.iloc[position]:
                frame.isetitem(position, column)
    frame.index = _with_arrow_text(frame.index)
    try:
        return write_pickle(writer, frame, _reduce)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"cannot share a frame: {error}. Its cells must be picklable.") from error


def open_frame(blob: Blob, pickled: bytes, spans: Spans) -> Any:
    plain = read_pickle(blob, pickled, spans)
    shared = (SharedSeries if plain.ndim == 1 else SharedFrame)(plain, copy=False)
    shared.attrs = plain.attrs
    object.__setattr__(shared, "_blob", blob)
    # While another frame has the same columns, pandas' copy-on-write copies one before it writes to it.
    object.__setattr__(shared, "_stored", plain)
    return shared


def _with_arrow_text(values: Any) -> Any:
    if values.dtype == object and pd.api.types.infer_dtype(values, skipna=False) == "string":
        with suppress(UnicodeEncodeError):  # Arrow cannot hold a file name that is not UTF-8.
            return values.astype("string[pyarrow]")
    return values


def _reduce(value: object) -> Any:
    if isinstance(value, pd.arrays.ArrowExtensionArray):  # Its own pickle copies the buffers.
        return _from_arrow, (value.dtype, value.__arrow_array__())
    if type(value).__module__ == "pandas.core.internals.blocks":  # Protocol 5 would copy a strided block.
        return value.__reduce__()
    return NotImplemented


@pickled_by_stored_name
def _from_arrow(dtype: Any, chunks: object) -> Any:
    return dtype.__from_arrow__(chunks)


def _send(frame: Any) -> Any:
    blob = vars(frame).get("_blob")
    if blob is None:
        return frame.__reduce__()
    return open_frame, (blob, *refer_to(blob, frame._plain_(), _reduce))


ForkingPickler.register(SharedFrame, _send)
ForkingPickler.register(SharedSeries, _send)
