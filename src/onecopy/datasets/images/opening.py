"""Finding the store that a dataset shares with every other over the same root, with the same options."""

from __future__ import annotations

import itertools
import os
from contextlib import closing
from dataclasses import replace

import numpy as np

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.dead_records import remove_dead_records
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.files.watched_store import WatchedStore
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.own_loader.cache import CustomLoaderCache
from onecopy.datasets.images.own_loader.probes import LoaderProbes
from onecopy.identity.hashing import fingerprint
from onecopy.identity.scope import Scope
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import FORMAT_VERSION, Identity, State, is_first
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.memory.stores.keyed.index import STAMP
from onecopy.readers.libraries import is_reader
from onecopy.storage.urls import is_url

_ROWS_FOR_A_NAME = 1024
_LEVELS_ABOVE = 3


def open_cache(
    files: FileTable,
    options: ImageOptions,
    *,
    tidy: bool = False,
    given_rows: object = None,
    scope: Scope | None = None,
) -> ImageCache:
    """Open the cache of some files.

    Args:
        tidy: Lets dead records make room first. It needs the files to be within reach.
        given_rows: A list's rows, before `is_valid_file` chose among them. Older keys may need them.
        scope: That of a pickled dataset with a loader of the user's.
    """
    ListedStore.check_length(files.root.name, len(files.paths))
    probes = None if options.loader is None else LoaderProbes(files, options.loader, scope)
    is_oldest = files.root.local and keeps_older(options.placement.directory, "images", up_to_format=1)
    if is_oldest:
        from onecopy.migrations import image_stores

        store = image_stores.open_store(files, options, probes, given_rows, tidy=tidy)
    else:
        store = open_store(files, options, probes, tidy=tidy)
    cache = cache_over(store, files, options, probes)
    if probes is None and (is_oldest or store.keyed.segment.identity.format_version < FORMAT_VERSION):
        from onecopy.migrations import clipped_images

        clipped_images.remove(cache)
    return cache


def cache_over(
    store: ListedStore, files: FileTable, options: ImageOptions, probes: LoaderProbes | None
) -> ImageCache:
    if probes is None:
        return ImageCache(store, files, options)
    return CustomLoaderCache(store, files, options, probes, open_store)


def store_identity(name: str, options: ImageOptions, loader: object = None, number: int = 0) -> Identity:
    """Describe the store of a root. `number` tells apart those of loaders that look alike."""
    key = fingerprint([name, [options.image_store.key, options.version, loader], number])
    form = options.image_store.describe(own_loader=loader is not None)
    return Identity("images", name, key, version=options.version, form=form)


def open_store(
    files: FileTable, options: ImageOptions, probes: LoaderProbes | None, *, tidy: bool = False
) -> ListedStore:
    keyed = _open_keyed(_names(files), options, probes)
    if _has_older_stamps(keyed):
        from onecopy.migrations import time_stamps

        time_stamps.upgrade(keyed, for_list=files.listing is None)
    if tidy and is_first(keyed.state, State.TIDIED) and remove_dead_records(keyed, files.root.storage):
        keyed.close()
        keyed = KeyedStore.open(keyed.segment.identity, keyed.segment.placement)
    key = fingerprint([files.digest, files.listing and files.listing.exact_digest])
    listing = replace(keyed.segment.identity, key=key, slots=len(files.paths), keyed=False, note="")
    store = (WatchedStore if files.root.local else ListedStore).over(keyed, listing, files)
    store.state[State.TIDIED] |= keyed.state[State.TIDIED]
    if files.listing is None:  # A file may have changed since a job that is still running looked at it.
        store.recheck()
    return store


def _has_older_stamps(keyed: KeyedStore) -> bool:
    """Our stamps have 63 bits. Only a file of format 2 may hold others, and one look holds for the run."""
    if keyed.segment.identity.format_version > 2 or keyed.state[State.STAMPS_CHECKED]:
        return False
    if any(int(cells[:, STAMP].max()) >> 63 for cells in keyed.index.entries()):
        return True
    keyed.state[State.STAMPS_CHECKED] = 1
    return False


def _open_keyed(names: list[str], options: ImageOptions, probes: LoaderProbes | None) -> KeyedStore:
    """The results of a user's loader belong to its job, unless the call vouches for them or they are kept."""
    placement, number, discarded = options.placement, 0, False
    is_shared = probes is None or is_reader(probes.loader) or Scope.of(options.version, placement).is_shared
    if probes and probes.evidence.opaque:  # No later run could find it.
        placement = replace(placement, keep=False)
    while True:
        identities = [store_identity(name, options, probes and probes.key, number) for name in names]
        find = KeyedStore.find if is_shared else _find_kept
        keyed = next((found for each in identities if (found := find(each, placement)) is not None), None)
        if keyed is None and probes and not is_shared:
            own = probes.of_call(store_identity(names[0], options, probes.key))
            return KeyedStore(probes.scope.open_own(KeyedStore.identity(own), placement))
        if keyed is None:
            keyed = KeyedStore.open(replace(identities[0], note=probes.note() if probes else ""), placement)
        if verdict := probes is None or probes.agree_with(keyed.segment):
            return keyed
        keyed.close()
        # Two loaders may look alike and yet give other samples. The later one then takes the next store.
        if discarded := verdict is None and is_shared and not discarded:
            keyed.segment.discard()
        else:
            number += 1


def _find_kept(identity: Identity, placement: Placement) -> KeyedStore | None:
    if (segment := Segment.find_kept(KeyedStore.identity(identity), placement)) is None:
        return None
    with closing(segment):
        return KeyedStore.open(segment.identity, placement)


def _names(files: FileTable) -> list[str]:
    """Return the roots whose store may serve. A new store is named by the first.

    A list without a root may come from a dataset with one, so it looks around the folder of its files.
    """
    root, paths = files.root, files.paths
    if root.path or not paths:
        return [root.name]
    rows = np.linspace(0, len(paths) - 1, min(len(paths), _ROWS_FOR_A_NAME), dtype=int)
    some = [paths[row] for row in rows.tolist()]
    spelled = [root.full_name(path) if is_url(path) else root.absolute(path) for path in some]
    common = os.path.commonprefix(spelled).rpartition("/")[0]  # noqa: RUF071 (cut back to a whole name)
    if any(map(is_url, some)):
        return ["/".join(common.split("/")[:3]) if is_url(common) else "URLs"]
    start = os.path.realpath(common or "/")
    around = itertools.accumulate(range(_LEVELS_ABOVE), lambda path, _: os.path.dirname(path), initial=start)
    return list(dict.fromkeys(around if all(map(os.path.isabs, some)) else [root.name, *around]))
