"""Files in blocks, which every process on the machine can read. See docs/format.md.

1. A block's key is its file and its number, and its stamp is the file's version. A source gives bytes of
   that version or raises, so no two versions are ever mixed.
2. Any block may be missing, or go when RAM runs short. It is then read from the source.
3. Processes that miss one block take turns, so the storage is read once. That lock only saves work.
4. A load whose result is stored adds no blocks, or the machine would hold its data twice.
"""

from __future__ import annotations

from contextlib import closing
from itertools import takewhile

import numpy as np
from xxhash import xxh3_128_digest

from onecopy.errors import StorageError
from onecopy.identity.hashing import fingerprint
from onecopy.memory.libc import Bytes
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers.files.holding import hold
from onecopy.readers.files.versions import FileVersion
from onecopy.readers.reading import current
from onecopy.storage.archives.source import ArchiveFile
from onecopy.system.patches import is_storing

BLOCK_BYTES = 256 << 10
NO_BYTES: Bytes = np.empty(0, np.uint8)
_MOST_FETCHED_BLOCKS = 64
_FIRST_LOCK_BYTE = 1 << 32  # far above the segment's own locks

_IDENTITY = Identity("files", "open", fingerprint(["blocks", BLOCK_BYTES]), form="blocks of files")


def block_store(placement: Placement) -> KeyedStore:
    return hold(("blocks", placement), KeyedStore.open, _IDENTITY, placement)


def _count(outcome: str) -> None:
    """Tell `run`'s report, or a `cache` that looks for a reader to fall back to."""
    if reading := current.get():
        reading.count(outcome, "onecopy.open")


class CachedFile(ArchiveFile):
    """One version of a file, read through the machine's blocks. Threads and forked processes may share it."""

    def __init__(self, source: FileVersion, store: KeyedStore) -> None:
        self.source, self.name, self.info = source, source.name, source.info
        self.adds_blocks = not source.is_in_ram
        self._store = store

    def changed(self) -> StorageError:
        return self.source.changed()

    def read(self, offset: int, count: int, *, drop_pages: bool = False) -> Bytes:
        data, done = np.empty(max(0, min(count, self.info.size - offset)), np.uint8), 0
        while done < len(data):
            done += self.read_into(offset + done, data[done:].data)[0]
        return data

    def read_into(self, offset: int, out: memoryview, ahead_bytes: int = 0) -> tuple[int, Bytes]:
        """Fill the start of `out`, which must end within the file, and return how many bytes that were.

        A miss reads up to `ahead_bytes` more. Those of them that could not be stored are returned too.
        """
        if count := self._copy(offset, out):
            _count("hit")
            return count, NO_BYTES
        first, end = offset // BLOCK_BYTES, offset + len(out) + ahead_bytes
        if self._store.full or is_storing.get() or not self.adds_blocks:
            end = min(end, self._plan(first, end).stop * BLOCK_BYTES)
            data, is_stored = self.source.read(offset, end - offset), False
        else:
            byte = _FIRST_LOCK_BYTE + int.from_bytes(self._key(first)[:7], "little")
            with closing(self._store.segment.lock(byte)) as turn:
                turn.acquire()
                if count := self._copy(offset, out):
                    _count("hit")
                    return count, NO_BYTES
                data, is_stored = self._fetch(self._plan(first, end))
            data = data[offset % BLOCK_BYTES :]
        _count("stored" if is_stored else "unstored")
        count = min(len(out), len(data))
        out[:count] = data[:count].data
        return count, NO_BYTES if is_stored else data[count:]

    def _copy(self, offset: int, out: memoryview) -> int:
        """Copy up to the first block that is missing."""
        done = 0
        while done < len(out):
            number, start = divmod(offset + done, BLOCK_BYTES)
            part = out[done : done + BLOCK_BYTES - start]
            if not self._store.read_part(self._key(number), self.info.stamp, start, part):
                break
            done += len(part)
        return done

    def _plan(self, first: int, end: int) -> range:
        """Choose the blocks to fetch: the first, and missing ones right after it that begin before `end`."""
        later = range(first + 1, -(-min(end, self.info.size) // BLOCK_BYTES))[: 2 * _MOST_FETCHED_BLOCKS - 1]
        count = 1 + sum(1 for _ in takewhile(self._is_missing, later))
        if count > 1:  # The disk then goes on with the next fetch while this one is stored and used.
            self.source.expect(first * BLOCK_BYTES, count * BLOCK_BYTES)
        return range(first, first + min(count, _MOST_FETCHED_BLOCKS))

    def _is_missing(self, number: int) -> bool:
        return not self._store.read_part(self._key(number), self.info.stamp, 0)

    def _fetch(self, numbers: range) -> tuple[Bytes, bool]:
        """Read blocks from the source, and tell whether all have been stored."""
        offset = numbers.start * BLOCK_BYTES
        data = self.source.read(offset, len(numbers) * BLOCK_BYTES)
        # The first block comes last: whoever finds it finds them all, and fetches none a second time.
        for number in reversed(numbers):
            key, block = self._key(number), data[number * BLOCK_BYTES - offset :][:BLOCK_BYTES]
            if self._store.has(key) and self._is_missing(number):  # It is outdated, or has been given back.
                self._store.discard([key])
            if not self._store.put(key, [block], self.info.stamp):
                return data, False
        self.source.drop_pages(offset, len(data))
        return data, True

    def _key(self, number: int) -> bytes:
        return xxh3_128_digest(b"%s%d" % (self.source.place, number))
