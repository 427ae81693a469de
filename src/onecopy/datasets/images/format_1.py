"""Taking over a kept cache of format 1, which belongs to one listing and numbers its images by position.

The keys here are those of stored files, so they never change.
"""

from __future__ import annotations

import glob
import os
from contextlib import closing
from dataclasses import dataclass, replace

from onecopy.containers.shared_list import SharedList
from onecopy.datasets.generic.probing import probe_indices
from onecopy.datasets.images.files.listing import Listing
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import BY_MTIME, READ_BEFORE, FileTable
from onecopy.datasets.images.options import Options
from onecopy.datasets.images.rows import share_rows
from onecopy.file_lists.text_labels import rows_with_text_labels
from onecopy.memory import folder
from onecopy.memory.header import Identity
from onecopy.memory.keyed import ListedStore
from onecopy.memory.placement import Placement
from onecopy.memory.records import RecordStore
from onecopy.memory.segment import BUILD_BYTE, Segment
from onecopy.serialization.keys import file_stamp, fingerprint, qualified_name

_WORKING_ROOM_BYTES = 256 << 20  # What a move needs at a time, while the old file gives its room back.


@dataclass
class Format1Cache:
    """The cache that the first release would have opened for a dataset."""

    identity: Identity
    placement: Placement
    probed_files: tuple[str, ...] = ()  # They are looked at only if such a cache exists.
    is_probed: bool = False  # whether `identity` has all its probes

    @classmethod
    def of_folder(cls, name: str, listing: Listing, options: Options, *, filtered: bool) -> Format1Cache:
        lineage = listing.names_digest if filtered else ""
        identity = Identity("images", name, listing.digest, len(listing.rows), lineage=lineage)
        return cls._with_options(identity, options)

    @classmethod
    def of_list(cls, files: FileTable, options: Options, given: object = None) -> Format1Cache:
        """`given` are the rows before `is_valid_file` has chosen among them."""
        cache = cls._of_rows(files.root, files.shared_rows, options)
        if isinstance(given, SharedList) and not cache.kept_files():
            rows = rows_with_text_labels(given, files.shared_rows, cache.identity, options.placement)
            if rows:
                return cls._of_rows(files.root, share_rows(rows, Placement()), options)
        return cache

    @classmethod
    def _of_rows(cls, root: Root, rows: SharedList, options: Options) -> Format1Cache:
        key = fingerprint(rows)
        identity = Identity("images", _name_of_list(root, rows), key, len(rows), lineage=key)
        paths = tuple(os.path.join(root.start, rows[index][0]) for index in probe_indices(len(rows)))
        return cls._with_options(identity, options, paths)

    @classmethod
    def _with_options(
        cls, identity: Identity, options: Options, probed_files: tuple[str, ...] = ()
    ) -> Format1Cache:
        how: list[object] = [identity.name, options.image_store.key]
        if (loader := options.loader) is not None:
            how += [qualified_name(loader), getattr(loader, "__code__", None)]
        key, lineage = fingerprint([identity.key, how, options.version]), fingerprint([identity.lineage, how])
        identity = replace(identity, key=key, version=options.version, lineage=lineage)
        return cls(identity, options.placement, probed_files)

    def with_probes(self, loaded: list[str | None]) -> Format1Cache:
        """Add the stamps of the probed files, and the digests of what a user's loader gives for them."""
        if self.is_probed:
            return self
        stamps = [stamp and fingerprint(stamp) for stamp in map(file_stamp, self.probed_files)]
        return replace(self, identity=replace(self.identity, probes=(*stamps, *loaded)), is_probed=True)

    def kept_files(self) -> list[str]:
        place = glob.escape(folder.folder_path(self.placement.directory))
        return glob.glob(f"{place}/{self.identity.key}-*{folder.KEPT}")

    def open(self) -> RecordStore | None:
        segment = Segment.find(self.identity, replace(self.placement, keep=True))
        return None if segment is None else RecordStore(segment)

    def move_into(self, new: ListedStore, files: FileTable) -> RecordStore:
        """Move the records, and return the store to use: the old one, where there is no room to move them."""
        with closing(new.keyed.segment.lock(BUILD_BYTE)) as lock:
            lock.acquire()  # One rank moves them for all.
            last_written = max(map(_modified_ns, self.kept_files()), default=None)
            if last_written is None or (old := self.open()) is None:
                return new
            needed = old.nbytes if folder.in_use(old.segment.fd) else min(old.nbytes, _WORKING_ROOM_BYTES)
            max_bytes = self.placement.max_bytes
            if needed > old.segment.spare_bytes(0.25) or (
                max_bytes is not None and 1.1 * old.nbytes > max_bytes
            ):
                return old
            with closing(old):
                if new.copy_from(old, None if files.listing else self._stamp_of_list(last_written)):
                    old.segment.discard()
            new.recheck()
            return new

    def _stamp_of_list(self, last_written: int) -> int:
        """A list's key covered its probed files alone, so all that is known of the others is a time."""
        probed = [os.stat(path) for path in self.probed_files if os.path.exists(path)]
        all_are_touched = all(found.st_ctime_ns > last_written for found in probed)
        return READ_BEFORE | BY_MTIME * all_are_touched | last_written

    def remove_outdated(self) -> None:
        """Remove what was kept of the same folder before its files changed, as no call can find it again."""
        with closing(folder.Folder(self.placement.directory)) as home, home.explaining():
            home.remove_outdated(self.identity)


def _name_of_list(root: Root, rows: SharedList) -> str:
    paths = [rows[index][0] for index in probe_indices(len(rows))]
    if not root.path and paths and all(map(os.path.isabs, paths)):
        return str(os.path.commonpath([os.path.dirname(path) for path in paths]))
    return root.name


def _modified_ns(path: str) -> int:
    return (file_stamp(path) or (0, 0))[1]
