"""Ways to pay less for fresh pages, which cost several times as much as writing to them.

None changes what a program computes, and each does nothing where the system lacks it.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import map_aligned

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_MADV_HUGEPAGE, _MADV_COLLAPSE = 14, 25
_IN_USE, _OF_FILE = np.uint64(3 << 62), np.uint64(1 << 61)  # in a page's entry: present or swapped out
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_BLOCK_BYTES = 512 << 20, 32 << 20  # Before 2.35, glibc takes no more than the second.
_HUGE_HEAP_BYTES = 256 << 20
_SPARE_HEAP_BYTES, _IDLE_HEAP_BYTES = 128 << 20, 16 << 20
_HEAP_BYTES_PER_RESULT_BYTE = 3  # the samples, their stack, and one more copy

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.malloc.argtypes, _libc.free.argtypes = [ctypes.c_size_t], [ctypes.c_void_p]


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages in private memory that has not been written yet, as NumPy does for its arrays."""
    skipped = -address % mmap.PAGESIZE
    if nbytes - skipped >= _huge_page_bytes() > 0:
        _libc.madvise(address + skipped, (nbytes - skipped) & -mmap.PAGESIZE, _MADV_HUGEPAGE)


def fill_with_huge_pages(fd: int, nbytes: int) -> None:
    """Give huge pages to the start of a new memfd."""
    if page := _huge_page_bytes():
        for offset in range(0, nbytes & -page, page):
            os.pwrite(fd, b"\0", offset)  # The kernel skips a range that has no page at all.
        move_to_huge_pages(fd, 0, nbytes)


def move_to_huge_pages(fd: int, offset: int, nbytes: int) -> None:
    """Have a range of a file in RAM lie in huge pages, from Linux 6.1 on. They are far quicker to map."""
    if page := _huge_page_bytes():
        start, end = offset + -offset % page, (offset + nbytes) & -page
        if start < end:
            with suppress(OSError):
                mapping = map_aligned(fd, start, end - start, "write", page)
                _libc.madvise(mapping.ctypes.data, end - start, _MADV_COLLAPSE)


def map_privately(fd: int, offset: int, nbytes: int, owner: object) -> NDArray[np.uint8]:
    """Map a range of a file for copy on write, in a way that keeps its huge pages whole."""
    return map_aligned(fd, offset, nbytes, "private", _huge_page_bytes() or mmap.PAGESIZE, owner)


def is_written(mapping: NDArray[np.uint8]) -> bool:
    """Tell whether a private mapping has a page that is no longer its file's."""
    return written_share(mapping.ctypes.data, len(mapping)) != 0


def written_share(address: int, nbytes: int) -> float | None:
    """Return which share of a private mapping's pages are no longer its file's, if the system tells."""
    first, inside = divmod(address, mmap.PAGESIZE)
    entries = np.empty(-(-(inside + nbytes) // mmap.PAGESIZE), np.uint64)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            if os.preadv(file.fileno(), [entries.data], 8 * first) < entries.nbytes:
                return None
    except OSError:
        return None
    return int(np.count_nonzero((entries & _IN_USE != 0) & (entries & _OF_FILE == 0))) / max(1, len(entries))


@cache
def sees_writes() -> bool:
    """Tell whether `is_written` works. Some sandboxes have no page map, or an empty one."""
    page = np.frombuffer(mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    before, page[0] = is_written(page), 1
    return not before and is_written(page)


@cache
def _huge_page_bytes() -> int:
    """Return 0 if they are switched off, or so large that the last of a buffer would waste much."""
    with suppress(OSError, ValueError):
        nbytes = int((_HUGE_PAGES / "hpage_pmd_size").read_text())
        if "[never]" not in (_HUGE_PAGES / "enabled").read_text() and nbytes <= 2 << 20:
            return nbytes
    return 0


class WorkerHeap:
    """Has malloc keep what one result frees for the next. It affects the whole process, and for good.

    Left alone, glibc returns a batch's samples to the kernel as soon as they are stacked. A user who has
    tuned malloc through the environment keeps that tuning.
    """

    def __init__(self) -> None:
        is_tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
            f"MALLOC_{name}_" in os.environ for name in ("TRIM_THRESHOLD", "MMAP_THRESHOLD", "MMAP_MAX")
        )
        self._is_ours = hasattr(_libc, "malloc_trim") and not is_tuned
        self._most_result_bytes = self._used_bytes = 0
        if self._is_ours:
            any(_libc.mallopt(_M_MMAP_THRESHOLD, nbytes) for nbytes in _HEAP_BLOCK_BYTES)
            _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
            self._begin()

    def limit(self, result_bytes: int) -> None:
        """Call this between results. It trims a heap that has grown by more than results explain."""
        self._most_result_bytes = max(self._most_result_bytes, result_bytes)
        self._trim_beyond(_SPARE_HEAP_BYTES + _HEAP_BYTES_PER_RESULT_BYTE * self._most_result_bytes)

    def trim(self) -> None:
        """Return freed memory to the kernel, if there can be much of it."""
        self._trim_beyond(_IDLE_HEAP_BYTES)

    def _trim_beyond(self, grown_bytes: int) -> None:
        if self._is_ours and _private_bytes() > self._used_bytes + grown_bytes:
            _libc.malloc_trim(0)
            self._begin()

    def _begin(self) -> None:
        self._used_bytes = _private_bytes()
        if block := _libc.malloc(_HUGE_HEAP_BYTES):  # The heap grows by this range, and takes no page yet.
            prefer_huge_pages(block, _HUGE_HEAP_BYTES)
            _libc.free(block)


def _private_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = file.read(256).split()
    except OSError:
        return 0
    return (int(resident) - int(shared)) * mmap.PAGESIZE
