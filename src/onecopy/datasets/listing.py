"""Listing a folder of classes in torchvision's order, with many requests in flight, once per machine."""

from __future__ import annotations

import os
import pickle
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from xxhash import xxh3_64_intdigest, xxh3_128

from onecopy.datasets.threads import map_io
from onecopy.memory.blob import Blob, BlobWriter
from onecopy.memory.header import Identity
from onecopy.memory.placement import Placement
from onecopy.sharing.keys import fingerprint
from onecopy.sharing.shared_list import SharedList, write_rows

Row = tuple[str, Any]
_STATS_PER_TASK = 8


@dataclass
class Listing:
    rows: SharedList
    stamps: SharedList  # of each file's size and time
    names_digest: str  # of the paths below the root
    portable_digest: str  # of those and the sizes, which a copy on another machine has too
    digest: str  # of those and the times
    labels_found: set[Any]
    skipped: list[str]  # hidden entries, and folders that cannot be read


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def stamp_of(status: os.stat_result) -> int:
    return xxh3_64_intdigest(b"%d %d" % (status.st_size, status.st_mtime_ns)) >> 1


def list_classes(
    root: str, class_to_idx: Mapping[str, Any], extensions: tuple[str, ...] | None, placement: Placement
) -> Listing:
    """List the files of each class. Processes that ask at the same time share one pass."""

    def build(writer: BlobWriter) -> bytes:
        skipped: list[str] = []
        return _write(writer, root, walk_classes(root, class_to_idx, extensions, skipped), skipped)

    name = f"{os.path.realpath(root)} (listing)"
    key = fingerprint([name, root, sorted(class_to_idx.items()), extensions])
    shared_pass = Blob.obtain_fresh(Identity("listing", name, key), placement, build)
    # Under a key of its content, so that an equal listing from another time is the same memory.
    return _read(shared_pass.publish("listing", name, placement))


def list_rows(root: str, rows: Iterable[Row], placement: Placement) -> Listing:
    """Make a listing of rows that the user's own code has chosen."""
    rows = ((os.fspath(row[0]), *row[1:]) for row in rows)
    name = f"{os.path.realpath(root)} (listing)"
    return _read(Blob.of_content("listing", name, placement, lambda writer: _write(writer, root, rows, [])))


def walk_classes(
    root: str, class_to_idx: Mapping[str, Any], extensions: tuple[str, ...] | None, skipped: list[str]
) -> Iterator[Row]:
    # Each folder's names are one string: millions of small ones would stay in the heap for good.
    found: list[tuple[str, str, str]] = []
    level = [(name, os.path.join(root, name)) for name in class_to_idx]
    while level:
        below = []
        scans = map_io(lambda item: _scan(item[1], extensions), level)
        for (owner, folder), (files, folders, hidden) in zip(level, scans, strict=True):
            found.append((owner, folder, files))
            below += [(owner, path) for path in folders]
            skipped += hidden
        level = below
    skipped.sort()
    for owner, folder, files in sorted(found):
        prefix, label = os.path.join(folder, ""), class_to_idx[owner]
        yield from ((prefix + name, label) for name in files.split("\0") if name)


def _scan(folder: str, extensions: tuple[str, ...] | None) -> tuple[str, list[str], list[str]]:
    files: list[str] = []
    folders: list[str] = []
    skipped: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if _is_folder(entry):
                    (skipped if is_hidden(entry.name) else folders).append(entry.path)
                elif extensions is None or entry.name.lower().endswith(extensions):
                    if is_hidden(entry.name):
                        skipped.append(entry.path)
                    else:
                        files.append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        return "", [], [folder]
    return "\0".join(sorted(files)), folders, skipped


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A loop of links.
        return False


def _stat_all(rows: list[Row]) -> list[tuple[Row, int, int]]:
    stamped = []
    for row in rows:
        try:
            status = os.stat(row[0])
            stamped.append((row, status.st_size, stamp_of(status)))
        except OSError:  # It is reported when the sample is read.
            stamped.append((row, -1, 0))
    return stamped


def _write(writer: BlobWriter, root: str, rows: Iterable[Row], skipped: list[str]) -> bytes:
    stamps, sizes, names = array("q"), array("q"), xxh3_128()
    labels: dict[Any, None] = {}
    prefix, source = os.path.join(root, ""), iter(rows)

    def stamped() -> Iterator[Row]:
        for task in map_io(_stat_all, iter(lambda: list(islice(source, _STATS_PER_TASK)), [])):
            for row, size, stamp in task:
                names.update(os.fsencode(row[0].removeprefix(prefix) + "\0"))
                sizes.append(size)
                stamps.append(stamp)
                if isinstance(row[1], int | str):
                    labels[row[1]] = None
                yield row

    layouts = write_rows(writer, stamped()), write_rows(writer, stamps)
    digests = [names.hexdigest()]
    for more in (sizes, stamps):
        names.update(more)
        digests.append(names.hexdigest())
    return pickle.dumps((layouts, digests, list(labels), skipped))


def _read(blob: Blob) -> Listing:
    (rows, stamps), (names, portable, digest), labels, skipped = pickle.loads(blob.root)
    return Listing(
        SharedList(blob, rows), SharedList(blob, stamps), names, portable, digest, set(labels), skipped
    )
