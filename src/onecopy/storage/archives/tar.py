"""Tar files. They have no table of contents, so listing one reads it from front to back."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from onecopy.errors import StorageError
from onecopy.memory.libc import Bytes
from onecopy.memory.segments.placement import Placement
from onecopy.storage.archives.archive import LINK, Archive, damaged
from onecopy.storage.archives.index import FOLDER, Member, Members
from onecopy.storage.archives.source import ArchiveFile, StreamingReader
from onecopy.storage.base import make_stamp

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_HEADER_BYTES = tarfile.BLOCKSIZE
_INCREMENTAL_FOLDER = b"D"
_LONGEST_HEADER_BYTES = 1 << 20  # with a long name or extended attributes
_STREAM_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError)


class Tar(Archive):
    @staticmethod
    def _list_members(file: ArchiveFile) -> Members:
        try:
            with closing(_Stream(file)) as stream:
                archive = tarfile.TarFile(fileobj=stream, encoding="utf-8")  # type: ignore[arg-type]
                while entry := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]
                    header = stream.last_read
                    if header[257:265] == tarfile.GNU_MAGIC:  # tarfile takes its times for a name's start.
                        entry.name = entry.name.removeprefix(header[345:356].decode("latin-1") + "/")
                    if entry.isdir() or entry.type == _INCREMENTAL_FOLDER:
                        yield entry.name, FOLDER
                    elif not entry.isfile() or entry.issparse():
                        yield entry.name, LINK
                    elif not 0 <= entry.size < 1 << 63:
                        raise tarfile.ReadError(f"{entry.name!r} has no valid size")
                    else:
                        # A member's own time is in whole seconds, and reproducible archives set it to 0.
                        stamp = make_stamp(file.info.stamp, entry.offset_data)
                        offset, checksum = entry.offset_data - _HEADER_BYTES, zlib.crc32(header)
                        yield entry.name, Member(entry.size, stamp, offset, checksum)
                if stream.last_read != bytes(_HEADER_BYTES):  # tarfile takes a bad header for the end.
                    raise tarfile.ReadError("it has no end marker")
                stream.check_to_end()
        except _STREAM_ERRORS as error:
            raise damaged(file, error) from error

    def _read_member(self, member: Member, drop_pages: bool) -> Bytes:
        record = self._read_record(member.offset, _HEADER_BYTES + member.size, drop_pages)
        header, data = record[:_HEADER_BYTES], record[_HEADER_BYTES:]
        if len(data) != member.size or zlib.crc32(header.data) != member.checksum:
            raise self._file.changed()
        return data

    def _read_record(self, offset: int, count: int, drop_pages: bool) -> Bytes:
        return self._file.read(offset, count, drop_pages=drop_pages)


class CompressedTar(Tar):
    """A tar in one compressed stream, where reaching a member means decompressing all before it."""

    random_access = False

    def __init__(self, root: str, file: ArchiveFile, inner: str, placement: Placement) -> None:
        super().__init__(root, file, inner, placement)
        self._cursors: dict[int, _Cursor] = {}  # by process

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_cursors": {}}

    @contextmanager
    def sequential_access(self) -> Iterator[None]:
        cursor = self._own_cursor()
        with cursor.lock:
            cursor.thread = threading.get_ident()
            try:
                yield
            finally:
                cursor.thread = None

    def _own_cursor(self) -> _Cursor:
        return self._cursors.setdefault(os.getpid(), _Cursor())

    def _read_record(self, offset: int, count: int, drop_pages: bool) -> Bytes:
        cursor = self._own_cursor()
        if cursor.thread != threading.get_ident():
            raise StorageError(
                f"{self._file.name!r} is a compressed tar, which can only be warmed: it cannot be read one "
                "sample at a time.",
                remedy="Call onecopy.warm(dataset) first, with room for every sample, or use a plain tar or "
                "a zip.",
            )
        cursor.stream = cursor.stream or _Stream(self._file)
        try:
            cursor.stream.seek(offset)
            return np.frombuffer(cursor.stream.plain.read(count), np.uint8)
        except _STREAM_ERRORS as error:
            cursor.stream = None
            raise damaged(self._file, error) from error


class _Cursor:
    """How far this process has decompressed an archive, and which thread may go on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.stream: _Stream | None = None


class _Stream:
    """A tar's decompressed bytes, as the file object that `tarfile` reads headers from."""

    def __init__(self, file: ArchiveFile) -> None:
        self._raw = io.BufferedReader(StreamingReader(file))
        self._decompressor = decompressor_for(self._raw.peek())
        self.plain: io.BufferedIOBase = self._decompressor(self._raw) if self._decompressor else self._raw
        self.seek, self.tell, self.close = self.plain.seek, self.plain.tell, self._raw.close
        self.last_read = b""

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _LONGEST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header claims {count:,} bytes")
        self.last_read = self.plain.read(count)
        return self.last_read

    def check_to_end(self) -> None:
        """Let a decompressor compare its checksum, which follows the last member."""
        if self._decompressor:
            self.plain.seek(0, os.SEEK_END)


def decompressor_for(start: bytes) -> Callable[[Any], Any] | None:
    return next((opener for magic, opener in DECOMPRESSORS.items() if start.startswith(magic)), None)
