"""System calls that Python does not wrap, or not in the way needed here.

Some standalone builds lack `os.memfd_create`. `mmap.mmap` holds a second descriptor for each mapping,
and refuses to map past the end of a file that is still growing.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import FileIO
from operator import attrgetter
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import StorageError
from onecopy.memory.sizes import format_size
from onecopy.system import urgent_calls

Bytes = NDArray[np.uint8]
Buffer = bytes | bytearray | memoryview | Bytes
Access = Literal["read", "write", "private"]

_MFD_CLOEXEC = 1
_PUNCH_HOLE_KEEP_SIZE = 3
_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES = -3, 4 << 20
_PR_GET_DUMPABLE = 3
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_STATX = struct.Struct("=I76xqI164x")  # which fields are set; the birth's seconds and nanoseconds
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_MODES = {
    "read": (mmap.PROT_READ, mmap.MAP_SHARED),
    "write": (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED),
    "private": (mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE),
}

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


@contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


def birth_ns(fd: int) -> int:
    """Return when a file was made, or 0 if the system does not tell."""
    status = ctypes.create_string_buffer(_STATX.size)
    if not hasattr(_libc, "statx") or _libc.statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, status):
        return 0
    fields, seconds, nanoseconds = _STATX.unpack(status.raw)
    return int(seconds * 10**9 + nanoseconds) if fields & _STATX_BTIME else 0


def memfd_create(name: str) -> int:
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.fchmod(fd, 0o600)
    return fd


def is_dumpable() -> bool:
    """Tell whether the user's other processes may open this one's files through /proc."""
    return bool(_libc.prctl(_PR_GET_DUMPABLE) == 1)


def punch_hole(fd: int, offset: int, length: int, *, keep_gil: bool = False) -> None:
    """Free a range's blocks, where the file system can."""
    library = urgent_calls.libc if keep_gil else _libc
    library.fallocate(fd, _PUNCH_HOLE_KEEP_SIZE, ctypes.c_int64(offset), ctypes.c_int64(length))


def return_large_blocks_at_once() -> None:
    """Keep malloc from holding on to freed blocks of up to 32 MB, as it does for each thread apart."""
    if mallopt := getattr(_libc, "mallopt", None):  # musl has none, and returns them anyway.
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)


class MappedFile(FileIO):
    def __del__(self) -> None:
        self.close()  # with no warning: it is meant to end with its mapping


class Mapping:
    """The base of every array that is mapped here. Unmaps when the last view is dropped."""

    def __init__(self, address: int, length: int, owner: object, room: tuple[int, int]) -> None:
        """`room` is the address and length of all that is to be unmapped."""
        self.owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (length,), "typestr": "|u1"}
        self._unmap = partial(_libc.munmap, *room)

    # No Python code runs, in which a Ctrl-C would be swallowed.
    __del__ = property(attrgetter("_unmap"))


def map_aligned(fd: int, offset: int, length: int, access: Access, page: int, owner: object = None) -> Bytes:
    """Map any range of a file, so that addresses and offsets lie alike in pages of some size.

    Raises:
        OSError: The process has no room for another mapping.
    """
    skipped = offset % mmap.PAGESIZE
    offset, length = offset - skipped, length + skipped
    room = _libc.mmap(None, length + page, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    if room != _MAP_FAILED:
        address = room + (offset - room) % page
        mapping = Mapping(address + skipped, length - skipped, owner, (room, length + page))
        protection, flags = _MODES[access]
        if _libc.mmap(address, length, protection, flags | _MAP_FIXED, fd, offset) != _MAP_FAILED:
            return np.asarray(mapping)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def map_file(fd: int, offset: int, length: int, access: Access, *, owner: object = None) -> Bytes:
    """Map a file from a page boundary. The array keeps `owner` alive."""
    address = _libc.mmap(None, length, *_MODES[access], fd, offset)
    if address == _MAP_FAILED:
        raise StorageError(
            f"cannot map {format_size(length)} of shared memory: {os.strerror(ctypes.get_errno())}.",
            remedy="Raise the limit on address space (ulimit -v).",
        )
    return np.asarray(Mapping(address, length, owner, (address, length)))
