"""A file's bytes in the cache, for a reader that takes a file object. A slice of it costs a slice."""

from __future__ import annotations

import errno
import io
from collections.abc import Callable
from typing import BinaryIO

from onecopy.memory.libc import Bytes
from onecopy.memory.segments.pins import LEAST_MAPPED_BYTES
from onecopy.readers.file_cache import MAX_FILE_BYTES, Entry, FileCache
from onecopy.readers.reading import Reading
from onecopy.storage.positioned_reader import PositionedReader

# It gives the bytes that are stored for a path, such as its unpacked ones.
Opener = Callable[[str], BinaryIO]

_NOTHING = memoryview(bytearray())
_REFUSED = b"\0"  # the payload of a file that is too large, so that no other process unpacks it to find out


def open_plain(path: str) -> BinaryIO:
    return open(path, "rb")


def find_file(reading: Reading, entry: Entry, name: object, opener: Opener = open_plain) -> BinaryIO | None:
    length = reading.files.store.read_part(entry.key, entry.stamp, 0, _NOTHING)
    if length is None or length <= len(_REFUSED):
        return None
    return io.BufferedReader(_StoredFile(reading.files, entry, length, name, opener))


def map_stored(file: object) -> Bytes | None:
    """Return all of a large file that `find_file` gave, as the caller's own, if it is still stored."""
    raw = getattr(file, "raw", None)
    return raw.mapping() if isinstance(raw, _StoredFile) else None


def store_file(reading: Reading, entry: Entry, opener: Opener = open_plain) -> bool:
    if entry.nbytes > MAX_FILE_BYTES or reading.files.store.read_part(entry.key, entry.stamp, 0, _NOTHING):
        return False
    with opener(entry.files[0][0]) as file:
        data = bytearray()
        while len(data) <= MAX_FILE_BYTES and (part := file.read(1 << 24)):
            data += part
    is_too_large = len(data) > MAX_FILE_BYTES
    return reading.files.put(entry, [_REFUSED if is_too_large else memoryview(data)]) and not is_too_large


class _StoredFile(PositionedReader):
    """If its record is dropped meanwhile, it goes on with the file itself."""

    def __init__(self, files: FileCache, entry: Entry, length: int, name: object, opener: Opener) -> None:
        super().__init__(name, length)
        self._files, self._entry, self._opener = files, entry, opener
        self._real: BinaryIO | None = None

    def _fill(self, out: memoryview) -> int:
        key, stamp = self._entry[:2]
        is_open = self._real is None and not self._files.is_closed
        if not (is_open and self._files.store.read_part(key, stamp, self._position, out)):
            real = self._reopened()
            real.seek(self._position)
            out[:] = real.read(len(out))
        return len(out)

    def mapping(self) -> Bytes | None:
        data = self._files.get(self._entry) if self._length >= LEAST_MAPPED_BYTES else None
        return data if data is not None and len(data) == self._length else None

    def close(self) -> None:
        if self._real is not None:
            self._real.close()
        super().close()

    def _reopened(self) -> BinaryIO:
        if self._real is None:
            path = self._entry.files[0][0]
            if not self._entry.is_current():
                raise OSError(errno.ESTALE, "The file was changed while it was open", path)
            self._real = self._opener(path)
        return self._real
