"""A read-only NumPy array in shared memory. A slice of it is shared too; any other result is plain."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.codec import array_chunks, tensor_chunks
from onecopy.memory.stores.blob import Blob, BlobWriter, Shared
from onecopy.sharing.containers.callers import wants_copy
from onecopy.sharing.containers.read_only import refuse


def compact(array: NDArray[Any]) -> tuple[NDArray[Any], int, tuple[int, ...] | None]:
    """Return what to store for an array, where in that it starts, and its strides unless they are C's.

    Windows that overlap, or a broadcast, repeat their bytes. Of those only the memory under them is stored.
    """
    array = np.asarray(array)
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    span = sum(map(abs, reaches)) + array.itemsize
    if span >= array.nbytes:
        return array, 0, None
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    memory = np.lib.stride_tricks.as_strided(lowest.reshape(1).view(np.uint8), (span,), (1,))
    return memory, -sum(reach for reach in reaches if reach < 0), array.strides


def write_elements(writer: BlobWriter, values: Any) -> int:
    """Write those of an array or tensor in C order, and return their offset."""
    offset = writer.append(b"")
    for chunk in array_chunks(values) if isinstance(values, np.ndarray) else tensor_chunks(values):
        writer.append(chunk, align=1)
    return offset


def open_array(
    blob: Blob, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None = None
) -> SharedArray:
    array = np.ndarray(shape, dtype, blob.data, offset, strides).view(SharedArray)
    array._blob = blob
    return array


def _in_place(name: str) -> Any:
    def method(self: SharedArray, *arguments: object, **options: object) -> Any:
        self._check_writable()
        return getattr(np.ndarray, name)(self, *arguments, **options)

    return method


def _on_plain(name: str) -> Any:
    def method(self: SharedArray, *arguments: object, **options: object) -> Any:
        return self._adopt(getattr(self._plain_(), name)(*arguments, **options))

    return method


class SharedArray(np.ndarray[Any, np.dtype[Any]], Shared):
    # None where NumPy has made an instance over memory of its own, which acts as a plain array.
    _blob: Blob | None = None

    def __array_finalize__(self, source: object) -> None:
        blob = getattr(source, "_blob", None)
        if blob is not None and blob.offset_of(self.ctypes.data) is not None:
            self._blob = blob

    def __getitem__(self, index: Any) -> Any:
        result = self._plain_()[index]
        if not isinstance(result, np.ndarray | np.void):
            return result
        first = index[0] if type(index) is tuple and index else index
        is_row = isinstance(first, int | np.integer) or getattr(first, "ndim", None) == 0
        return result.copy() if is_row and self._blob is not None and wants_copy() else self._adopt(result)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: object, **options: Any) -> Any:
        for target in inputs[:1] if method == "at" else options.get("out", ()):
            if isinstance(target, SharedArray):
                target._check_writable()
        options = {name: _unwrap(value) for name, value in options.items()}
        return getattr(ufunc, method)(*map(_unwrap, inputs), **options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function in (np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis):
            targets = arguments[:1]
        else:
            targets = [options.get("out")]
        for target in targets:
            if isinstance(target, SharedArray):
                target._check_writable()
        result = super().__array_function__(function, types, arguments, options)
        return tuple(map(_settle, result)) if type(result) is tuple else _settle(result)

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        if write:
            self._check_writable()
        super().setflags(write=write, align=align, uic=uic)

    __setitem__, fill, sort, partition, put, resize, setfield = map(
        _in_place, ["__setitem__", "fill", "sort", "partition", "put", "resize", "setfield"]
    )
    copy, astype, flatten, take, repeat, compress, dot, round, reshape, ravel = map(
        _on_plain,
        ["copy", "astype", "flatten", "take", "repeat", "compress", "dot", "round", "reshape", "ravel"],
    )
    argsort, argpartition, argmax, argmin, __copy__, __deepcopy__, __repr__, __str__ = map(
        _on_plain,
        ["argsort", "argpartition", "argmax", "argmin", "__copy__", "__deepcopy__", "__repr__", "__str__"],
    )

    def __reduce_ex__(self, protocol: object) -> Any:
        return self._plain_().__reduce__()

    def _plain_(self) -> NDArray[Any]:
        return self.view(np.ndarray)

    def _adopt(self, result: object) -> Any:
        """Give a view of the shared memory its class back."""
        blob = self._blob
        if blob is not None and type(result) is np.ndarray and blob.offset_of(result.ctypes.data) is not None:
            result = result.view(SharedArray)
            result._blob = blob
        return result

    def _check_writable(self) -> None:
        if self._blob is not None:
            refuse("array", "array.copy()")


def _unwrap(value: object) -> Any:
    if type(value) is tuple:
        return tuple(map(_unwrap, value))
    return value._plain_() if isinstance(value, SharedArray) else value


def _settle(result: object) -> Any:
    return result._plain_() if isinstance(result, SharedArray) and result._blob is None else result


def _send(array: SharedArray) -> Any:
    offset = array._blob.offset_of(array.ctypes.data) if array._blob and array.size else None
    if offset is None:
        return array._plain_().__reduce__()
    return open_array, (array._blob, offset, array.dtype, array.shape, array.strides)


ForkingPickler.register(SharedArray, _send)
