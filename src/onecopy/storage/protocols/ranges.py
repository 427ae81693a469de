"""HTTP's requests for a range, and their answers, whichever library carries them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from onecopy.errors import StorageError
from onecopy.storage.protocols.base import Part
from onecopy.storage.protocols.faults import StatusError
from onecopy.storage.protocols.patience import Progress
from onecopy.storage.urls import Url

UNCOMPRESSED = {"Accept-Encoding": "identity"}  # Sizes and offsets must be those of the file.
PAST_THE_END = 416
_PARTIAL = 206


class RangeRequest:
    """One try. Send `headers`, call `begin` with the answer's head, and `add` chunks while `wants_more`."""

    def __init__(self, url: Url, offset: int, count: int, is_whole: bool, progress: Progress) -> None:
        self.headers = {"Range": f"bytes={offset}-{offset + count - 1}", **UNCOMPRESSED}
        self._url, self._offset, self._count, self._is_whole = url, offset, count, is_whole
        self._progress = progress
        self._chunks: list[bytes] = []
        self._missing = count + 1  # Reading on to the end of the body keeps the connection for reuse.
        self._size = -1
        self._version: str | None = None

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Refuse a wrong answer before its body is downloaded."""
        self._progress()
        if status == PAST_THE_END:
            self._missing = 0
            return
        check_status(status, headers)
        self._version = headers.get("etag") or headers.get("last-modified")
        if status != _PARTIAL:
            self._size = content_size(headers)
            if self._offset or not (self._is_whole or 0 <= self._size <= self._count):
                raise no_ranges(self._url)
        elif sent := re.fullmatch(r"bytes[ =](\d+)-\d+/(\d+|\*)", headers.get("content-range", "")):
            if int(sent[1]) != self._offset:
                raise no_ranges(self._url)
            self._size = int(sent[2]) if sent[2] != "*" and not _is_compressed(headers) else -1

    @property
    def wants_more(self) -> bool:
        return self._missing > 0

    def add(self, chunk: bytes) -> None:
        self._progress()
        self._chunks.append(chunk)
        self._missing -= len(chunk)

    def part(self) -> Part:
        return Part(b"".join(self._chunks), self._size, self._version)


def check_status(status: int, headers: Mapping[str, str]) -> None:
    if status >= 300:  # A redirection that was not followed has a body too, which is not the file.
        raise StatusError(status, headers)


def content_size(headers: Mapping[str, str]) -> int:
    length = headers.get("content-length", "")
    return int(length) if length.isdecimal() and not _is_compressed(headers) else -1


def no_ranges(url: Url) -> StorageError:
    return StorageError(f"the server of {url} does not send parts of a file.", remedy="Download it first.")


def _is_compressed(headers: Mapping[str, str]) -> bool:
    return headers.get("content-encoding", "") not in ("", "identity")
