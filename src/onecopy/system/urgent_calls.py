"""System calls that keep the GIL, for the thread that gives RAM back.

Python's own let go of it. A thread that is taking RAM then takes more at each call, and hands the GIL back
5 ms later at best.
"""

import ctypes
import os
from pathlib import Path

_BLOCK_BYTES = 8192

libc = ctypes.PyDLL(None)
libc.lseek.restype = ctypes.c_int64


def read_text(path: Path | str, *, whole: bool = True) -> str:
    """Return a file of /proc or /sys or, unless `whole`, its first block. An unreadable one is empty."""
    block, data = ctypes.create_string_buffer(_BLOCK_BYTES), b""
    if (fd := libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        try:
            while (whole or not data) and (count := libc.read(fd, block, ctypes.c_size_t(len(block)))) > 0:
                data += block.raw[:count]
        finally:
            libc.close(fd)
    return os.fsdecode(data).strip()


def seek_end(fd: int) -> int:
    return int(libc.lseek(fd, ctypes.c_int64(0), os.SEEK_END))
