"""What all of our file objects share."""

from __future__ import annotations

import errno
import io
import operator
import os
from typing import Any


class PositionedReader(io.RawIOBase):
    """A read-only file of a known length. The position is its own, and so is a forked child's."""

    mode = "rb"

    def __init__(self, name: object, length: int) -> None:
        self.name, self._length, self._position = name, length, 0

    def _fill(self, out: memoryview) -> int:
        """Fill some of a buffer from the position on, and return how much. It ends within the file."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._length}
        if whence not in origins or (position := origins[whence] + operator.index(offset)) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._length - self._position)]
        count = self._fill(out) if out else 0
        self._position += count
        return count

    def readall(self) -> bytes:
        buffered = io.BufferedReader(self)  # It reads straight into the `bytes` that it returns.
        try:
            return buffered.read(max(0, self._length - self._position))
        finally:
            buffered.detach()
