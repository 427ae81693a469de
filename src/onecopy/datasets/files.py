"""The files behind an image cache: which slot is which file, and reading one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from onecopy.memory.blob import Blob, BlobWriter
from onecopy.memory.header import Identity
from onecopy.memory.libc import Bytes
from onecopy.memory.placement import Placement
from onecopy.memory.records import MAX_RECORD_BYTES
from onecopy.memory.sizes import format_size
from onecopy.sharing.keys import fingerprint


class FileTable:
    """Paths by slot, and slots by path."""

    def __init__(
        self, paths: Sequence[str], base: str, stamps: Sequence[int] | None, placement: Placement
    ) -> None:
        self.paths = paths
        self.base = base  # Absolute, so that a later chdir cannot put another file under a slot.
        self.stamps = stamps
        self._placement = placement
        self._index: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_index": None}  # The receiver finds it by its key.

    def full_path(self, slot: int) -> str:
        return os.path.join(self.base, self.paths[slot])

    def slot_of(self, path: str | os.PathLike[str]) -> int | None:
        path = os.fspath(path)
        hashes, slots = self.index()
        for name in (path, path.removeprefix(os.path.join(self.base, ""))):
            wanted = np.uint64(_hash(name))
            at = int(hashes.searchsorted(wanted))
            while at < len(hashes) and hashes[at] == wanted:
                if self.paths[int(slots[at])] == name:
                    return int(slots[at])
                at += 1
        return None

    def index(self) -> Any:
        """Return sorted hashes of the paths, and their slots. One process on the machine builds them."""
        if self._index is None:
            identity = Identity("listing", "(index of paths)", fingerprint(["paths", self.paths]))
            data = Blob.obtain(identity, self._placement, self._write_index).data
            self._index = data[: 16 * len(self.paths)].view(np.uint64).reshape(2, -1)
        return self._index

    def _write_index(self, writer: BlobWriter) -> bytes:
        hashes = np.fromiter(map(_hash, self.paths), np.uint64, len(self.paths))
        slots = hashes.argsort(kind="stable")
        writer.append(hashes[slots].view(np.uint8))
        writer.append(slots.view(np.uint8), align=8)
        return b""


def read_file(path: str, *, drop_pages: bool) -> tuple[Bytes, os.stat_result]:
    """Read a whole file. With `drop_pages` the page cache keeps no copy beside ours."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe with an image's name must not block.
    try:
        before = os.fstat(fd)
        if before.st_size > MAX_RECORD_BYTES:
            raise OSError(
                f"the file has {format_size(before.st_size)}; the limit is {format_size(MAX_RECORD_BYTES)}"
            )
        data, count = np.empty(before.st_size, np.uint8), 0
        while count < len(data) and (more := os.preadv(fd, [data[count:]], count)):  # type: ignore[list-item]
            count += more
        after = os.fstat(fd)
        if (count, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise OSError("the file changed while it was read")
        if drop_pages:
            with suppress(OSError):
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return data, after
    finally:
        os.close(fd)


def _hash(path: str) -> int:
    return xxh3_64_intdigest(os.fsencode(path))
