"""A value as a small pickle and the buffers that it refers to, so that it can be rebuilt over other memory.

This is pickle's protocol 5. It serves any library whose objects hand their data to pickle as buffers.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from onecopy.attributes import is_a, library_types
from onecopy.sharing.containers.shared_array import SharedArray, compact
from onecopy.stored_names import pickled_by_stored_name

# Pickling an unknown object may do anything, so only these are taken apart, with their subclasses.
_BUFFERED = {
    "pyarrow": ("Table", "RecordBatch", "ChunkedArray", "Array", "Buffer", "Tensor"),
    "datasets.table": ("Table",),  # One that is mapped from a file pickles as its path.
    "scipy.sparse": ("spmatrix", "sparray"),
    "pandas.arrays": ("ArrowExtensionArray",),
}


class Pickled(NamedTuple):
    text: bytes
    buffers: list[NDArray[Any]]  # views of the value's own memory, whose elements count in C order


def buffered_types() -> tuple[type, ...]:
    return tuple(kind for module, names in _BUFFERED.items() for kind in library_types(module, *names))


def is_buffered(value: object) -> bool:
    kind: type = type(value)
    return _is_buffered_type(kind)


@lru_cache(maxsize=1024)
def _is_buffered_type(kind: type) -> bool:
    return issubclass(kind, buffered_types())


def take_apart(value: object) -> Pickled:
    text = io.BytesIO()
    pickler = _Pickler(text)
    pickler.dump(value)
    return Pickled(text.getvalue(), pickler.buffers)


def put_together(text: bytes, buffers: Iterable[NDArray[Any]]) -> Any:
    """Return the value over these buffers. It can write to those that both it and they allow."""
    return pickle.loads(text, buffers=[_flat(buffer) for buffer in buffers])


def place_of(buffer: NDArray[Any]) -> tuple[object, ...]:
    """Return what two views of the same elements have in common, as a table and its slices do."""
    return buffer.ctypes.data, buffer.shape, buffer.strides, buffer.itemsize


def _flat(buffer: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)


class _Pickler(pickle.Pickler):
    def __init__(self, text: io.BytesIO) -> None:
        self.buffers: list[NDArray[Any]] = []
        self._arrays: dict[int, tuple[object, NDArray[Any]]] = {}  # by the id of the token for each
        # Not a method: in a cycle with it, this pickler would keep the value alive.
        super().__init__(text, protocol=5, buffer_callback=_collector(self.buffers, self._arrays))

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (np.ndarray, np.memmap, SharedArray):
            return self._reduce_array(value)
        if type(value).__module__ == "pandas.core.internals.blocks":  # Protocol 5 would copy a strided block.
            return value.__reduce__()
        if is_a(value, library_types("pandas.arrays", "ArrowExtensionArray")):
            return _from_arrow, (value.dtype, value.__arrow_array__())  # Its own pickle copies the buffers.
        return NotImplemented

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        """NumPy's own pickle copies an array that is strided or holds dates. A frame's may be transposed."""
        if not array.size or array.dtype.kind not in "biufcmM":
            return np.asarray(array).__reduce__()
        is_transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        stored, start, strides = (np.asarray(array).T, 0, array.strides) if is_transposed else compact(array)
        token = pickle.PickleBuffer(bytearray() if array.flags.writeable else b"")
        self._arrays[id(token)] = token, stored
        # This hides the mapping from `base`. SciPy copies an array whose base is much larger than itself.
        return as_strided, (Call(np.ndarray, (array.shape, array.dtype, token, start, strides)),)


class Call:
    """Is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _collector(
    buffers: list[NDArray[Any]], arrays: dict[int, tuple[object, NDArray[Any]]]
) -> Callable[[pickle.PickleBuffer], bool]:
    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        data = arrays[id(buffer)][1] if id(buffer) in arrays else np.frombuffer(buffer.raw(), np.uint8)
        if data.size:
            buffers.append(data)
        return not data.size

    return stays_inside


@pickled_by_stored_name
def _from_arrow(dtype: Any, chunks: object) -> Any:
    return dtype.__from_arrow__(chunks)
