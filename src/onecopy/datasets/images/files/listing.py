"""The rows of a folder of classes, with each file's size and stamp, listed once per machine."""

from __future__ import annotations

import os
import pickle
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat, tee

from xxhash import xxh3_128

from onecopy.datasets.images.files.root import Root
from onecopy.errors import warn
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.shared_list import SharedList, write_rows
from onecopy.storage.base import FileInfo, Storage

Row = tuple[str, object]

_SPLITS = {"train", "val", "valid", "validation", "test"}


@dataclass
class Listing:
    rows: SharedList
    sizes: SharedList
    stamps: SharedList
    changed: SharedList
    portable_digest: str  # of the paths below the root and the sizes, which a copy on another machine has too
    digest: str  # of those and the stamps
    exact_digest: str  # of those and the ctimes
    has_links: bool
    labels_found: set[object]
    skipped: list[str]  # hidden entries, folders that cannot be read, and loops of links

    def info(self, row: int) -> FileInfo:
        return FileInfo(self.sizes[row], self.stamps[row], self.changed[row], self.has_links)


def walk_classes(
    storage: Storage,
    class_to_idx: Mapping[str, object],
    extensions: tuple[str, ...] | None,
    skipped: list[str],
    *,
    stat: bool = True,
) -> Iterator[tuple[Row, FileInfo]]:
    prefix = os.path.join(storage.root, "")
    for name, path, info in storage.list_files(class_to_idx, extensions, skipped, stat=stat):
        yield (path if path[0] == "/" else prefix + path, class_to_idx[name]), info


def list_classes(
    root: Root, class_to_idx: Mapping[str, object], extensions: tuple[str, ...] | None, placement: Placement
) -> Listing:
    """List the files of each class. Processes that ask at the same time share one pass."""

    def build(writer: BlobWriter) -> bytes:
        skipped: list[str] = []
        return _write(writer, root, walk_classes(root.storage, class_to_idx, extensions, skipped), skipped)

    name = _name(root)
    key = fingerprint([root.name, root.path, sorted(class_to_idx.items()), extensions, FileInfo._fields])
    shared_pass = Blob.obtain_fresh(Identity("listing", name, key), placement, build)
    # Under a key of its content, so that an equal listing from another time is the same memory.
    return _read(shared_pass.publish("listing", name, placement))


def list_rows(root: Root, rows: Iterable[Row], placement: Placement) -> Listing:
    """Make a listing of rows that the user's own code has chosen."""
    rows, again = tee((os.fsdecode(row[0]), *row[1:]) for row in rows)
    return listing_of(
        root, zip(rows, root.storage.stat_many(root.locate(row[0]) for row in again)), placement
    )


def filter_listing(root: Root, whole: Listing, keeps: Callable[[str], bool], placement: Placement) -> Listing:
    files = zip(whole.rows, map(FileInfo, whole.sizes, whole.stamps, whole.changed, repeat(whole.has_links)))
    return listing_of(root, (file for file in files if keeps(file[0][0])), placement)


def _name(root: Root) -> str:
    return f"{root.name} (listing)"


def listing_of(root: Root, files: Iterable[tuple[Row, FileInfo]], placement: Placement) -> Listing:
    return _read(Blob.of_content("listing", _name(root), placement, lambda out: _write(out, root, files, [])))


def _write(
    writer: BlobWriter, root: Root, files: Iterable[tuple[Row, FileInfo]], skipped: list[str]
) -> bytes:
    sizes, stamps, changed = columns = array("q"), array("q"), array("q")
    names, has_links = xxh3_128(), False
    labels: dict[object, None] = {}
    prefix = os.path.join(root.path, "")

    def rows() -> Iterator[Row]:
        nonlocal has_links
        for row, (size, stamp, ctime, is_link) in files:
            names.update(os.fsencode(row[0].removeprefix(prefix) + "\0"))
            sizes.append(size)
            stamps.append(stamp)
            changed.append(ctime)
            has_links |= is_link
            if isinstance(row[1], int | str):
                labels[row[1]] = None
            yield row

    layouts = write_rows(writer, rows()), *(write_rows(writer, column) for column in columns)
    digests = []
    for more in columns:
        names.update(more)
        digests.append(names.hexdigest())
    return pickle.dumps((layouts, (*digests, has_links), list(labels), skipped))


def _read(blob: Blob) -> Listing:
    layouts, facts, labels, skipped = pickle.loads(blob.root)
    rows, sizes, stamps, changed = (SharedList(blob, layout) for layout in layouts)
    portable, digest, exact, has_links = facts
    return Listing(rows, sizes, stamps, changed, portable, digest, exact, has_links, set(labels), skipped)


def warn_of_splits_as_classes(root: str, classes: list[str], paths: Sequence[str]) -> None:
    """An archive often holds a folder of its own name, or one for each split, above the classes."""
    ends = [path.removeprefix(root).strip("/").split("/") for path in (paths[0], paths[-1])] if paths else []
    looks_so = len(classes) == 1 or _SPLITS.issuperset(map(str.lower, classes))
    if ends and looks_so and min(map(len, ends)) > 2 and ends[0][:-1] != ends[1][:-1]:
        inner = "train" if "train" in classes else classes[0]
        warn(
            f"the classes of {root!r} are {classes}, and their images lie in folders further down. If those "
            f"are the classes, pass {os.path.join(root, inner)!r} as the root."
        )
