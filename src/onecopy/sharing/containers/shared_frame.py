"""A pandas frame or series whose columns lie in shared memory, by pickle's out-of-band buffers.

Columns of Python strings become Arrow strings first, since only those lie in buffers.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter, Shared
from onecopy.stored_names import pickled_by_stored_name

Spans = list[tuple[int, int]]


class _SharedPandas(Shared):
    """What is computed from it is a plain frame or series, and a column assigned to it is private."""

    def __reduce__(self: Any) -> Any:
        # A deep copy, since protocol 5 would load read-only buffers as read-only.
        return copy.copy, (self.copy(),)

    def _plain_(self: Any) -> Any:
        return self.copy(deep=False)


class SharedFrame(_SharedPandas, pd.DataFrame):  # type: ignore[misc]
    pass


class SharedSeries(_SharedPandas, pd.Series):  # type: ignore[misc]
    pass


def write_frame(writer: BlobWriter, frame: Any) -> tuple[bytes, Spans]:
    # A deep copy joins the columns of each type, so that pandas has no cause to do so later, in private.
    frame = frame.copy()
    if frame.ndim == 1:
        frame = _with_arrow_text(frame)
    else:
        for position in range(frame.shape[1]):
            if (column := _with_arrow_text(frame.iloc[:, position])).dtype != frame.dtypes.iloc[position]:
                frame.isetitem(position, column)
    frame.index = _with_arrow_text(frame.index)
    try:
        return _pickle(frame, writer.append)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"cannot share a frame: {error}. Its cells must be picklable.") from error


def open_frame(blob: Blob, pickled: bytes, spans: Spans) -> Any:
    plain = pickle.loads(pickled, buffers=[blob.data[offset : offset + size] for offset, size in spans])
    shared = (SharedSeries if plain.ndim == 1 else SharedFrame)(plain, copy=False)
    shared.attrs = plain.attrs
    object.__setattr__(shared, "_blob", blob)
    return shared


def _with_arrow_text(values: Any) -> Any:
    if values.dtype == object and pd.api.types.infer_dtype(values, skipna=False) == "string":
        with suppress(UnicodeEncodeError):  # Arrow cannot hold a file name that is not UTF-8.
            return values.astype("string[pyarrow]")
    return values


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, pd.arrays.ArrowExtensionArray):  # Its own pickle copies the buffers.
            return _from_arrow, (value.dtype, value.__arrow_array__())
        return NotImplemented


@pickled_by_stored_name
def _from_arrow(dtype: Any, chunks: object) -> Any:
    return dtype.__from_arrow__(chunks)


def _pickle(frame: object, place: Callable[[Any], int | None]) -> tuple[bytes, Spans]:
    """Pickle a frame without those buffers to which `place` gives an offset."""
    text, spans = io.BytesIO(), []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        data = np.frombuffer(buffer.raw(), np.uint8)
        if (offset := place(data)) is not None:
            spans.append((offset, len(data)))
        return offset is None

    _Pickler(text, protocol=5, buffer_callback=stays_inside).dump(frame)
    return text.getvalue(), spans


def _send(frame: Any) -> Any:
    blob = vars(frame).get("_blob")
    if blob is None:
        return frame.__reduce__()
    return open_frame, (blob, *_pickle(frame._plain_(), lambda data: blob.offset_of(data.ctypes.data)))


ForkingPickler.register(SharedFrame, _send)
ForkingPickler.register(SharedSeries, _send)
