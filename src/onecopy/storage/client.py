"""Requests through fsspec, which notice a dead server and never show credentials in an error.

No connection is kept here: fsspec has one for each process, or each thread where a protocol needs that.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Mapping
from concurrent.futures import wait
from datetime import datetime
from typing import Any
from urllib.parse import unquote

import numpy as np

from onecopy.errors import OnecopyError, UnsupportedError
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.log import MAX_RECORD_BYTES
from onecopy.storage.base import MISSING, Entry, FileInfo, check_size, make_stamp
from onecopy.storage.urls import Url

REQUESTS_IN_FLIGHT = 64
PATIENCE_SECONDS = 7.0
_SLOWEST_BYTES_PER_SECOND = 10_000
# Composing botocore's own user agent, and checking our arguments, would take a seventh of a request's time.
_S3_SETTINGS = {
    "max_pool_connections": 2 * REQUESTS_IN_FLIGHT,
    "user_agent": "onecopy",
    "parameter_validation": False,
}
# What the file systems call a version of a file, the most telling first.
_VERSION_FIELDS = (
    *("ETag", "etag", "md5Hash", "blob_id", "CRC"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "modify", "updated", "created"),
)


def stat(url: Url) -> FileInfo:
    details = _request(url, "info")
    if details["type"] == "directory":
        raise IsADirectoryError(f"{url} is a folder")
    return _file_info(details)


def scan(url: Url) -> list[Entry]:
    own_path = _connect(url)[1].strip("/")
    entries = {}
    for details in _request(url, "ls", detail=True):
        path = details["name"].strip("/")
        if path != own_path:  # Some tools mark a folder in a bucket with an empty object.
            name = path.rpartition("/")[2]
            name = unquote(name) if url.is_http else name
            info = MISSING if details["size"] is None else _file_info(details)
            entries[name] = Entry(name, details["type"] == "directory", info)
    return list(entries.values())


def read(url: Url, listed: FileInfo | None) -> tuple[Bytes, FileInfo]:
    size, stamp, *_ = stat(url) if listed is None or listed == MISSING else listed
    check_size(size)
    # A range spares some libraries a request for the size. The extra byte shows that a file has grown.
    data = read_range(url, 0, (MAX_RECORD_BYTES if size < 0 else size) + 1) if size else b""
    check_size(len(data))
    info = FileInfo(len(data), stamp) if size in (-1, len(data)) else stat(url)
    return np.frombuffer(data, np.uint8), info


def read_range(url: Url, offset: int, count: int) -> bytes:
    seconds = 4 * PATIENCE_SECONDS + count / _SLOWEST_BYTES_PER_SECOND
    return bytes(_request(url, "cat_file", seconds, start=offset, end=offset + count))


def call(url: Url, method: str, **arguments: Any) -> Any:
    """Call any method of the URL's file system, with the URL's path first."""
    return _request(url, method, **arguments)


def _file_info(details: Mapping[str, Any]) -> FileInfo:
    size = -1 if details["size"] is None else int(details["size"])
    version = next((details[field] for field in _VERSION_FIELDS if details.get(field)), None)
    return FileInfo(size, make_stamp(size, version.timestamp() if isinstance(version, datetime) else version))


def _connect(url: Url) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it."""
    import fsspec

    # A cached listing would hide new files, and be a private copy in each process.
    text, options = url.secret, {"use_listings_cache": False, **url.options.values}
    if is_s3 := text.startswith(("s3://", "s3a://")):
        key, secret, text = url.split_user()
        if key:
            options.update(key=key, secret=secret)
        settings = {**fsspec.config.conf.get("s3", {}), **options}.get("config_kwargs", {})
        options["config_kwargs"] = {**_S3_SETTINGS, **settings}
    try:
        if is_s3:  # A key may hold "::", which `url_to_fs` takes for a chain of URLs.
            return fsspec.filesystem("s3", **options), text.partition("://")[2].rstrip("/")
        return fsspec.url_to_fs(text, **options)  # type: ignore[no-any-return]
    except (ImportError, ValueError) as error:
        raise UnsupportedError(
            f"cannot open {url}: {url.redact(str(error)).rstrip('.')}.",
            remedy="Check the URL, and install fsspec's package for it. For S3: pip install 'onecopy[s3]'",
        ) from None
    except Exception as error:
        raise _redacted(url, error) from None


def _request(url: Url, method: str, seconds: float = math.inf, **arguments: object) -> Any:
    """Call a file system's method. It may take up to `seconds`, while the server answers other requests."""
    system, path = _connect(url)
    try:
        if not system.async_impl:  # FTP and the like, which have timeouts of their own.
            return getattr(system, method)(path, **arguments)
        # fsspec's coroutines have the names of its methods, after an underscore.
        answer = asyncio.run_coroutine_threadsafe(
            getattr(system, f"_{method}")(path, **arguments), system.loop
        )
        started = time.monotonic()
        try:
            while not wait([answer], PATIENCE_SECONDS).done:
                ping = asyncio.run_coroutine_threadsafe(system._info(path), system.loop)
                alive = wait([ping, answer], PATIENCE_SECONDS, "FIRST_COMPLETED").done
                ping.cancel()
                if not answer.done() and (not alive or time.monotonic() - started > seconds):
                    raise TimeoutError(f"the server has not answered for {time.monotonic() - started:.0f} s")
            return answer.result()
        finally:
            answer.cancel()
    except (OnecopyError, MemoryError):
        raise
    except Exception as error:
        raise _redacted(url, error) from None


def _redacted(url: Url, error: Exception) -> OSError:
    """Turn a library's error, which may be of any class and quote the URL, into a plain `OSError`."""
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, OSError):
        error = error.__cause__  # fsspec reports a web server that cannot be reached as a missing file.
    for kind in (FileNotFoundError, PermissionError, TimeoutError):
        if isinstance(error, kind):
            return kind(url.redact(str(error)))
    return OSError(f"{type(error).__name__}: {url.redact(str(error))}")
