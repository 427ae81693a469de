"""Reading the small files of /proc and /sys, which the kernel makes up on the spot."""

import ctypes
import os
from pathlib import Path

_BLOCK_BYTES = 8192

# These calls keep the GIL. A thread that gives it up beside a busy one gets it back 5 ms later at best, and
# one look at the memory takes dozens of calls.
_libc = ctypes.PyDLL(None)


def read_text(path: Path | str, *, whole: bool = True) -> str:
    """Return a file's text or, unless `whole`, its first block. One that cannot be read is empty."""
    block, data = ctypes.create_string_buffer(_BLOCK_BYTES), b""
    if (fd := _libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) >= 0:
        try:
            while (whole or not data) and (count := _libc.read(fd, block, ctypes.c_size_t(len(block)))) > 0:
                data += block.raw[:count]
        finally:
            _libc.close(fd)
    return os.fsdecode(data).strip()
