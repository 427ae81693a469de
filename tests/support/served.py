"""Reading through the hooked readers, and seeing what that takes from the storage."""

import ctypes
import os
import struct
from contextlib import contextmanager, suppress

from onecopy.readers.reading import Reading

_libc = ctypes.CDLL(None)
_OPENED, _IS_FOLDER = 0x20, 0x4000_0000


@contextmanager
def served(files, samples=None):
    """Serve the readers as for a new loader, and give its counts by outcome. No fault of ours may occur."""
    reading, problems = Reading(files, samples), []
    reading.tally.problem = problems.append
    with reading.serving():
        yield reading
    assert not problems


def outcomes(reading, *kinds):
    return [sum(n for (kind, _), n in reading.tally.counts.items() if kind == each) for each in kinds]


@contextmanager
def opened_in(folder):
    """Give a list that ends up with the names of the files that anyone has opened in a folder meanwhile."""
    fd, names = _libc.inotify_init1(os.O_NONBLOCK), []
    try:
        assert _libc.inotify_add_watch(fd, os.fsencode(folder), _OPENED) >= 0
        yield names
        data = b""
        with suppress(BlockingIOError):
            data = os.read(fd, 1 << 20)
        while data:
            _, mask, _, length = struct.unpack_from("iIII", data)
            names += [] if mask & _IS_FOLDER else [os.fsdecode(data[16 : 16 + length].rstrip(b"\0"))]
            data = data[16 + length :]
    finally:
        os.close(fd)
