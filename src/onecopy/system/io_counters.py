"""How much the calling thread has read and written, through any file and any library."""

from typing import NamedTuple

OWN_BYTES = 256  # Reading the counters adds less than this to them.


class BytesMoved(NamedTuple):
    read: int
    written: int


def bytes_moved() -> BytesMoved:
    """Both are 0 under a kernel that does not count."""
    try:
        with open("/proc/thread-self/io", "rb", buffering=0) as counters:
            words = counters.read(OWN_BYTES).split()
        return BytesMoved(int(words[1]), int(words[3]))
    except (OSError, IndexError):
        return BytesMoved(0, 0)
