"""Walking the headers of a tar: ustar, GNU and PAX.

`tarfile` is several times slower, which counts with millions of members. It also takes a damaged header, and
the first of several end markers, for the end.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from typing import NamedTuple

BLOCK_BYTES = 512
FILE, FOLDER = "file", "folder"
# The other kinds say why a member is skipped.
LINK = "that are links or special files"
TRAILER = "that follow its end marker, and are no tar"

_FIELDS = struct.Struct("100s24x12s12x8sc100x8s80x155s")  # name, size, checksum, type, magic, name's start
_CHECKSUM = slice(148, 156)
_GNU_MAGIC = b"ustar  \0"  # Such a header has times in place of the name's start.
_END = bytes(BLOCK_BYTES)
_KINDS = {b"0": FILE, b"\0": FILE, b"7": FILE, b"5": FOLDER, b"D": FOLDER}
_WITHOUT_DATA = b"123456"
_PAX, _LONG_NAME, _SPARSE = b"xX", b"L", b"S"
_EXTENSIONS = b"xXLKg"  # They describe the next member, or all.
_MORE_SPARSE_IN_HEADER, _MORE_SPARSE_IN_BLOCK = 482, 504
_LONGEST_EXTENSION_BYTES = 1 << 20
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")


class TarError(ValueError):
    """The bytes are no whole tar."""


class TarEntry(NamedTuple):
    name: str
    kind: str
    start: int  # of its first header
    offset: int  # of its data
    size: int
    header: bytes  # the one right before the data

    @property
    def end(self) -> int:
        return self.offset + _padded(self.size)


def walk(stream: BufferedIOBase, *, is_part: bool = False) -> Iterator[TarEntry]:
    """Yield the entries of a tar, or of several end to end. At each, the stream stands at its data.

    With `is_part`, the stream holds some members that were cut out of a tar, and needs no end marker.
    """
    position, has_ended = 0, is_part
    while header := stream.read(BLOCK_BYTES):
        if header == _END:
            position, has_ended = position + BLOCK_BYTES, True
        elif has_ended and not _is_header(header):
            if any(header):
                yield TarEntry(f"byte {position:,} on", TRAILER, position, position, 0, header)
            stream.seek(0, 2)  # A decompressor compares its checksum there.
            return
        else:
            yield (entry := _read_entry(stream, position, header))
            position, has_ended = entry.end, is_part
            stream.seek(position)
    if not has_ended:
        raise TarError("it has no end marker")


def _read_entry(stream: BufferedIOBase, start: int, header: bytes) -> TarEntry:
    offset, extended = start + BLOCK_BYTES, dict[bytes, bytes]()
    while True:
        if not _is_header(header):
            raise TarError(f"it has no valid header at byte {offset - BLOCK_BYTES:,}")
        name, size_field, _, flag, magic, folder = _FIELDS.unpack_from(header)
        size = _number(size_field)
        if flag not in _EXTENSIONS:
            break
        if not 0 <= size <= _LONGEST_EXTENSION_BYTES:
            raise TarError(f"a header claims {size:,} bytes")
        body = stream.read(_padded(size))[:size]
        if flag in _PAX:
            extended.update(_pax_records(body))
        elif flag == _LONG_NAME:
            extended[b"path"] = _text(body)
        header, offset = stream.read(BLOCK_BYTES), offset + _padded(size) + BLOCK_BYTES
        if flag == b"g" and header == _END:  # as `git archive` writes an empty tree
            return TarEntry("", FOLDER, start, offset - BLOCK_BYTES, 0, header)

    name = _text(name)
    if folder[0] and magic != _GNU_MAGIC:
        name = b"%s/%s" % (_text(folder), name)
    name, kind = extended.get(b"path") or name, _KINDS.get(flag, LINK)
    if stated := extended.get(b"size"):
        size = int(stated) if stated.isdigit() and len(stated) < 20 else -1
    if flag == b"\0" and name.endswith(b"/"):
        kind = FOLDER
    if any(key.startswith(b"GNU.sparse.") for key in extended):
        name, kind = extended.get(b"GNU.sparse.name", name), LINK
    has_more = flag == _SPARSE and header[_MORE_SPARSE_IN_HEADER]
    while has_more:
        has_more = any(stream.read(BLOCK_BYTES)[_MORE_SPARSE_IN_BLOCK:][:1])
        offset += BLOCK_BYTES
    text = name.decode(errors="surrogateescape")
    if not 0 <= size < 1 << 62:
        raise TarError(f"{text!r} has no valid size")
    return TarEntry(text, kind, start, offset, 0 if flag in _WITHOUT_DATA else size, header)


def _is_header(block: bytes) -> bool:
    if len(block) < BLOCK_BYTES:
        return False
    # Adler-32's lower half is 1 + the sum of the bytes, which for 256 of them stays below its modulus.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(block[_CHECKSUM])
    stated = _number(block[_CHECKSUM])
    return stated == total or 0 < stated == total - 256 * sum(byte > 127 for byte in block)  # Some sign it.


def _number(field: bytes) -> int:
    """Return -1 for what is no number."""
    if field[0] == 0x80:  # GNU's form for large ones
        return int.from_bytes(field[1:], "big")
    try:
        return int(_text(field).strip() or b"0", 8)
    except ValueError:
        return -1


def _pax_records(body: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position < len(body) and body[position]:
        record = _PAX_RECORD.match(body, position)
        if record is None or not record.end() < (position := position + int(record[1])) <= len(body):
            raise TarError("it has a damaged extended header")
        yield record[2], body[record.end() : position - 1]


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _padded(size: int) -> int:
    return size + -size % BLOCK_BYTES
