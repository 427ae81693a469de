"""A part: one value that moves to shared memory. How it is written to a blob, and opened from one.

A part's record is a tuple of built-in values: its kind, then where and how it lies in its blob.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.aliases import Link
from onecopy.sharing.containers.buffer_pickles import put_together
from onecopy.sharing.containers.loans import Loans
from onecopy.sharing.containers.look_alikes import origin_of
from onecopy.sharing.containers.shared_array import open_array, write_elements
from onecopy.sharing.containers.shared_buffers import Pages, write_buffers
from onecopy.sharing.containers.shared_dict import open_dict, write_items
from onecopy.sharing.containers.shared_list import Editing, SharedList, write_rows
from onecopy.sharing.containers.shared_objects import SharedObjects, object_rows
from onecopy.sharing.kinds import estimate_bytes, pickled_form, rows_of, stored_form

PartRecord = tuple[Any, ...]

_linked_loans: WeakKeyDictionary[Blob, Loans] = WeakKeyDictionary()


class Part:
    def __init__(self, value: Any, kind: str, name: str) -> None:
        self.value, self.kind, self.name = value, kind, name
        self.inner: dict[int, Any] = {}  # rows that are shared by themselves, by position
        self.links: Iterator[Link] | None = None
        with self._naming_errors():
            self.pickled = pickled_form(value, kind) if kind in ("buffers", "frame") else None
        self.moved = self.pickled.buffers if self.pickled else []  # the buffers that go to shared memory

    def estimated_bytes(self) -> int:
        if self.pickled:
            return sum(buffer.nbytes for buffer in self.moved)
        return estimate_bytes(self.value, self.kind)

    def write(self, writer: BlobWriter) -> PartRecord:
        with self._naming_errors():
            return self.kind, *self._write(writer, self.value, self.kind)

    def _write(self, writer: BlobWriter, value: Any, kind: str) -> tuple[Any, ...]:
        if self.pickled:
            return self.pickled.text, write_buffers(writer, self.pickled.buffers)
        if kind in ("list", "dict"):
            rows = rows_of(value, kind)
            if self.inner:
                rows = (None if position in self.inner else row for position, row in enumerate(rows))
            layout = write_rows(writer, rows) if kind == "list" else write_items(writer, value, rows)
            return tuple(layout), origin_of(value, kind), self.links and tuple(write_rows(writer, self.links))
        if kind == "objects":
            rows = value.rows if isinstance(value, SharedObjects) else object_rows(value)
            return tuple(write_rows(writer, rows)), value.shape
        if kind == "array":
            stored, start, strides = stored_form(value, kind)
            place = write_elements(writer, stored) + start
            return place, np.lib.format.dtype_to_descr(value.dtype), value.shape, strides
        stored, strides = stored_form(value, kind)
        dtype = str(value.dtype).removeprefix("torch.")
        return write_elements(writer, stored), dtype, tuple(value.shape), strides

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            if self.name == type(self.value).__name__:
                raise
            raise UnsupportedError(f"in {self.name}: {error.problem}", remedy=error.remedy) from error


class PartReader:
    """Opens parts that lie in one blob. Those that have rows in common need the same `loans`."""

    def __init__(self, blob: Blob, loans: Loans | None = None) -> None:
        self._blob = blob
        self._loans = loans

    @cached_property
    def _pages(self) -> Pages:
        return Pages(self._blob)

    def open(self, record: PartRecord, inner: dict[int, Any]) -> Any:
        """Return the shared value. `inner` holds the rows that were left out."""
        blob, (kind, place, *rest) = self._blob, record
        if kind in ("list", "dict"):
            origin, links = rest or (kind, None)
            editing = links and Editing(self._loans or _linked_loans.setdefault(blob, Loans()), links)
            if kind == "list":
                return SharedList(blob, place, inner, None, editing, origin)
            return open_dict(blob, place, inner, editing, origin)
        if kind == "objects":
            return SharedObjects(SharedList(blob, place), *rest)
        if kind == "array":
            return open_array(blob, place, np.lib.format.descr_to_dtype(rest[0]), *rest[1:])
        if kind == "tensor":
            from onecopy.sharing.containers.shared_tensor import open_tensor

            return open_tensor(blob, place, *rest)
        return self._open_pickle(kind, place, *rest)

    def _open_pickle(self, kind: str, text: bytes, places: list[Any]) -> Any:
        """Each place is a span of the blob, or a buffer that stays where it is."""
        buffers = [self._pages.view(place) if type(place) is tuple else place for place in places]
        if kind != "frame":
            return put_together(text, buffers)
        from onecopy.sharing.containers.shared_frame import open_frame

        return open_frame(self._blob, text, map(_read_only, buffers))


def _read_only(buffer: NDArray[Any]) -> NDArray[Any]:
    view = buffer.view()
    view.flags.writeable = False
    return view
