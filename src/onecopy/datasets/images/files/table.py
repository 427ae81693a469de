"""The files of one dataset: which slot is which file, and what names it in the store that datasets share."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.images.files.listing import Listing
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.rows import with_suffix
from onecopy.datasets.leaf import NO_SLOT, Indices
from onecopy.identity.files import exact_stamp, path_digest
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.header import Identity
from onecopy.memory.stores.blob import Blob
from onecopy.readers.libraries import is_reader
from onecopy.sharing.containers.positions import Positions, write_positions
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.base import MISSING, FileInfo
from onecopy.storage.folder import stat_file
from onecopy.storage.urls import without_credentials
from onecopy.system.threads import map_io

NO_FILE = 1  # The stamp of a path that names no file. A user's loader may still make something of it.


class FileTable:
    """A record's key is its file's real path, and its stamp stands for the file's size and times.

    A folder's stamps come from its `listing`. Without one, a file is looked at when it is first asked for,
    and one that cannot be seen is served as it was cached.
    """

    copies_urls = False  # whether the loader gets a copy of a row that is a URL, and not the URL

    def __init__(
        self, root: Root, rows: SharedList, options: ImageOptions, listing: Listing | None = None
    ) -> None:
        self.root = root
        self.suffix = options.suffix
        self.shared_rows = rows
        self.rows = with_suffix(rows, options.suffix)
        self.paths: Sequence[str] = with_suffix(rows.column(0), options.suffix)
        self.listing = listing
        self.has_links = listing is not None and listing.has_links  # as far as its files have been seen
        self._placement = options.transient
        self._by_spelling = options.loader is not None
        self.copies_urls = self._by_spelling and (not root.local or is_reader(options.loader))
        self._index: Positions | None = None
        probed = [root.locate(self.paths[slot]) for slot in probe_indices(len(rows))]
        facts = [self.paths, root.name, root.stamp, root.start, root.path, probed]
        self.digest = fingerprint([*facts, listing and listing.digest])

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_index": None}  # The receiver finds it by its key.

    def location(self, slot: int) -> str:
        return self.root.locate(self.paths[slot])

    def full_path(self, slot: int) -> str:
        return self.root.full_name(self.paths[slot])

    def listed_info(self, slot: int) -> FileInfo | None:
        return None if self.listing is None else self.listing.info(slot)

    def keys(self, slots: Indices) -> NDArray[np.uint64]:
        paths = map(self.paths.__getitem__, slots.tolist())
        names = map(self.key_name if self._by_spelling else self.root.full_name, paths)
        return np.frombuffer(b"".join(map(path_digest, names)), np.uint64).reshape(-1, 2)

    def stamps(self, slots: Indices) -> NDArray[np.uint64]:
        if (listing := self.listing) is None:
            return self.stamps_now(slots)[0]
        columns = (map(column.__getitem__, slots.tolist()) for column in (listing.stamps, listing.changed))
        return np.fromiter(map(exact_stamp, *columns), np.uint64, len(slots))

    def stamps_now(self, slots: Indices) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        locations = map(self.location, slots.tolist())
        # A loader's URL may be of a kind that only the loader knows.
        is_loaders = self._by_spelling and not self.copies_urls
        infos = map_io(local_info, locations) if is_loaders else self.root.storage.stat_many(locations)
        fields = chain.from_iterable((info.exact, info.stamp, info.is_link) for info in infos)
        exact, plain, links = np.fromiter(fields, np.uint64, 3 * len(slots)).reshape(-1, 3).T
        self.has_links |= bool(links.any())
        return exact, plain

    def note(self, slot: int) -> bytes:
        """Return what finds a record's file again without this table: nothing, if that takes credentials."""
        location = self.location(slot)
        is_plain = location == without_credentials(location)
        return encoded(self.full_path(slot)) if is_plain else b""

    def slot_of(self, path: str | os.PathLike[str]) -> int:
        path, find = os.fsdecode(path), self.index().find
        if (slot := find(path)) >= 0:
            return slot
        for below in (path.removeprefix(self.root.start), path.removeprefix(f"{self.root.path}/")):
            if (slot := find(below)) >= 0 and self.full_path(slot) == self.root.full_name(path):
                return slot
        return NO_SLOT

    def slots_of(self, paths: Iterable[str | os.PathLike[str]]) -> Indices:
        return np.fromiter(map(self.slot_of, paths), np.int64)

    def index(self) -> Positions:
        """Return what finds the slots of edited rows. One process on the machine builds it."""
        if self._index is None:
            paths = self.paths
            identity = Identity("listing", "(index of paths)", fingerprint(["positions", paths]))
            blob = Blob.obtain(
                identity, self._placement, lambda out: pickle.dumps(write_positions(out, paths))
            )
            self._index = Positions(paths, blob, pickle.loads(blob.root))
        return self._index

    def key_name(self, path: str) -> str:
        """A loader may read a meaning into its path, so two links to one file are two samples."""
        below = path.removeprefix(self.root.start if self.root.rows_are_relative else self.root.path).lstrip(
            "/"
        )
        name = self.root.full_name(path)
        is_plain = name.endswith(f"/{below}") or not (self.root.path and self._by_spelling)
        return name if is_plain else f"{name}\0{below}"


def encoded(name: str) -> bytes:
    return name.encode("utf-8", "surrogatepass")


def decoded(note: bytes) -> str:
    return note.decode("utf-8", "surrogatepass")


def local_info(path: str) -> FileInfo:
    try:
        return stat_file(path)
    except (OSError, ValueError):
        return MISSING
