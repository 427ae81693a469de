"""The shared memory under a library's own objects, such as Arrow tables and sparse matrices.

1. Each opening maps the blob anew, and privately. The kernel copies a page at the first write to it, so a
   write takes effect in this process and in those that it forks, and reaches no other.
2. `multiprocessing` sends a buffer as its place in the blob if it is unchanged, and else by value. The buffer
   is known by its address, so this holds for slices, and for all else that a library makes without a copy.
3. Any other pickle is the library's own.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.codec import CHUNK_BYTES
from onecopy.memory.libc import Bytes
from onecopy.memory.pages import is_written, sees_writes
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.buffer_pickles import buffered_types, place_of, put_together, take_apart
from onecopy.sharing.containers.shared_array import write_elements

Span = tuple[int, int]  # a buffer's offset and size

_mapped: WeakValueDictionary[int, Pages] = WeakValueDictionary()  # by address
_blobs: WeakValueDictionary[tuple[int, int], Blob] = WeakValueDictionary()  # by inode
# Each buffer is held, so that no address is used twice.
_written: WeakKeyDictionary[BlobWriter, dict[object, tuple[Span, object]]] = WeakKeyDictionary()


def write_buffers(writer: BlobWriter, buffers: Iterable[NDArray[Any]]) -> list[Span]:
    """Write those that this blob lacks. Arrow's slices and batches each bring the whole buffer under them."""
    written, spans = _written.setdefault(writer, {}), []
    for buffer in buffers:
        if (place := place_of(buffer)) not in written:
            written[place] = (write_elements(writer, buffer), buffer.nbytes), buffer
        spans.append(written[place][0])
    return spans


class Pages:
    """One mapping of a blob. It lives as long as any view of it."""

    def __init__(self, blob: Blob) -> None:
        # Each batch from a worker brings a descriptor, and a program may keep all of its batches.
        self.blob = _blobs.setdefault(blob.segment.inode(), blob)
        self._data = Blob(self.blob.segment).data
        self._address = self._data.ctypes.data
        self.__array_interface__ = {**self._data.__array_interface__, "data": (self._address, False)}
        _mapped[self._address] = self
        for kind in _with_subclasses(buffered_types()):
            ForkingPickler.register(kind, _send)

    def __reduce__(self) -> tuple[object, ...]:
        return Pages, (self.blob,)

    def view(self, span: Span) -> Bytes:
        offset, size = span
        return np.asarray(self)[offset : offset + size]

    def span_of(self, buffer: NDArray[Any]) -> Span | None:
        """Return where a buffer lies, if that is here and it still equals the blob."""
        offset = buffer.ctypes.data - self._address
        if not (0 <= offset < len(self._data) and buffer.flags.c_contiguous):
            return None
        ours, stored = (data[offset : offset + buffer.nbytes] for data in (self._data, self.blob.data))
        if not sees_writes() or is_written(ours):
            pieces = (slice(start, start + CHUNK_BYTES) for start in range(0, len(ours), CHUNK_BYTES))
            if not all(np.array_equal(ours[piece], stored[piece]) for piece in pieces):
                return None
        return offset, buffer.nbytes


def find(buffer: NDArray[Any]) -> tuple[Pages, Span] | None:
    """Return where a buffer lies in shared memory, unless it is private or has been written to."""
    for reference in _mapped.valuerefs():
        if (pages := reference()) and (span := pages.span_of(buffer)):
            return pages, span
    return None


def reduce_to_handles(value: object) -> tuple[Any, tuple[Any, ...]] | None:
    """Return how another process rebuilds a value, unless none of it is shared."""
    text, buffers = take_apart(value)
    distinct = {place_of(buffer): buffer for buffer in buffers}
    found = {place: find(buffer) for place, buffer in distinct.items()}
    if not any(found.values()):
        return None
    return _receive, (text, [found[place] or distinct[place] for place in map(place_of, buffers)])


def _receive(text: bytes, buffers: list[Any]) -> Any:
    return put_together(text, (each[0].view(each[1]) if type(each) is tuple else each for each in buffers))


def _send(value: object) -> Any:
    # A subclass may hold something that only multiprocessing can pickle.
    with suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        if _mapped and (reduced := reduce_to_handles(value)):
            return reduced
    return value.__reduce_ex__(4)


def _with_subclasses(kinds: Iterable[type]) -> Iterator[type]:
    for kind in kinds:
        yield kind
        yield from _with_subclasses(kind.__subclasses__())
