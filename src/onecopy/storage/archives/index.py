"""An archive's table of contents. One process builds it, and every process on the machine maps it.

Rows are sorted by folder and then name, so that a folder's entries are adjacent and a path is found by
bisection.
"""

from __future__ import annotations

import json
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onecopy.errors import StorageError, warn
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.storage.archives.source import ArchiveFile
from onecopy.storage.archives.tar_headers import BLOCK_BYTES

_LAYOUT_VERSION = 1
_LONGEST_END_BYTES = 22 * BLOCK_BYTES  # With the usual blocking, fewer follow a tar's last member.
_EXAMPLES = 3


class Member(NamedTuple):
    size: int  # -1 for a folder
    stamp: int = 0
    offset: int = 0  # of its header
    checksum: int = 0  # CRC-32: in a zip of its content, in a tar of its header
    stored_size: int = 0
    compression: int = 0

    @property
    def is_folder(self) -> bool:
        return self.size < 0


FOLDER = Member(-1)
_FIELDS = len(Member._fields)

# Each name with its member, or with the reason that it cannot be used.
Members = Iterable[tuple[str, Member | str]]


class Skipped(dict[str, tuple[int, list[str]]]):
    """For each reason to skip members: how many were, and the first few names."""

    def add(self, name: str, reason: str) -> None:
        self.merge({reason: (1, [name])})

    def merge(self, other: dict[str, tuple[int, list[str]]]) -> None:
        for reason, (more, names) in other.items():
            count, examples = self.get(reason, (0, []))
            self[reason] = count + more, [*examples, *names][:_EXAMPLES]

    def warn(self, start: str) -> None:
        for reason, (count, examples) in self.items():
            shown = ", ".join(map(repr, examples)) + (", ..." if count > len(examples) else "")
            warn(f"{start} {reason} ({count:,}): {shown}")


class ArchiveIndex:
    def __init__(
        self,
        file: ArchiveFile,
        list_members: Callable[[ArchiveFile], Members],
        placement: Placement,
        *,
        is_compressed: bool,
    ) -> None:
        place = fingerprint([_LAYOUT_VERSION, file.name])
        earlier, identity = (
            Identity("listing", f"{file.name} (index)", fingerprint([place, *facts]), lineage=place)
            for facts in (file.info[:2], (*file.info[:2], "whole"))
        )
        last_kept: Member | None = None  # until the new listing has come to it

        def listed() -> Members:
            nonlocal last_kept
            for name, member in list_members(file):
                last_kept = None if member == last_kept else last_kept
                yield name, member

        def build(writer: BlobWriter) -> bytes:
            return _write(writer, listed())

        # An index that an earlier release kept ends with the first of several tars that were joined.
        if kept := Segment.find_kept(Blob.identity(earlier), placement):
            self._map(Blob.in_segment(kept, build))
            last_kept = self._last_member()
            if not is_compressed and not _may_have_members_after(last_kept, file):
                return
        try:
            self._map(Blob.obtain(identity, placement, build))
        except StorageError as error:  # Only damage has a cause; an outage has none.
            if last_kept is None or error.__cause__ is None:
                raise
            return  # That part was whole when it was listed, and its index still leads to what is cached.
        if kept:
            kept.discard()

    def _last_member(self) -> Member:
        offsets = self._rows[Member._fields.index("offset") :: _FIELDS]
        return self._member(int(offsets.argmax())) if self._count else FOLDER

    def _map(self, blob: Blob) -> None:
        self.segment, layout = blob.segment, json.loads(blob.root)
        self._count: int = layout["count"]
        self._keys = blob.data[layout["keys"] :]
        self._bounds = blob.data[layout["bounds"] :][: 8 * (self._count + 1)].view(np.int64)
        self._rows = blob.data[layout["rows"] :][: 8 * _FIELDS * self._count].view(np.int64)
        self.skipped = Skipped(layout["skipped"])

    def find(self, path: str) -> Member | None:
        key = _key(path)
        row = self._first_row_from(key)
        return self._member(row) if row < self._count and self._key_at(row) == key else None

    def entries(self, folder: str) -> Iterator[tuple[str, Member]]:
        prefix = _encode(folder)
        for row in range(self._first_row_from(prefix + b"\0"), self._first_row_from(prefix + b"\1")):
            yield self._key_at(row)[len(prefix) + 1 :].decode(errors="surrogateescape"), self._member(row)

    def _first_row_from(self, key: bytes) -> int:
        return bisect_left(range(self._count), key, key=self._key_at)

    def _key_at(self, row: int) -> bytes:
        return self._keys[self._bounds.item(row) : self._bounds.item(row + 1)].tobytes()

    def _member(self, row: int) -> Member:
        return Member(*self._rows[_FIELDS * row : _FIELDS * (row + 1)].tolist())


def _may_have_members_after(member: Member, file: ArchiveFile) -> bool:
    end = member.offset + BLOCK_BYTES + member.size + -member.size % BLOCK_BYTES
    rest = file.info.size - end
    return rest >= _LONGEST_END_BYTES or b"ustar" in file.read(end, rest).tobytes()


def _write(writer: BlobWriter, members: Members) -> bytes:
    rows = array("q", FOLDER)  # All folders share the first row.
    row_of: dict[bytes, int] = {}
    skipped = Skipped()
    for name, member in members:
        steps = [step for step in name.split("/") if step not in ("", ".")]
        if not steps:
            continue
        if name.startswith("/") or ".." in steps:
            skipped.add(name, "with an absolute path or '..'")
        elif isinstance(member, str):
            skipped.add(name, member)
        else:
            for depth in range(1, len(steps) + member.is_folder):  # An archive need not name its folders.
                row_of.setdefault(_key("/".join(steps[:depth])), 0)
            if not member.is_folder:
                key = _key("/".join(steps))
                if key in row_of:
                    skipped.add(name, "repeated by a later member, which is used")
                row_of[key] = len(rows) // _FIELDS
                rows.extend(member)

    keys = sorted(row_of)
    table = np.frombuffer(rows, np.int64).reshape(-1, _FIELDS)[[row_of[key] for key in keys]]
    layout = {
        "count": len(keys),
        "keys": writer.append(b"".join(keys)),
        "bounds": writer.append(np.cumsum([0, *map(len, keys)], dtype=np.int64).view(np.uint8)),
        "rows": writer.append(table.reshape(-1).view(np.uint8)),
        "skipped": skipped,
    }
    return json.dumps(layout).encode()


def _key(path: str) -> bytes:
    folder, _, name = path.rpartition("/")
    return _encode(f"{folder}\0{name}")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
