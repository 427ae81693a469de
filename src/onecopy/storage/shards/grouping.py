"""Grouping a tar's members into samples by WebDataset's rule.

A member's name is a key, a dot and a field, split at the first dot after the last slash. Members that follow
each other and have the same key are one sample.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import BufferedIOBase

from onecopy.memory.stores.log import MAX_RECORD_BYTES
from onecopy.storage.archives.index import Skipped
from onecopy.storage.archives.tar_headers import FILE, FOLDER, TarEntry, TarError, walk

_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^.]+)\.([^/]*)")
_METADATA = re.compile(r"__[^/]*__(?:/|$)")


@dataclass
class RawSample:
    key: str
    start: int  # in the tar, once that is decompressed
    end: int
    members: list[tuple[str, bytes | None]]  # each field, with its bytes unless unwanted or too large


def read_samples(
    stream: BufferedIOBase,
    is_wanted: Callable[[str], bool] | None = None,
    skipped: Skipped | None = None,
    *,
    is_part: bool = False,
) -> Iterator[RawSample]:
    """Yield a tar's samples. Without `is_wanted`, only headers are read."""
    skipped = Skipped() if skipped is None else skipped
    sample: RawSample | None = None
    for entry in walk(stream, is_part=is_part):
        if entry.kind == FOLDER or _METADATA.match(entry.name):
            continue
        if entry.kind != FILE or not (parts := _KEY_AND_FIELD.fullmatch(entry.name)):
            skipped.add(entry.name, "whose names are not KEY.FIELD" if entry.kind == FILE else entry.kind)
            continue
        key, field = parts[1], parts[2].lower()
        if sample is None or key != sample.key:
            if sample is not None:
                yield sample
            sample, room = RawSample(key, entry.start, 0, []), MAX_RECORD_BYTES
        data = _read(stream, entry) if is_wanted and is_wanted(field) and entry.size <= room else None
        sample.members.append((field, data))
        sample.end, room = entry.end, room - len(data or b"")
    if sample is not None:
        yield sample


def _read(stream: BufferedIOBase, entry: TarEntry) -> bytes:
    if len(data := stream.read(entry.size)) < entry.size:
        raise TarError(f"it ends within {entry.name!r}")
    return data
