"""Taking over a kept image cache of format 1, which belongs to one listing and numbers its images by row."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import cast

import numpy as np
from torchvision.datasets.folder import IMG_EXTENSIONS
from xxhash import xxh3_128

from onecopy.datasets.images import opening
from onecopy.datasets.images.files.listing import Listing, list_classes
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.own_loader.probes import LoaderProbes
from onecopy.datasets.images.rows import share_rows
from onecopy.errors import StorageError
from onecopy.identity.hashing import file_stamp, fingerprint, qualified_name
from onecopy.identity.probes import probe_indices
from onecopy.memory import codec
from onecopy.memory.libc import Buffer
from onecopy.memory.segments import folder
from onecopy.memory.segments.header import Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import BUILD_BYTE, Segment
from onecopy.memory.stores import log
from onecopy.memory.stores.keyed import ListedStore
from onecopy.memory.stores.log import EMPTY, FAILED
from onecopy.memory.stores.records import RecordStore
from onecopy.migrations import time_stamps
from onecopy.migrations.kept_lists import rows_with_text_labels
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.base import is_hidden
from onecopy.system.patches import unhooked
from onecopy.transforms.imaging.jpeg import file_of

_MOVE_BYTES = 64 << 20
_WORKING_ROOM_BYTES = 256 << 20  # What a move needs at a time, while the old file gives its room back.


class Format1Store(RecordStore):
    """The old cache. Where it cannot move, it stands in for a dataset's `ListedStore`."""

    def __init__(self, segment: Segment) -> None:
        super().__init__(segment)
        self.state[State.TIDIED] = 1  # Its records name no files.

    def put(self, index: int, parts: Sequence[Buffer], stamp: int | None = None) -> bool:
        """Format 1 has no stamps, and no index before a JPEG."""
        return super().put(index, [file_of(codec.join(list(parts)))])

    def copy_to(self, new: ListedStore, stamp: int | None) -> bool:
        """Copy the payloads, each with its row's stamp unless one is given. Returns whether all fitted.

        While nobody else has this store open, it gives up each record that has been copied, and its room. So
        a move needs little more room than the store takes, and can be run again after a kill.
        """
        words, segment = self._words(), self.segment
        indices = np.flatnonzero(words > FAILED)
        indices = indices[words[indices].argsort()]
        offsets, sizes = log.extents(words[indices])
        for rows in np.split(np.arange(len(indices)), np.flatnonzero(np.diff(offsets // _MOVE_BYTES)) + 1):
            # An entry that is there already may be newer, unless the row's own stamp says otherwise.
            slots = indices[rows]
            stored, found = new.keyed.index.find_many(new.entries.keys(slots))
            own = 0 if stamp else new.entries.stamps(slots)
            is_there = (found != EMPTY) & ((own == 0) | (own == stored))
            for index in slots[~is_there].tolist():
                if (payload := self.read(index)) is not None and not new.put(index, [payload], stamp):
                    return False
            if len(rows) and not folder.in_use(segment.fd):
                words[slots] = EMPTY
                if not folder.in_use(segment.fd):  # A newcomer may have seen the slots before that.
                    start = int(offsets[rows[0]])
                    segment.punch(start, int(offsets[rows[-1]] + sizes[rows[-1]]) - start)
        return True


def open_store(
    files: FileTable, options: ImageOptions, probes: LoaderProbes | None, given_rows: object, *, tidy: bool
) -> ListedStore:
    """Open a dataset's store, with whatever the same call has kept in format 1."""
    if files.listing is None:
        old = _identity_of_list(files, files.shared_rows, options)
        if (
            isinstance(given_rows, SharedList)
            and not when_written(old, options)
            and (rows := rows_with_text_labels(given_rows, files.shared_rows, old, options.placement))
        ):
            old = _identity_of_list(files, share_rows(rows, Placement()), options)
    else:
        old = _identity_of_folder(files, files.listing, options)
    if not files.suffix and when_written(old, options):
        loaded = probes.digests() if probes else []
        return take_over(replace(old, probes=(*old.probes, *loaded)), files, options, probes)
    store = opening.open_store(files, options, probes, tidy=tidy)
    if options.placement.keep and not files.suffix and not store.nbytes:
        _remove_outdated(old, files, options)
    return store


def take_over(
    old: Identity, files: FileTable, options: ImageOptions, probes: LoaderProbes | None
) -> ListedStore:
    """Move the old cache's records, and return the store to use: the old one, where they cannot move."""
    # What was kept stays kept, even where this call does not ask for it.
    options = replace(options, placement=replace(options.placement, keep=True))
    try:
        new = opening.open_store(files, options, probes)
    except StorageError:  # The directory is full.
        if (unmoved := _find(old, options)) is None:
            raise
        return cast(ListedStore, unmoved)
    with closing(new.keyed.segment.lock(BUILD_BYTE)) as lock:
        lock.acquire()  # One rank moves them for all.
        unmoved = _move(old, new, files, options)
    if unmoved is None:
        return new
    with closing(new):
        if not new.nbytes:
            new.keyed.segment.discard()
    return cast(ListedStore, unmoved)


def _move(
    identity: Identity, new: ListedStore, files: FileTable, options: ImageOptions
) -> Format1Store | None:
    """Return the old store if it must stay."""
    last_written = when_written(identity, options)  # First, since opening the file writes to it.
    if not last_written or (old := _find(identity, options)) is None:
        return None
    needed = old.nbytes if folder.in_use(old.segment.fd) else min(old.nbytes, _WORKING_ROOM_BYTES)
    max_bytes = options.placement.max_bytes
    if needed > old.segment.spare_bytes(0.25) or (max_bytes is not None and 1.1 * old.nbytes > max_bytes):
        return old
    stamp = None
    if files.listing is None:
        probed = [path for path in _probed_files(files) if os.path.exists(path)]
        if old.nbytes and not probed and options.loader is None:
            return old  # A checkpoint is being loaded away from its data, which alone can give the stamps.
        stamp = time_stamps.of_list(last_written, probed)
    with closing(old):
        all_fitted = old.copy_to(new, stamp)
        if stamp:
            time_stamps.replace_all(new.keyed)
        if all_fitted:
            old.segment.discard()
    new.recheck()
    return None


def _find(old: Identity, options: ImageOptions) -> Format1Store | None:
    segment = Segment.find(old, options.placement)
    return None if segment is None else Format1Store(segment)


def when_written(old: Identity, options: ImageOptions) -> int:
    """Return when a kept file with the old key was last changed, in nanoseconds, or 0 if there is none."""
    place = glob.escape(folder.folder_path(options.placement.directory))
    stamps = map(file_stamp, glob.glob(f"{place}/{old.key}-*{folder.KEPT}"))
    return max((stamp[1] for stamp in stamps if stamp), default=0)


def _remove_outdated(old: Identity, files: FileTable, options: ImageOptions) -> None:
    """Remove what was kept of the same images before they changed, as no call can find it again."""
    directory, root, current = options.placement.directory, files.root, [old]
    if not folder.keeps_older(directory, "images", old.name, up_to_format=1):
        return
    if files.listing is not None:
        # The cache of a whole folder is outdated by any change, and that of a part only by its own files.
        classes = {name: 0 for name in root.storage.folders() if not is_hidden(name)}
        whole = list_classes(root, classes, IMG_EXTENSIONS, options.transient)
        names = xxh3_128()
        for path in files.paths:
            names.update(os.fsencode(path.removeprefix(os.path.join(root.path, "")) + "\0"))
        current = [
            _identity_of_folder(files, whole, options),
            _identity_of_folder(files, files.listing, options, lineage=names.hexdigest()),
        ]
    with folder.open_folder(directory) as home:
        for identity in current:
            home.remove_outdated(identity)


def _identity_of_folder(
    files: FileTable, listing: Listing, options: ImageOptions, lineage: str = ""
) -> Identity:
    identity = Identity("images", files.root.name, listing.digest, len(listing.rows), lineage=lineage)
    return _with_options(identity, options)


def _identity_of_list(files: FileTable, rows: SharedList, options: ImageOptions) -> Identity:
    name, key, paths = files.root.name, fingerprint(rows), _probed_files(files)
    if not files.root.path and paths and all(map(os.path.isabs, _probed_paths(files))):
        name = os.path.commonpath([os.path.dirname(path) for path in paths])
    stamps = tuple(stamp and fingerprint(stamp) for stamp in map(file_stamp, paths))
    return _with_options(Identity("images", name, key, len(files.paths), stamps, lineage=key), options)


def _with_options(identity: Identity, options: ImageOptions) -> Identity:
    how: list[object] = [identity.name, options.image_store.key]
    if (loader := options.loader) is not None:
        how += [qualified_name(loader), getattr(unhooked(loader), "__code__", None)]
    key, lineage = fingerprint([identity.key, how, options.version]), fingerprint([identity.lineage, how])
    return replace(identity, key=key, version=options.version, lineage=lineage)


def _probed_files(files: FileTable) -> list[str]:
    return [os.path.join(files.root.start, path) for path in _probed_paths(files)]


def _probed_paths(files: FileTable) -> list[str]:
    return [files.paths[row] for row in probe_indices(len(files.paths))]
