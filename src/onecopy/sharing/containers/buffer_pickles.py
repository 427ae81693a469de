"""A pickle whose arrays and buffers lie in a blob, so that a frame or a table loads without a copy."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.shared_array import compact, write_array

Spans = list[tuple[int, int]]  # the offset and size of each buffer
Reduce = Callable[[Any], Any]  # as a pickler's `reducer_override`


def write_pickle(
    writer: BlobWriter, value: object, reduce: Reduce = lambda _: NotImplemented
) -> tuple[bytes, Spans]:
    written: dict[tuple[object, ...], tuple[int, object]] = {}

    def place(array: NDArray[Any]) -> int:
        # Arrow's slices and batches each bring the whole buffer under them.
        key = array.ctypes.data, array.shape, array.strides, array.itemsize
        if key not in written:
            written[key] = write_array(writer, array), array  # Held, so that no address is used twice.
        return written[key][0]

    return _Pickler(place, reduce).run(value)


def refer_to(blob: Blob, value: object, reduce: Reduce) -> tuple[bytes, Spans]:
    """Pickle a value that was read from a blob. What it has gained since goes inside the pickle."""

    def place(array: NDArray[Any]) -> int | None:
        return blob.offset_of(array.ctypes.data) if array.flags.c_contiguous else None

    return _Pickler(place, reduce).run(value)


def read_pickle(blob: Blob, pickled: bytes, spans: Spans) -> Any:
    return pickle.loads(pickled, buffers=[blob.data[offset : offset + size] for offset, size in spans])


class _Pickler(pickle.Pickler):
    def __init__(self, place: Callable[[NDArray[Any]], int | None], reduce: Reduce) -> None:
        self._text = io.BytesIO()
        self._place, self._reduce = place, reduce
        self._spans: Spans = []
        self._placed: dict[int, tuple[object, tuple[int, int]]] = {}
        super().__init__(self._text, protocol=5, buffer_callback=self._stays_inside)

    def run(self, value: object) -> tuple[bytes, Spans]:
        try:
            self.dump(value)
        finally:  # This pickler is in a cycle with its callback, and must not keep the original alive.
            self.clear_memo()
            del self._place
        return self._text.getvalue(), self._spans

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biufcmM"):
            return self._reduce(value)
        # NumPy's own pickle copies an array that is strided or holds dates. A frame's may be transposed.
        is_transposed = value.flags.f_contiguous and not value.flags.c_contiguous
        stored, start, strides = (value.T, 0, value.strides) if is_transposed else compact(value)
        if (offset := self._place(stored)) is None:
            return np.asarray(value).__reduce__()
        token = pickle.PickleBuffer(b"")
        self._placed[id(token)] = token, (offset, stored.nbytes)
        return np.ndarray, (value.shape, value.dtype, token, start, strides)

    def _stays_inside(self, buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) in self._placed:
            self._spans.append(self._placed[id(buffer)][1])
            return False
        data = np.frombuffer(buffer.raw(), np.uint8)
        if (offset := self._place(data)) is not None:
            self._spans.append((offset, len(data)))
        return offset is None
