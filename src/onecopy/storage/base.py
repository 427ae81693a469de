"""The interface of every kind of storage, and the listing that they share.

A path is relative to the storage's root, or is absolute or a URL. A fault of one file raises `OSError`.
A fault of the storage as a whole raises `StorageError`.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onecopy.identity.files import exact_stamp
from onecopy.memory.libc import Bytes
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.log import MAX_RECORD_BYTES
from onecopy.storage.options import NO_OPTIONS
from onecopy.storage.urls import Url, is_url
from onecopy.system.threads import READS_IN_FLIGHT, map_io

T = TypeVar("T")
R = TypeVar("R")

_STATS_PER_TASK = 8


class FileInfo(NamedTuple):
    size: int  # -1 where it is not known
    stamp: int  # 63 bits that change when the file does: of a local one, its size or time
    changed: int = 0  # a local file's ctime
    is_link: bool = False  # whether it can be written under another name

    @property
    def exact(self) -> int:
        """The stamp for a record. It also changes if a file is replaced with its size and time kept."""
        return exact_stamp(self.stamp, self.changed)

    def has_stamp(self, stored: int) -> bool:
        """Earlier releases stored `stamp`."""
        return stored in (self.exact, self.stamp)


MISSING = FileInfo(-1, 0)


class Entry(NamedTuple):
    """One name in a folder."""

    name: str
    is_folder: bool = False
    info: FileInfo = MISSING  # where the listing gives it for free
    usable: bool = True


class Storage(ABC):
    """Files below one root. It may be pickled, and used from any thread or forked process."""

    root: str  # as the user gave it, without credentials
    name: str  # the same from any working directory and through any link
    stamp = 0  # of the archive, where the storage goes on showing the version that it opened
    local = False  # whether `open` can read the files
    random_access = True  # whether `read` works outside `sequential_access`
    reads_in_flight = READS_IN_FLIGHT
    options = NO_OPTIONS  # for the paths that are URLs
    opened_at: float | None = None  # No listing from before this `time.monotonic` may answer for a URL.

    @abstractmethod
    def folders(self) -> list[str]:
        """Return the names of the folders in the root, sorted."""

    @abstractmethod
    def stat(self, path: str) -> FileInfo: ...

    @abstractmethod
    def read(
        self, path: str, listed: FileInfo | None = None, *, drop_pages: bool = False
    ) -> tuple[Bytes, FileInfo]:
        """Read a whole file.

        `listed` is what a listing said of it, which saves a request to a server. With `drop_pages`, the
        page cache keeps no copy.
        """

    @abstractmethod
    def full_path(self, path: str) -> str:
        """Name a file for a message or a key, without credentials."""

    @abstractmethod
    def _scan(self, folder: str) -> Iterable[Entry]:
        """List one folder, in any order."""

    def read_order(self, paths: Sequence[str]) -> NDArray[np.intp]:
        """Return the positions of `paths`, in the order in which they are read fastest."""
        return np.arange(len(paths))

    def size_hint(self, path: str) -> int:
        """Return a file's size if that costs no request to a server, or else 0."""
        return 0 if is_url(self._below_root(path)) else max(0, self._stat_or_missing(path).size)

    def sequential_access(self) -> AbstractContextManager[object]:
        """Enter this to choose and read the next file of `read_order`. A stream admits one thread at once."""
        return nullcontext()

    def stat_many(self, paths: Iterable[str]) -> Iterator[FileInfo]:
        """Like `stat`, with many requests in flight, and `MISSING` for a file that fails."""
        return map_in_tasks(self._stat_or_missing, paths)

    def list_files(
        self,
        folders: Iterable[str],
        extensions: tuple[str, ...] | None,
        skipped: list[str],
        *,
        stat: bool = True,
    ) -> Iterator[tuple[str, str, FileInfo]]:
        """Yield (folder, path, info) for the files at any depth in `folders`, in torchvision's order.

        What is hidden, unreadable or a loop of links is added to `skipped`. Without `stat`, an info may be
        `MISSING`.
        """
        found: list[tuple[str, str, _Contents]] = []
        level = [(name, name) for name in folders]
        while level:
            below = []
            scans = map_io(lambda item: self._contents(item[1], extensions), level)
            for (top, folder), contents in zip(level, scans, strict=True):
                found.append((top, folder, contents))
                below += [(top, path) for path in contents.folders]
                skipped += [os.path.join(self.root, path) for path in contents.skipped]
            level = below
        skipped.sort()
        found.sort(key=lambda item: item[:2])
        files = (
            (top, f"{folder}/{name}", FileInfo(size, stamp))
            for top, folder, contents in found
            for name, size, stamp in zip(contents.files.split("\0"), contents.sizes, contents.stamps)
        )
        return map_in_tasks(self._with_info, files) if stat else files

    def _contents(self, folder: str, extensions: tuple[str, ...] | None) -> _Contents:
        files, folders, skipped = [], [], []
        try:
            for entry in self._scan(folder):
                if entry.is_folder or extensions is None or entry.name.lower().endswith(extensions):
                    if is_hidden(entry.name) or not entry.usable:
                        skipped.append(f"{folder}/{entry.name}")
                    elif entry.is_folder:
                        folders.append(f"{folder}/{entry.name}")
                    else:
                        files.append(entry)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:
            files, folders, skipped = [], [], [folder]
        files.sort()
        sizes, stamps = (array("q", [entry.info[field] for entry in files]) for field in range(2))
        return _Contents("\0".join(entry.name for entry in files), sizes, stamps, folders, skipped)

    def _with_info(self, file: tuple[str, str, FileInfo]) -> tuple[str, str, FileInfo]:
        folder, path, info = file
        return (folder, path, self._stat_or_missing(path)) if info == MISSING else file

    def _stat_or_missing(self, path: str) -> FileInfo:
        try:
            return self.stat(path)
        except OSError:  # It is reported when the file is read.
            return MISSING

    def _own_url(self, path: str) -> Url:
        """Return a path that is a URL. A remote root's options never go to another protocol or web server."""
        url, root = Url(path), Url(self.root)
        is_meant = url.origin == root.origin if root.is_http else url.protocol == root.protocol
        return Url(path, self.options) if is_meant or not is_url(self.root) else url

    def _below_root(self, path: str) -> str:
        """Take the root off a path that starts with it."""
        for root in (self.name, self.root):
            if path.startswith(prefix := os.path.join(root, "")):
                return path[len(prefix) :]
        return path


class _Contents(NamedTuple):
    files: str  # The names are joined, since millions of small strings would stay in the heap for good.
    sizes: Sequence[int]
    stamps: Sequence[int]
    folders: list[str]
    skipped: list[str]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def make_stamp(*facts: object) -> int:
    return xxh3_64_intdigest(" ".join(map(str, facts)).encode()) >> 1


def check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise OSError(f"the file has {format_size(size)}; the limit is {format_size(MAX_RECORD_BYTES)}")


def map_in_tasks(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    source = iter(items)
    tasks = iter(lambda: list(islice(source, _STATS_PER_TASK)), [])
    return chain.from_iterable(map_io(lambda task: [function(item) for item in task], tasks))
