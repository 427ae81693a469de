"""The kernel's reports of what happens to files."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress

ACCESSED, WRITTEN, APPEARED, GONE = 0x1, 0x2 | 0x8, 0x80 | 0x100, 0x40 | 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x4000_0000  # in events only
ADD_TO_MASK, ONCE = 0x2000_0000, 0x8000_0000  # in watches only

_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of the name that follows

libc = ctypes.CDLL(None, use_errno=True)


def start() -> int:
    """Return the descriptor of a new instance, or minus the error's number."""
    return _or_error(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def add_watch(fd: int, path: str, mask: int) -> int:
    """Return the watch's number, or minus the error's."""
    return _or_error(libc.inotify_add_watch(fd, os.fsencode(path), ctypes.c_uint32(mask)))


def events(fd: int) -> Iterator[tuple[int, int, str]]:
    """Yield the watch, the mask and the name of each event that is waiting."""
    data, offset = b"", 0
    with suppress(BlockingIOError):
        data = os.read(fd, 1 << 22)
    while offset < len(data):
        watch, mask, _, length = _EVENT.unpack_from(data, offset)
        offset += _EVENT.size + length
        yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))


def _or_error(result: int) -> int:
    return result if result >= 0 else -ctypes.get_errno()
