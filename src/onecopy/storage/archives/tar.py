"""Tar files. They have no table of contents, so listing one reads it from front to back."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from onecopy.errors import OnecopyError, StorageError, UnsupportedError
from onecopy.memory.libc import Bytes
from onecopy.memory.segments.placement import Placement
from onecopy.storage.archives import tar_headers
from onecopy.storage.archives.archive import Archive, damaged
from onecopy.storage.archives.index import FOLDER, Member, Members
from onecopy.storage.archives.source import ArchiveFile, SeekableReader, StreamingReader
from onecopy.storage.archives.tar_headers import BLOCK_BYTES, TarError, walk
from onecopy.storage.base import make_stamp

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}
_ZSTD = b"\x28\xb5\x2f\xfd"
_TAR_MAGIC = slice(257, 262)
_STREAM_ERRORS = (TarError, EOFError, OSError, zlib.error, lzma.LZMAError)


class Tar(Archive):
    @staticmethod
    def _list_members(file: ArchiveFile) -> Members:
        with reading_tar(StreamingReader(file)) as stream:
            for entry in walk(stream):
                if entry.kind == tar_headers.FILE:
                    # A member's own time is in whole seconds, and reproducible archives set it to 0.
                    stamp, checksum = make_stamp(file.info.stamp, entry.offset), zlib.crc32(entry.header)
                    yield entry.name, Member(entry.size, stamp, entry.offset - BLOCK_BYTES, checksum)
                else:
                    yield entry.name, FOLDER if entry.kind == tar_headers.FOLDER else entry.kind

    def _read_member(self, member: Member, drop_pages: bool) -> Bytes:
        record = self._read_record(member.offset, BLOCK_BYTES + member.size, drop_pages)
        header, data = record[:BLOCK_BYTES], record[BLOCK_BYTES:]
        if len(data) != member.size or zlib.crc32(header.data) != member.checksum:
            raise self._file.changed()
        return data

    def _start_of(self, member: Member) -> int | None:
        return member.offset + BLOCK_BYTES if self.random_access else None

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
        stream, cursor.stream = cursor.stream, None  # One that fails is not used again.
        with _reporting_damage(self._file):
            stream = stream or _decompressed(io.BufferedReader(StreamingReader(self._file)), self._file)
            stream.seek(offset)
            data, cursor.stream = stream.read(count), stream
        return np.frombuffer(data, np.uint8)


class _Cursor:
    """How far this process has decompressed an archive, and which thread may go on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.thread: int | None = None
        self.stream: io.BufferedIOBase | None = None


@contextmanager
def reading_tar(reader: SeekableReader) -> Iterator[io.BufferedIOBase]:
    """Give a tar's bytes, decompressed if need be. Damage that is met inside names the archive."""
    with _reporting_damage(reader.file), io.BufferedReader(reader) as raw:
        yield _decompressed(raw, reader.file)


@contextmanager
def _reporting_damage(file: ArchiveFile) -> Iterator[None]:
    try:
        yield
    except OnecopyError:
        raise
    except _STREAM_ERRORS as error:
        raise damaged(file, error) from error


def _decompressed(raw: io.BufferedReader[Any], file: ArchiveFile) -> io.BufferedIOBase:
    decompressor = decompressor_for(raw.peek(), file)
    return decompressor(raw) if decompressor else raw


def is_plain_tar(start: bytes) -> bool:
    return start[_TAR_MAGIC] == b"ustar"


def decompressor_for(start: bytes, file: ArchiveFile) -> Callable[[Any], Any] | None:
    """Tell a file's compression by its first bytes."""
    if is_plain_tar(start):  # It starts with a name, which may be anything.
        return None
    if start.startswith(_ZSTD):
        raise UnsupportedError(
            f"{file.name!r} is compressed with Zstandard.", remedy="Make it a plain tar with `zstd -d`."
        )
    return next((opener for magic, opener in DECOMPRESSORS.items() if start.startswith(magic)), None)
