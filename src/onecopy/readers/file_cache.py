"""What files decode to, held once for the machine. See docs/format.md.

1. A file counts by its real path, with its size and times as the stamp. Bytes count by their hash.
2. A result is stored only if its file is still, after the read, what it was before.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.identity.file_stamps import FileStamps
from onecopy.identity.files import NamedFile, could_be_path, exact_stamp, look_at, working_directory
from onecopy.identity.hashing import fingerprint
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.memory.stores.keyed.index import WORD
from onecopy.memory.stores.log import MAX_RECORD_BYTES, UNIT, extents

MAX_FILE_BYTES = MAX_RECORD_BYTES - (1 << 20)
PATH_TYPES = (str, bytes, os.PathLike)


class Entry(NamedTuple):
    """The place in the cache of what one library makes of some input."""

    key: bytes
    stamp: int
    nbytes: int  # of the input
    files: tuple[tuple[str, NamedFile], ...] = ()  # by absolute path; none for bytes

    def variant(self, name: bytes) -> Entry:
        return self._replace(key=xxh3_128_digest(self.key + name))

    @property
    def as_file(self) -> Entry:
        """The place of the input's own bytes, which are kept where its result is not."""
        return self.variant(b"file")

    def is_current(self) -> bool:
        """Ask the storage whether the files are as they were."""
        return all(look_at(path) == found for path, found in self.files)


class FileCache:
    """Open it before workers start, and hold it while they run. It pickles, for spawned workers."""

    def __init__(self, name: str, placement: Placement) -> None:
        identity = Identity("files", name, fingerprint(["files", name]), form="what readers return")
        self.name, self.placement = name, placement
        self.store = KeyedStore.open(identity, placement)
        self._stamps: FileStamps | None = FileStamps(identity, placement.directory, sees_deletions=True)

    def __reduce__(self) -> tuple[object, ...]:
        return FileCache, (self.name, self.placement)

    def close(self) -> None:
        self._stamps = None
        self.store.close()

    @property
    def is_closed(self) -> bool:
        return self._stamps is None

    def count(self) -> int:
        """Count the entries, but for those that only note an input."""
        return sum(int((extents(cells[:, WORD])[1] > UNIT).sum()) for cells in self.store.index.entries())

    @property
    def nbytes(self) -> int:
        return self.store.nbytes

    @property
    def full(self) -> bool:
        return self.store.full

    def most_bytes(self) -> float:
        """Return how much it could hold, if nothing else took more RAM."""
        return self.store.log.quota.most_bytes(self.nbytes)

    def of_paths(self, library: bytes, paths: Sequence[object]) -> Entry | None:
        """Return None unless each is the path of a regular file that is not empty. One look may serve all."""
        if (stamps := self._stamps) is None or not paths:
            return None
        stamps.poll()
        key, stamp, nbytes, files = library, 0, 0, []
        for each in paths:
            if not isinstance(each, PATH_TYPES) or not could_be_path(path := os.fsdecode(each)):
                return None
            path = path if path[0] == "/" else working_directory() + path
            if not (found := stamps.get(path)).size or path.startswith(("/proc/", "/sys/", "/dev/fd/")):
                return None
            key, nbytes = key + found.place, nbytes + found.size
            stamp = exact_stamp(xxh3_64_intdigest(b"%d" % found.stamp, stamp), found.changed)
            files.append((path, found))
        return Entry(xxh3_128_digest(key), stamp or 1, nbytes, tuple(files))

    def of_bytes(self, library: bytes, data: Buffer) -> Entry:
        return Entry(xxh3_128_digest(library + xxh3_128_digest(data)), 1, len(data))  # type: ignore[arg-type]

    def get(self, entry: Entry) -> Bytes | None:
        """Return a copy of a payload. It is empty for an input that has only been noted."""
        return None if self._stamps is None else self.store.get(entry.key, entry.stamp)

    def put(self, entry: Entry, parts: Sequence[Buffer]) -> bool:
        """Store a payload in place of the entry's present one."""
        if self._stamps is None or sum(map(len, parts)) > MAX_RECORD_BYTES or not entry.is_current():
            return False
        self.discard(entry)
        return self.store.put(entry.key, parts, entry.stamp)

    def discard(self, entry: Entry) -> None:
        if self.store.has(entry.key):
            self.store.discard([entry.key])
