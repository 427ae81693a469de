"""Giving real stamps to the images that came from a list's cache of format 1.

That cache knew no file's size or time. So its records enter a keyed store with a *time stamp*, which says
that the file was read no later than that. Stores of format 2 may hold such records.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing

from onecopy.datasets.images.files.table import decoded
from onecopy.memory.segments.header import State
from onecopy.memory.segments.segment import BUILD_BYTE
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.storage.folder import stat_file
from onecopy.system.threads import map_io

_IS_TIME = 1 << 63  # Real stamps have 63 bits.
# All files were copied or given another mode after they were read, so their ctime says nothing of their data.
_BY_MTIME = 1 << 62
_CHANGED, _UNSEEN = -1, 0  # in place of a real stamp


def of_list(last_written: int, probed_files: list[str]) -> int:
    """Return the time stamp for the records of a list's cache."""
    all_are_touched = all(os.stat(path).st_ctime_ns > last_written for path in probed_files)
    return _IS_TIME | _BY_MTIME * all_are_touched | last_written


def upgrade(store: KeyedStore, *, for_list: bool) -> None:
    """Deal with the time stamps in a store that a dataset opens.

    Only a list trusts them, since a time cannot show that a whole folder was swapped for an older one.
    """
    if not for_list and any(real > _UNSEEN for _, _, real in _real_stamps(store)):
        store.state[State.TIDIED] = 1  # Tidying would take them for the records of changed files.
        return
    with closing(store.segment.lock(BUILD_BYTE)) as lock:
        lock.acquire()  # One rank looks at the files for all.
        if not store.state[State.STAMPS_CHECKED]:
            replace_all(store)
            store.state[State.STAMPS_CHECKED] = 1


def replace_all(store: KeyedStore) -> None:
    """Give each record its file's stamp, or remove it if the file is newer. One that is away must wait."""
    for key, stored, real in _real_stamps(store):
        if real == _CHANGED and store.stamp(key) == stored:  # Unless it has been read again meanwhile.
            store.remove(key)
        elif real > _UNSEEN:
            store.restamp(key, stored, real)


def _real_stamps(store: KeyedStore) -> Iterator[tuple[bytes, int, int]]:
    """Yield the key, the time stamp and the real stamp of each record that has a time stamp."""
    return map_io(_look_at, (entry for entry in store.notes() if entry[1] & _IS_TIME))


def _look_at(entry: tuple[bytes, int, bytes]) -> tuple[bytes, int, int]:
    key, stored, note = entry
    try:
        path = decoded(note)
        info, file, link = stat_file(path), os.stat(path), os.lstat(path)
    except (OSError, ValueError):
        return key, stored, _UNSEEN
    times = [file.st_mtime_ns, link.st_mtime_ns]
    if (
        not stored & _BY_MTIME
    ):  # `mv`, `cp -p` and `unzip` can put an older file there, which only ctime shows.
        times += [file.st_ctime_ns, link.st_ctime_ns]
    return key, stored, info.exact if max(times) <= stored % _BY_MTIME else _CHANGED
