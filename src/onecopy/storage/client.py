"""Files at URLs. A fault raises a built-in `OSError` that shows no credentials.

Only "not found" is a `FileNotFoundError`. A server that is dead or busy for good gives one of `OUTAGES`.
"""

from __future__ import annotations

import time
from typing import Any

import numpy as np

from onecopy.errors import StorageError, UnsupportedError
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.log import MAX_RECORD_BYTES
from onecopy.storage.base import MISSING, Entry, FileInfo, check_size, make_stamp
from onecopy.storage.protocols.base import REQUESTS_IN_FLIGHT as REQUESTS_IN_FLIGHT
from onecopy.storage.protocols.base import Part, Resource, file_info
from onecopy.storage.protocols.buckets import GoogleResource, S3Resource
from onecopy.storage.protocols.faults import Fault
from onecopy.storage.protocols.hub import HubResource
from onecopy.storage.protocols.ranges import no_ranges
from onecopy.storage.protocols.recent import RecentAnswers
from onecopy.storage.protocols.web import WebResource
from onecopy.storage.urls import Url

OUTAGES = (TimeoutError, ConnectionError)

_PACKAGES = {"http": "aiohttp", "https": "aiohttp", "s3": "'onecopy[s3]'", "gs": "gcsfs"}
_KINDS: dict[str, type[Resource]] = {
    **dict.fromkeys(("http", "https"), WebResource),
    **dict.fromkeys(("s3", "s3a"), S3Resource),
    **dict.fromkeys(("gs", "gcs"), GoogleResource),
    "hf": HubResource,
}

_versions = RecentAnswers[FileInfo]()


def stat(url: Url, since: float | None = None) -> FileInfo:
    """Where that saves a request, a listing may answer that is no older than the `time.monotonic` `since`."""
    details = _resource(url).details(since)
    if details["type"] == "directory":
        raise IsADirectoryError(f"{url} is a folder")
    return file_info(details)


def scan(url: Url) -> list[Entry]:
    return list(_resource(url).entries())


def read(url: Url, listed: FileInfo | None, since: float | None = None) -> tuple[Bytes, FileInfo]:
    """Read a whole file. `listed` is what a listing said of it, and `since` is as for `stat`."""
    size, stamp, *_ = stat(url, since) if listed is None or listed == MISSING else listed
    check_size(size)
    # A range spares some libraries a request for the size. The extra byte shows that a file has grown.
    count = (MAX_RECORD_BYTES if size < 0 else size) + 1
    part = _fetch(url, 0, count, is_whole=True) if size else Part(b"")
    check_size(len(part.data))
    if size in (-1, len(part.data)):
        return np.frombuffer(part.data, np.uint8), FileInfo(len(part.data), stamp)
    now = stat(url, time.monotonic())
    if len(part.data) > size:  # We may have only its start.
        check_size(now.size)
        return read(url, now._replace(size=-1))
    return np.frombuffer(part.data, np.uint8), now


def read_range(url: Url, offset: int, count: int, opened: FileInfo) -> bytes:
    """Read bytes that lie within the version `opened` of a file, or raise `StorageError` if that is gone."""
    if opened.size < 0:
        raise no_ranges(url)
    if not count:
        return b""
    part = _fetch(url, offset, count, is_whole=False)
    if part.size not in (-1, opened.size) or len(part.data) < count or not _is_of(opened, part, url):
        raise StorageError(
            f"{str(url)!r} has changed since it was opened.",
            remedy="Construct the dataset, or open it, again.",
        )
    if len(part.data) > count:
        raise no_ranges(url)
    return part.data


def call(url: Url, method: str, **arguments: Any) -> Any:
    """Call any method of the URL's file system, with the URL's path first."""
    return _resource(url).call(method, **arguments)


def _is_of(opened: FileInfo, part: Part, url: Url) -> bool:
    """Where an answer does not name the version, a look at the file after the read proves it."""
    if opened.stamp in (make_stamp(opened.size, part.version), make_stamp(opened.size, None)):
        return True
    ended = time.monotonic()
    return _versions.get((url.secret, url.options), ended, lambda: stat(url, ended)) == opened


def _fetch(url: Url, offset: int, count: int, *, is_whole: bool) -> Part:
    """A server may send less than was asked for. Then ask for the rest."""
    resource = _resource(url)
    parts = [resource.read(offset, count, is_whole=is_whole)]
    done, end = offset + len(parts[0].data), min(offset + count, parts[0].size)
    while done < end and parts[-1].data and parts[-1][1:] == parts[0][1:]:
        parts.append(resource.read(done, end - done, is_whole=False))
        done += len(parts[-1].data)
    if parts[-1][1:] != parts[0][1:]:
        raise OSError("the file changed while it was read")
    return parts[0]._replace(data=b"".join(part.data for part in parts))


def _resource(url: Url) -> Resource:
    try:
        return (Resource if url.is_chain else _KINDS.get(url.protocol, Resource))(url)
    except (ImportError, ValueError) as error:
        package = _PACKAGES.get(url.protocol) if isinstance(error, ImportError) else None
        raise UnsupportedError(
            f"cannot open {url}: {url.redact(str(error)).rstrip('.')}.",
            remedy=f"Run: pip install {package}"
            if package
            else "Check the URL, and install fsspec's package for it.",
        ) from None
    except Exception as error:
        raise Fault.of(error).as_error(url) from None
