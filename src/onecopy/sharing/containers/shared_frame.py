"""A pandas frame or series whose columns lie in shared memory, by pickle's out-of-band buffers.

Columns of Python's text or bytes become Arrow's first, since only those lie in buffers.
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, Shared
from onecopy.sharing.containers.buffer_pickles import Pickled, put_together, take_apart
from onecopy.sharing.containers.shared_buffers import reduce_to_handles

_ARROW_DTYPES = {"string": "string[pyarrow]", "bytes": "large_binary[pyarrow]"}  # by what pandas infers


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


def take_frame_apart(frame: Any) -> Pickled:
    frame = frame.copy(deep=False)
    if frame.ndim == 1:
        frame = _in_arrow(frame)
    else:
        for position in np.flatnonzero(frame.dtypes == np.dtype(object)):
            if (column := _in_arrow(frame.iloc[:, position])).dtype != object:
                frame.isetitem(position, column)
    frame.index = _in_arrow(frame.index)
    try:
        return take_apart(frame)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnsupportedError(f"cannot share a frame: {error}. Its cells must be picklable.") from error


def private_columns(frame: Any) -> list[Any]:
    """Return the Python objects that would stay private, as arrays."""
    columns = [frame] if frame.ndim == 1 else [column for _, column in frame.items()]
    held = [*columns, *([frame.index] if frame.index.nlevels == 1 else [])]
    categories = [each.dtype.categories for each in held if isinstance(each.dtype, pd.CategoricalDtype)]
    inner = [*getattr(frame.index, "levels", ()), *categories]  # These are not converted.
    private = [each.to_numpy() for each in held if each.dtype == object and not _arrow_dtype(each)]
    return private + [each.to_numpy() for each in inner if each.dtype == object]


def open_frame(blob: Blob, text: bytes, buffers: Iterable[NDArray[Any]]) -> Any:
    return _as_shared(blob, put_together(text, buffers))


def _as_shared(blob: Blob, plain: Any) -> Any:
    shared = (SharedSeries if plain.ndim == 1 else SharedFrame)(plain, copy=False)
    shared.attrs = plain.attrs
    object.__setattr__(shared, "_blob", blob)
    # While another frame has the same columns, pandas' copy-on-write copies one before it writes to it.
    object.__setattr__(shared, "_stored", plain)
    return shared


def _arrow_dtype(values: Any) -> str | None:
    """A column with a gap has none, since Arrow would give `pd.NA` for its `None`."""
    return (
        _ARROW_DTYPES.get(pd.api.types.infer_dtype(values, skipna=False)) if values.dtype == object else None
    )


def _in_arrow(values: Any) -> Any:
    if dtype := _arrow_dtype(values):
        with suppress(UnicodeEncodeError):  # Arrow cannot hold a file name that is not UTF-8.
            return values.astype(dtype)
    return values


def _send(frame: Any) -> Any:
    blob = vars(frame).get("_blob")
    if blob is None or not (reduced := reduce_to_handles(frame._plain_())):
        return frame.__reduce__()
    return _receive, (blob, *reduced)


def _receive(blob: Blob, rebuild: Any, arguments: tuple[Any, ...]) -> Any:
    return _as_shared(blob, rebuild(*arguments))


ForkingPickler.register(SharedFrame, _send)
ForkingPickler.register(SharedSeries, _send)
