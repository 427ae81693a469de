"""The bytes of an archive, on a disk or on a server."""

from __future__ import annotations

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from operator import itemgetter

import numpy as np

from onecopy.errors import StorageError
from onecopy.memory.libc import Bytes
from onecopy.storage import client
from onecopy.storage.base import FileInfo
from onecopy.storage.folder import drop_cached_pages, file_info, read_at
from onecopy.storage.positioned_reader import PositionedReader
from onecopy.storage.remote import reaching
from onecopy.storage.urls import Url
from onecopy.system.threads import READS_IN_FLIGHT, map_io

_BLOCK_BYTES = 1 << 20
# Pages are dropped so many reads late. The kernel's read-ahead for a slower thread would fetch them again.
_DROPPING_LAG = 4 * READS_IN_FLIGHT


class ArchiveFile(ABC):
    """One version of a file. It has no position, so threads and forked processes may share it."""

    name: str
    info: FileInfo
    reads_in_flight = READS_IN_FLIGHT
    blocks_in_flight = 8  # while it is read from front to back

    @abstractmethod
    def read(self, offset: int, count: int, *, drop_pages: bool = False) -> Bytes:
        """Read `count` bytes, or fewer at the end of the file."""

    def advise(self, advice: int) -> None:  # noqa: B027 (only a local file has pages)
        """Give the kernel a `POSIX_FADV_` hint for the whole file."""

    def changed(self) -> StorageError:
        return StorageError(
            f"{self.name!r} has changed since it was opened.", remedy="Construct the dataset again."
        )


class LocalFile(ArchiveFile):
    def __init__(self, path: str, info: FileInfo | None = None) -> None:
        self.name = os.path.realpath(path)
        self._fd: int | None = None
        self._to_drop = deque([(0, 0)] * _DROPPING_LAG)
        # Opened before anyone lists it: on some mounts an open drops the pages that the listing has read.
        self.info = info or file_info(os.fstat(self.descriptor()))

    def __reduce__(self) -> tuple[type[LocalFile], tuple[str, FileInfo]]:
        return LocalFile, (self.name, self.info)

    def read(self, offset: int, count: int, *, drop_pages: bool = False) -> Bytes:
        fd = self.descriptor()
        data = read_at(fd, offset, max(0, min(count, self.info.size - offset)))
        if file_info(os.fstat(fd)) != self.info:
            raise self.changed()
        if drop_pages and count:
            self._to_drop.append((offset, count))
            if (earlier := self._to_drop.popleft())[1]:
                drop_cached_pages(fd, *earlier)
        return data

    def advise(self, advice: int) -> None:
        with suppress(OSError):
            os.posix_fadvise(self.descriptor(), 0, 0, advice)

    def descriptor(self) -> int:
        if self._fd is None:
            try:
                fd = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                raise StorageError(f"cannot open {self.name!r}: {error.strerror}.") from error
            weakref.finalize(self, os.close, fd).atexit = False  # A thread may still be reading then.
            self._fd = fd
        return self._fd


class RemoteFile(ArchiveFile):
    reads_in_flight = client.REQUESTS_IN_FLIGHT
    blocks_in_flight = 32

    def __init__(self, url: Url, info: FileInfo) -> None:
        self._url = url
        self.name = str(url)
        self.info = info

    def read(self, offset: int, count: int, *, drop_pages: bool = False) -> Bytes:
        count = max(0, min(count, self.info.size - offset))
        with reaching(self._url):
            data = client.read_range(self._url, offset, count, self.info)
        return np.frombuffer(data, np.uint8)


class SeekableReader(PositionedReader):
    """An archive as the file object that `zipfile` wants."""

    def __init__(self, file: ArchiveFile) -> None:
        super().__init__(file.name, file.info.size)
        self.file = file

    def _fill(self, out: memoryview) -> int:
        data = self._read(len(out))
        out[: len(data)] = data.data
        return len(data)

    def _read(self, count: int) -> Bytes:
        return self.file.read(self._position, count)


class StreamingReader(SeekableReader):
    """Reads from front to back with several blocks in flight, and reads over the gaps that `seek` leaves.

    Hopping from one header of a tar to the next would cost a disk as much time, and a network mount more.
    This way the members are in the page cache when they are asked for.
    """

    _LONGEST_GAP_BYTES = 256 << 20

    def __init__(self, file: ArchiveFile, blocks: Iterator[Bytes] | None = None) -> None:
        """`blocks` are the file's, if they are being read already."""
        super().__init__(file)
        self._restart(blocks)

    def close(self) -> None:
        self._blocks: Iterator[Bytes] = iter(())
        super().close()

    def _restart(self, blocks: Iterator[Bytes] | None = None) -> None:
        self._start, self._block = self._position, np.empty(0, np.uint8)
        self._longest_gap = math.inf if blocks else self._LONGEST_GAP_BYTES
        self._blocks = blocks or (block for _, block in _read_blocks([self.file], self._position))

    def _read(self, count: int) -> Bytes:
        if not 0 <= self._position - self._start <= self._longest_gap:
            self._restart()
        while self._position >= self._start + len(self._block):
            block = next(self._blocks, None)
            if block is None:
                break
            self._start, self._block = self._start + len(self._block), block
        return self._block[self._position - self._start :][:count]


def stream_each(files: Iterable[ArchiveFile]) -> Iterator[StreamingReader]:
    """Yield a reader of each file in turn. The next file is under way before one ends."""
    for (_, file), blocks in groupby(_read_blocks(files), itemgetter(0)):
        yield StreamingReader(file, map(itemgetter(1), blocks))


def _read_blocks(
    files: Iterable[ArchiveFile], start: int = 0
) -> Iterator[tuple[tuple[int, ArchiveFile], Bytes]]:
    """Yield at least one block of each file, along with the file and its number."""
    rest = iter(files)
    if (first := next(rest, None)) is not None:
        tasks = (
            ((number, file), offset)
            for number, file in enumerate(chain([first], rest))
            for offset in range(start, max(file.info.size, start + 1), _BLOCK_BYTES)
        )
        yield from map_io(
            lambda task: (task[0], task[0][1].read(task[1], _BLOCK_BYTES)), tasks, first.blocks_in_flight
        )


class HoppingReader(SeekableReader):
    """Reads as little as it can of what `seek` skips. Reads that follow each other closely grow longer."""

    _LEAST_BYTES = 4096

    def __init__(self, file: ArchiveFile) -> None:
        super().__init__(file)
        self._start, self._block = 0, np.empty(0, np.uint8)

    def _read(self, count: int) -> Bytes:
        gap = self._position - self._start - len(self._block)
        if gap >= 0 or self._position < self._start:
            length = min(2 * len(self._block), _BLOCK_BYTES) if 0 <= gap < self._LEAST_BYTES else 0
            self._block = self.file.read(self._position, max(length, self._LEAST_BYTES))
            self._start = self._position
        return self._block[self._position - self._start :][:count]
