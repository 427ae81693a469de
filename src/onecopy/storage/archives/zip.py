"""Zip files. `zipfile` lists them; members are read here, as a `ZipFile` would be a copy in each process."""

from __future__ import annotations

import bz2
import lzma
import stat
import struct
import zipfile
import zlib
from contextlib import suppress

import numpy as np

from onecopy.errors import UnsupportedError
from onecopy.memory.libc import Bytes
from onecopy.storage.archives.archive import Archive, damaged
from onecopy.storage.archives.index import FOLDER, Member, Members
from onecopy.storage.archives.source import ArchiveFile, SeekableReader
from onecopy.storage.archives.tar_headers import LINK
from onecopy.storage.base import make_stamp

_HEADER = struct.Struct("<4s22xHH")  # signature; the lengths of the name and the extra field, which follow
_EXTRA_FIELD = struct.Struct("<HH")  # its kind and length
_UNICODE_PATH = 0x7075
_USUAL_HEADER_BYTES = 512
_MOST_CHECKED_BYTES = 16 << 20  # Of a larger member a reader may want a part, which has no checksum.
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11
_MADE_ON_WINDOWS = 0
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class Zip(Archive):
    @staticmethod
    def _list_members(file: ArchiveFile) -> Members:
        try:
            with zipfile.ZipFile(SeekableReader(file)) as archive:
                entries = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError) as error:
            raise damaged(file, "its table of contents cannot be read") from error
        for entry in entries:
            name = _name_of(entry)
            if entry.volume != entries[0].volume:
                raise UnsupportedError(
                    f"{file.name!r} is one part of a split zip.",
                    remedy="Join the parts with `zip -s 0 LAST_PART --out whole.zip`.",
                )
            if entry.flag_bits & _ENCRYPTED:
                raise UnsupportedError(
                    f"the archive {file.name!r} is encrypted.", remedy="Pack it again without a password."
                )
            if name.endswith("/") or (stat.S_ISDIR(entry.external_attr >> 16) and not entry.file_size):
                yield name, FOLDER
            elif stat.S_ISLNK(entry.external_attr >> 16):
                yield name, LINK
            elif entry.compress_type not in _COMPRESSIONS:
                raise UnsupportedError(
                    f"{name!r} in {file.name!r} has compression method {entry.compress_type}.",
                    remedy="Pack it again with deflate, bzip2, LZMA or no compression.",
                )
            elif (
                entry.header_offset < 0
                or max(entry.header_offset, entry.file_size, entry.compress_size) >> 63
            ):
                raise damaged(file, f"{name!r} lies outside it")
            else:
                size, stamp = entry.file_size, make_stamp(entry.file_size, entry.CRC, entry.date_time)
                stored = entry.compress_size, entry.compress_type
                yield name, Member(size, stamp, entry.header_offset, entry.CRC, *stored)

    def _start_of(self, member: Member) -> int | None:
        if member.compression != zipfile.ZIP_STORED or member.size <= _MOST_CHECKED_BYTES:
            return None
        header = self._file.read(member.offset, _HEADER.size).tobytes().ljust(_HEADER.size)
        signature, *lengths = _HEADER.unpack(header)
        start: int = member.offset + _HEADER.size + sum(lengths)
        if signature != b"PK\3\4" or start + member.size > self._file.info.size:
            raise OSError("the member is damaged (its header does not match)")
        return start

    def _read_member(self, member: Member, drop_pages: bool) -> Bytes:
        record = self._file.read(
            member.offset, _USUAL_HEADER_BYTES + member.stored_size, drop_pages=drop_pages
        )
        try:
            signature, *lengths = _HEADER.unpack_from(record.data)
            start = _HEADER.size + sum(lengths)
            if start > _USUAL_HEADER_BYTES:
                record = self._file.read(member.offset, start + member.stored_size)
            data = _inflate(record[start : start + member.stored_size], member)
        except (struct.error, zlib.error, lzma.LZMAError, EOFError) as error:
            raise OSError(f"the member is damaged ({error})") from error
        if len(data) > member.size:
            raise OSError(f"the member inflates past the {member.size:,} bytes that the archive gives for it")
        if signature != b"PK\3\4" or len(data) < member.size or zlib.crc32(data.data) != member.checksum:
            raise OSError("the member is damaged (its checksum does not match)")
        return data


def _inflate(stored: Bytes, member: Member) -> Bytes:
    """Decompress at most one byte more than the member should have, whatever it claims."""
    limit = member.size + 1
    if member.compression == zipfile.ZIP_STORED:
        return stored
    if member.compression == zipfile.ZIP_DEFLATED:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored.data, limit)
    elif member.compression == zipfile.ZIP_BZIP2:
        data = bz2.BZ2Decompressor().decompress(stored.data, limit)
    else:  # Four bytes of zip's own, then a .lzma file that lacks its field for the size.
        whole = stored[4:9].tobytes() + b"\xff" * 8 + stored[9:].tobytes()
        data = lzma.LZMADecompressor(lzma.FORMAT_ALONE).decompress(whole, limit)
    return np.frombuffer(data, np.uint8)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """Return the name that `unzip` would give the file."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME:
        stored = entry.orig_filename.encode("cp437")
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so.
            name = (_unicode_path(entry.extra, stored) or stored).decode().partition("\0")[0]
    return name.replace("\\", "/") if entry.create_system == _MADE_ON_WINDOWS else name


def _unicode_path(extra: bytes, stored_name: bytes) -> bytes:
    """Return the UTF-8 name that zippers add to one in a local code page, unless that has since changed."""
    start = struct.pack("<BI", 1, zlib.crc32(stored_name))  # the field's version, and the name's checksum
    while len(extra) >= _EXTRA_FIELD.size:
        kind, length = _EXTRA_FIELD.unpack_from(extra)
        field, extra = extra[_EXTRA_FIELD.size :][:length], extra[_EXTRA_FIELD.size + length :]
        if kind == _UNICODE_PATH and field.startswith(start):
            return field[len(start) :]
    return b""
