"""A file or folder on any of fsspec's file systems. Subclasses do better where fsspec hides too much."""

from __future__ import annotations

import asyncio
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from onecopy.storage.base import MISSING, Entry, FileInfo, make_stamp
from onecopy.storage.protocols import patience
from onecopy.storage.protocols.patience import Progress
from onecopy.storage.urls import Url

REQUESTS_IN_FLIGHT = 64
_SLOWEST_BYTES_PER_SECOND = 10_000
# What the file systems call a version of a file, the most telling first.
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "updated", "created"),
)

Details = Mapping[str, Any]  # what fsspec's `info` gives


class Part(NamedTuple):
    """Bytes of a file, with what the same answer said of the whole."""

    data: bytes
    size: int = -1
    version: object = None


class Resource:
    """It keeps no connection: fsspec has one for each process, or each thread where a protocol needs that."""

    def __init__(self, url: Url) -> None:
        self.url = url
        self.system, self.path = self._connect()

    def details(self, since: float | None) -> Details:
        """Describe it. A listing made at `since` or later may answer, where that saves a request."""
        return self.call("info")  # type: ignore[no-any-return]

    def entries(self) -> Iterable[Entry]:
        return entries_of(self.call("ls", detail=True), self.path)

    def read(self, offset: int, count: int, *, is_whole: bool) -> Part:
        """Read up to `count` bytes. Unless the file is wanted whole, its server must serve ranges."""
        from fsspec import AbstractFileSystem

        # The plain `cat_file` opens a file object, which would fetch megabytes beyond the range.
        is_buffered = not self.system.async_impl and type(self.system).cat_file is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if is_buffered else {}
        seconds = count / _SLOWEST_BYTES_PER_SECOND
        return Part(bytes(self.call("cat_file", seconds, start=offset, end=offset + count, **options)))

    def call(self, method: str, unseen_seconds: float = math.inf, /, **arguments: object) -> Any:
        # fsspec's coroutines have the names of its methods, after an underscore.
        function = getattr(self.system, f"_{method}" if self.system.async_impl else method)
        return self._request(lambda _: function(self.path, **arguments), unseen_seconds)

    def _connect(self) -> tuple[Any, str]:
        """Return the file system, and the path in it."""
        import fsspec

        return fsspec.url_to_fs(self.url.secret, **self._options())  # type: ignore[no-any-return]

    def _options(self, **defaults: Mapping[str, object]) -> dict[str, Any]:
        """Return the user's options. Each of `defaults` is a dict among them, to which the user's adds."""
        import fsspec

        options = self.url.options.for_protocol(self.url.protocol, in_chain=self.url.is_chain)
        if defaults:
            options = fsspec.config.apply_config(fsspec.get_filesystem_class(self.url.protocol), options)
        merged = {name: {**values, **(options.get(name) or {})} for name, values in defaults.items()}
        # A cached listing would hide new files, and be a private copy in each process.
        return {"use_listings_cache": False, **options, **merged}

    def _request(self, work: Callable[[Progress], Any], unseen_seconds: float = 0.0) -> Any:
        def start(progress: Progress) -> Future[Any]:
            return self._start(partial(work, progress))

        return patience.request(self.url, start, partial(self._start, self._ping), unseen_seconds)

    def _start(self, work: Callable[[], Any]) -> Future[Any]:
        if self.system.async_impl:
            return asyncio.run_coroutine_threadsafe(work(), self.system.loop)
        done: Future[Any] = Future()
        settle(done, work)  # FTP and the like have timeouts of their own.
        return done

    def _ping(self) -> Any:
        return self.system._info(self.path)


def settle(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


def file_info(details: Details) -> FileInfo:
    size = -1 if details["size"] is None else int(details["size"])
    version = next((details[field] for field in _VERSION_FIELDS if details.get(field)), None)
    return FileInfo(size, make_stamp(size, version.timestamp() if isinstance(version, datetime) else version))


def entries_of(listing: Iterable[Details], folder: str) -> Iterable[Entry]:
    entries = {}
    for details in listing:
        path = details["name"].strip("/")
        if path != folder.strip("/"):  # Some tools mark a folder in a bucket with an empty object.
            name = path.rpartition("/")[2]
            info = MISSING if details["size"] is None else file_info(details)
            entries[name] = Entry(name, details["type"] == "directory", info)
    return entries.values()


def proxy_settings() -> dict[str, object]:
    """Make aiohttp follow the proxy variables, if one is set: looking for them slows each request."""
    names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
    return {"trust_env": True} if any(map(os.environ.get, names)) else {}
