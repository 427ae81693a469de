"""The files of some shards, each in the version that it had when they were first looked at."""

from __future__ import annotations

import os
from typing import NamedTuple

from onecopy.errors import MissingError, StorageError
from onecopy.storage import client
from onecopy.storage.archives.source import ArchiveFile, LocalFile, RemoteFile
from onecopy.storage.base import FileInfo
from onecopy.storage.folder import stat_file
from onecopy.storage.remote import reaching
from onecopy.storage.shards.patterns import Place
from onecopy.storage.urls import Url, is_url
from onecopy.system.threads import map_io

_MOST_OPEN = 128


class Shard(NamedTuple):
    place: Place  # a real path, or a URL
    name: str  # without credentials
    info: FileInfo

    @classmethod
    def at(cls, place: Place) -> Shard:
        if isinstance(place, Url):
            with reaching(place):
                return cls(place, str(place), client.stat(place))
        path = os.path.realpath(place)
        try:
            info = stat_file(path)
        except (FileNotFoundError, NotADirectoryError):
            raise MissingError(f"the shard {place!r} does not exist.", remedy="Check the pattern.") from None
        except OSError as error:
            raise StorageError(f"cannot open the shard {place!r}: {error.strerror}.") from error
        if not os.path.isfile(path):
            raise MissingError(f"the shard {place!r} is not a regular file.", remedy="Check the pattern.")
        return cls(path, path, info)

    def open(self) -> ArchiveFile:
        if isinstance(self.place, Url):
            return RemoteFile(self.place, self.info)
        file = LocalFile(self.place, FileInfo(self.info.size, self.info.stamp))
        file.descriptor()  # Now, or each of the threads that read it would open it.
        return file


class ShardFiles:
    """It may be pickled, and used from any thread or forked process."""

    def __init__(self, places: list[Place]) -> None:
        self.shards = list(map_io(Shard.at, places))
        names = [shard.name.rpartition("/")[0] + "/" for shard in self.shards]
        folder = os.path.commonprefix(names).rpartition("/")[0]  # noqa: RUF071 (cut back to a whole name)
        self.folder = folder if is_url(folder) or folder.startswith("/") else "several places"
        self.has_urls = any(isinstance(place, Url) for place in places)
        self._open: dict[int, ArchiveFile] = {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_open": {}}

    def file(self, number: int) -> ArchiveFile:
        """Return a shard that stays open for a while: on some mounts an open drops the cached pages."""
        if (file := self._open.get(number)) is None:
            if len(self._open) >= _MOST_OPEN:
                self._open = {}
            file = self._open.setdefault(number, self.shards[number].open())
        return file

    def close(self) -> None:
        self._open = {}
