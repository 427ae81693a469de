"""How much the calling thread has read and written, through any file and any library."""

import os
import threading
from typing import NamedTuple

_MOST_BYTES = 256
_own = threading.local()  # what reading the counters has added to them


class BytesMoved(NamedTuple):
    read: int
    written: int


def bytes_moved() -> BytesMoved:
    """Only differences mean anything. Under a kernel that does not count, both are always 0."""
    try:
        with open("/proc/thread-self/io", "rb", buffering=0) as counters:
            text = counters.read(_MOST_BYTES)
        words, own = text.split(), getattr(_own, "read", 0)
        _own.read = own + len(text)
        return BytesMoved(int(words[1]) and int(words[1]) - own, int(words[3]))
    except (OSError, IndexError):
        return BytesMoved(0, 0)


os.register_at_fork(after_in_child=lambda: vars(_own).clear())  # A child's counters start at 0.
