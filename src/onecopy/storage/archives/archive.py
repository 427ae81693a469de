"""A folder inside an archive, whatever the archive's format."""

from __future__ import annotations

import posixpath
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import MissingError, StorageError, UnsupportedError, warn
from onecopy.memory.libc import Bytes
from onecopy.memory.segments.placement import Placement
from onecopy.storage import client
from onecopy.storage.archives.index import FOLDER, ArchiveIndex, Member, Members
from onecopy.storage.archives.source import ArchiveFile
from onecopy.storage.base import Entry, FileInfo, Storage, check_size
from onecopy.storage.urls import is_url, without_credentials

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")

# Takes a member's path below the root, and a function that reads it.
OnListed = Callable[["Archive", str, Callable[[], tuple[Bytes, FileInfo]]], None]


class Archive(Storage):
    def __init__(
        self,
        root: str,
        file: ArchiveFile,
        inner: str,
        placement: Placement,
        on_listed: OnListed | None = None,
    ) -> None:
        self.root = root
        self.name = f"{file.name}/{inner}" if inner else file.name
        self.reads_in_flight = file.reads_in_flight
        self._file = file
        self._inner = inner
        self._placement = placement
        self.nbytes, self.stamp = file.info[:2]
        self._index: ArchiveIndex | None = self._obtain_index(partial(self._list, on_listed))
        self.index.skipped.warn(f"skipped members of {file.name!r}")
        self._check_inner()

    @staticmethod
    @abstractmethod
    def _list_members(file: ArchiveFile) -> Members: ...

    @abstractmethod
    def _read_member(self, member: Member, drop_pages: bool) -> Bytes: ...

    @abstractmethod
    def _start_of(self, member: Member) -> int | None: ...

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_index": None}  # The receiver finds it by its key.

    @property
    def index(self) -> ArchiveIndex:
        if self._index is None:
            self._index = self._obtain_index(self._list_members)
        return self._index

    def folders(self) -> list[str]:
        folders, nested = [], None
        for name, member in self.index.entries(self._inner):
            if member.is_folder:
                folders.append(name)
            elif name.lower().endswith(SUFFIXES):
                nested = nested or name
        if nested and not folders:
            raise self._nested(nested)
        return sorted(folders)

    def stat(self, path: str) -> FileInfo:
        path = self._below_root(path)
        return (
            client.stat(self._own_url(path), self.opened_at)
            if is_url(path)
            else FileInfo(*self._member(path)[:2])
        )

    def read(
        self, path: str, listed: FileInfo | None = None, *, drop_pages: bool = False
    ) -> tuple[Bytes, FileInfo]:
        path = self._below_root(path)
        if is_url(path):
            return client.read(self._own_url(path), listed, self.opened_at)
        return self._read(self._member(path), drop_pages)

    def extent(self, path: str) -> tuple[int, int] | None:
        """Return a member's offset and length in the archive, or None if it is to be `read` whole."""
        member = self._member(path)
        return None if (start := self._start_of(member)) is None else (start, member.size)

    def full_path(self, path: str) -> str:
        path = self._below_root(path)
        return without_credentials(path) if is_url(path) else f"{self._file.name}/{self._inside(path)}"

    def read_order(self, paths: Sequence[str]) -> NDArray[np.intp]:
        members = (self.index.find(self._inside(self._below_root(path))) or FOLDER for path in paths)
        return np.fromiter((member.offset for member in members), np.int64, len(paths)).argsort(kind="stable")

    def _obtain_index(self, list_members: Callable[[ArchiveFile], Members]) -> ArchiveIndex:
        return ArchiveIndex(self._file, list_members, self._placement, is_compressed=not self.random_access)

    def _list(self, on_listed: OnListed | None, file: ArchiveFile) -> Members:
        prefix = posixpath.join(self._inner, "")
        for name, member in self._list_members(file):
            yield name, member
            path = name.removeprefix("./")
            is_file = isinstance(member, Member) and not member.is_folder
            if (
                on_listed
                and is_file
                and path.startswith(prefix)
                and self._inside(path[len(prefix) :]) == path
            ):
                on_listed(self, path[len(prefix) :], partial(self._read, member, True))  # type: ignore[arg-type]

    def _read(self, member: Member, drop_pages: bool) -> tuple[Bytes, FileInfo]:
        check_size(max(member.size, member.stored_size))
        return self._read_member(member, drop_pages), FileInfo(member.size, member.stamp)

    def _scan(self, folder: str) -> Iterator[Entry]:
        for name, member in self.index.entries(self._inside(folder)):
            if not member.is_folder and name.lower().endswith(SUFFIXES):
                warn(f"skipped the archives inside {self._file.name!r}. Unpack it to read them.")
            else:
                yield Entry(name, member.is_folder, FileInfo(member.size, member.stamp))

    def _inside(self, path: str) -> str:
        return posixpath.normpath(f"/{self._inner}/{path}").lstrip("/")

    def _member(self, path: str) -> Member:
        member = self.index.find(self._inside(path))
        if member is None or member.is_folder:
            raise FileNotFoundError(f"the archive has no file {self._inside(path)!r}")
        return member

    def _check_inner(self) -> None:
        folder = ""
        for step in filter(None, self._inner.split("/")):
            member = self.index.find(posixpath.join(folder, step))
            if member is not None and not member.is_folder and step.lower().endswith(SUFFIXES):
                raise self._nested(step)
            if member is None or not member.is_folder:
                found = [name for name, entry in self.index.entries(folder) if entry.is_folder]
                raise MissingError(
                    f"{posixpath.join(self._file.name, folder)!r} has no folder {step!r}.",
                    remedy=f"Its folders are: {', '.join(map(repr, found[:10])) or 'none'}.",
                )
            folder = posixpath.join(folder, step)

    def _nested(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._file.name!r} holds the archive {name!r}, and a nested archive cannot be read in place.",
            remedy="Unpack the outer one.",
        )


def damaged(file: ArchiveFile, cause: object) -> StorageError:
    return StorageError(
        f"the archive {file.name!r} is cut short or damaged: {cause}.", remedy="Copy or download it again."
    )
