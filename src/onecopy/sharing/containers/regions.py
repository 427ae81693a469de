"""A stretch of a blob whose offsets count from its own start, so that its bytes mean the same anywhere."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from onecopy.memory.libc import Buffer
from onecopy.memory.stores.blob import Blob, BlobWriter

# Where a run of numbers lies: its offset, its count and its `struct` code.
Numbers = tuple[int, int, str]


class RegionWriter:
    def __init__(self, writer: BlobWriter) -> None:
        self._writer = writer
        self._digest = xxh3_128()
        self.start = writer.append(b"")

    @property
    def size(self) -> int:
        return self._writer.size - self.start

    def hexdigest(self) -> str:
        return self._digest.hexdigest()

    def append(self, data: Buffer, *, align: int = 8) -> int:
        self._digest.update(data)  # type: ignore[arg-type]
        return self._writer.append(data, align=align) - self.start

    def append_numbers(self, numbers: NDArray[Any], code: str) -> Numbers:
        return self.append(np.ascontiguousarray(numbers, code).view(np.uint8)), len(numbers), code

    def append_integers(self, integers: NDArray[Any]) -> Numbers:
        """Store integers in the narrowest type that holds them all."""
        low, high = int(integers.min(initial=0)), int(integers.max(initial=0))
        code = next(code for code in "BbHhIiqQ" if np.iinfo(code).min <= low and high <= np.iinfo(code).max)
        return self.append_numbers(integers, code)


class Region:
    def __init__(self, blob: Blob, start: int, size: int) -> None:
        self.data = blob.data[start : start + size]

    def chars(self, offset: int = 0) -> Any:
        """Return a pointer whose slices are `bytes` in one step, where a memoryview's take two."""
        pointer: Any = ctypes.cast(self.data.ctypes.data + offset, ctypes.POINTER(ctypes.c_char))
        pointer.owner = self.data
        return pointer

    def numbers(self, place: Numbers) -> Any:
        """Return a memoryview, whose items are Python numbers."""
        offset, count, code = place
        view: Any = self.data[offset : offset + count * np.dtype(code).itemsize].data
        return view.cast(code)


class ListLayout(NamedTuple):
    """Where a list lies in its blob."""

    start: int
    size: int
    length: int
    blocks: Numbers  # the offsets of the blocks' descriptions, and of their end
    digest: str
