"""Dropping the records of files that have been deleted or changed, which no dataset will ask for again."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice

from onecopy.datasets.images.files.table import NO_FILE, decoded
from onecopy.errors import OnecopyError
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.storage.base import Storage
from onecopy.system.threads import map_io

_SAMPLE = 64
_TOLERATED_SHARE = 1 / 8


def remove_dead_records(store: KeyedStore, storage: Storage) -> bool:
    """Look at the files of a few records, and at all of them only if that shows many to be dead.

    Returns whether it did. The store gives the room back when it is next opened.
    """
    sample = list(_verdicts(store, storage, _SAMPLE)) if store.segment.is_file else []  # Others end soon.
    if sum(is_dead for _, is_dead in sample) <= _TOLERATED_SHARE * len(sample):
        return False
    for key in [key for key, is_dead in _verdicts(store, storage, None) if is_dead]:
        store.remove(key)
    return True


def _verdicts(store: KeyedStore, storage: Storage, most: int | None) -> Iterator[tuple[bytes, bool]]:
    return map_io(partial(_verdict, storage), (entry for entry in islice(store.notes(), most) if entry[2]))


def _verdict(storage: Storage, entry: tuple[bytes, int, bytes]) -> tuple[bytes, bool]:
    key, stamp, note = entry
    try:
        return key, not storage.stat(decoded(note)).has_stamp(stamp)
    except (FileNotFoundError, NotADirectoryError):
        return key, stamp != NO_FILE
    except (OSError, ValueError, OnecopyError):  # The fault may pass.
        return key, False
