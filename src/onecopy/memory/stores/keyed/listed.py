"""A listing's view of a keyed store: slots by row number, which point to the store's records.

The slots lie in a segment of their own, which the listing's users on the machine share and which is
never kept. A slot is filled when it is first asked for, so a later hit costs what a `RecordStore`'s does.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import SLOTS_KIND, Identity, State, inode_digest
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores import log
from onecopy.memory.stores.keyed.index import KEY, REMOVED, Slot
from onecopy.memory.stores.keyed.store import KeyedStore
from onecopy.memory.stores.log import EMPTY, FAILED, Integers, Words
from onecopy.memory.stores.records import RecordStore

_BLOCK_SLOTS = 1 << 18
_SLOW_SEARCH_SECONDS = 0.2


class Entries(Protocol):
    """What a listing knows of its rows. It must pickle."""

    def keys(self, slots: Integers) -> Words:
        """Return the rows' keys, as an (n, 2) array."""

    def stamps(self, slots: Integers) -> Words:
        """Return the stamps that the rows' entries should have. 0 accepts any."""

    def stamps_now(self, slots: Integers) -> tuple[Words, Words]:
        """Look at the files again. Return their stamps, and those that earlier releases would give them."""

    def note(self, slot: int) -> bytes:
        """Return what is stored beside a row's payload, for `KeyedStore.notes`."""


class ListedStore(RecordStore):
    """The rows of one listing in a keyed store. It owns its handle of that store."""

    def __init__(self, keyed: KeyedStore, segment: Segment, entries: Entries) -> None:
        """Use `over`."""
        if segment.identity.evidence != inode_digest(keyed.segment.inode()) or not _same_run(keyed, segment):
            # Unpickled after all its users had ended: the slots would point into another file.
            segment = _open_slots(keyed, segment.identity)
        self.keyed, self.segment, self.entries = keyed, segment, entries
        self.state, self._slots = segment.map_front()
        self._log, self._salt = keyed.log, None
        # The last search for many slots: which, at what version of the store, and until when it will do.
        self._searched: tuple[weakref.ref[Integers] | None, tuple[int, int], float] = None, (0, 0), 0.0

    @classmethod
    def over(cls, keyed: KeyedStore, listing: Identity, entries: Entries) -> ListedStore:
        """Find or create the machine's slots for a listing, whose key must cover its rows and their order."""
        cls.check_length(listing.name, listing.slots)
        slots = keyed.index.slots
        slots[Slot.LONGEST_LISTING] = max(slots[Slot.LONGEST_LISTING], listing.slots)
        return cls(keyed, _open_slots(keyed, listing), entries)

    def __reduce__(self) -> tuple[object, ...]:
        return ListedStore, (self.keyed, self.segment, self.entries)

    def duplicate(self) -> ListedStore:
        return ListedStore(self.keyed.duplicate(), self.segment.duplicate(), self.entries)

    def close(self) -> None:
        self.segment.close()
        self.keyed.close()
        self._log = self.keyed.log
        self.state = self._slots = log.ClosedWords(self.segment)  # type: ignore[assignment]

    @property
    def nbytes(self) -> int:
        return self.keyed.nbytes

    def put(self, index: int, parts: Sequence[Buffer], stamp: int | None = None) -> bool:
        """Store flat buffers as a row's payload. `stamp` is that of what was read, if not the row's own."""
        self._check_size(index, parts)
        if not self.full:
            key = self._key(index)
            stamp = int(self.entries.stamps(np.array([index]))[0]) if stamp is None else stamp
            record = log.make_record(parts, KEY.unpack(key), self.entries.note(index))
            if self._log.lock.call(self._append_keyed, index, key, stamp, record):
                return True
        return self._refuse(index)

    def mark_failed(self, index: int, *, discard: bool = False) -> None:
        if discard and (word := self._slots[index]) > FAILED:
            self.keyed.remove(self._key(index), word)
        super().mark_failed(index, discard=discard)

    @property
    def verdicts(self) -> memoryview:
        return self.keyed.state

    def drop(self, drops: int) -> bool:
        is_first = self.keyed.drop(drops)
        self.recheck()
        return is_first

    def recheck(self) -> None:
        """Empty the slots, so that each row's stamp is compared with its entry's again."""
        for start in range(0, len(self), _BLOCK_SLOTS):
            block = self._words()[start : start + _BLOCK_SLOTS]
            block[block > FAILED] = EMPTY
        self.state[State.STORED] = 0
        self.state[State.RECHECKS] += 1

    def _key(self, index: int) -> bytes:
        return self.entries.keys(np.array([index])).tobytes()

    def _append_keyed(self, index: int, key: bytes, stamp: int, record: list[Buffer]) -> bool:
        before = self.keyed.state[State.STORED]
        # Ours is counted first, or a reader in between would take the entry for another listing's.
        own = self.state[State.STORED] = self.state[State.STORED] + 1
        if word := self.keyed.append(key, stamp, record):
            self._slots[index] = word
        if self.keyed.state[State.STORED] == before and self.state[State.STORED] == own:
            self.state[State.STORED] = own - 1
        return bool(word)

    def _version(self) -> tuple[int, int]:
        """Return what changes whenever an empty slot may have gained an entry: 0 first, if none can have."""
        return self.keyed.state[State.STORED] - self.state[State.STORED], self.state[State.RECHECKS]

    def _look_up(self, index: int) -> int:
        key = self._key(index)
        _, stored, word = self.keyed.index.find(*KEY.unpack(key))
        if word <= REMOVED:
            return EMPTY
        if not self._are_current(np.array([index]), np.array([stored], np.uint64))[0]:
            return EMPTY
        self._slots[index] = word
        return word

    def _look_up_all(self, indices: Integers | None) -> None:
        version, started = self._version(), time.monotonic()
        searched, searched_version, good_until = self._searched
        if searched is None or (indices is not None and searched() is indices):
            # While another listing fills the store, a slow search is not repeated at every count.
            recent = started < good_until and version[1] == searched_version[1]
            if version == searched_version or (recent and (searched is None) == (indices is None)):
                return
        if version[0] <= 0:
            return
        length = len(self) if indices is None else len(indices)
        for start in range(0, length, _BLOCK_SLOTS):
            end = min(start + _BLOCK_SLOTS, length)
            slots = np.arange(start, end) if indices is None else indices[start:end]
            if len(slots := slots[self._words()[slots] <= self._log.floor]):
                self._link(slots)
        seconds = time.monotonic() - started
        if indices is None or seconds > _SLOW_SEARCH_SECONDS:
            good_until = started + 10 * seconds if seconds > _SLOW_SEARCH_SECONDS else 0.0
            self._searched = None if indices is None else weakref.ref(indices), version, good_until

    def _link(self, slots: Integers) -> None:
        stored, words = self.keyed.index.find_many(self.entries.keys(slots))
        if not (present := words != EMPTY).any():
            return
        slots, stored, words = slots[present], stored[present], words[present]
        current = self._are_current(slots, stored)
        self._words()[slots[current]] = words[current]

    def _are_current(self, slots: Integers, stored: Words) -> NDArray[np.bool_]:
        """An entry may be newer than the listing. One with an earlier release's stamp gets today's."""
        stamps = self.entries.stamps(slots)
        current: NDArray[np.bool_] = (stamps == 0) | (stamps == stored)
        if len(others := np.flatnonzero(~current)):
            now, earlier = self.entries.stamps_now(slots[others])
            current[others] = (stored[others] == now) | (stored[others] == earlier)
            for at in np.flatnonzero((stored[others] == earlier) & (earlier != now)).tolist():
                self.keyed.restamp(self._key(int(slots[others[at]])), int(earlier[at]), int(now[at]))
        return current

    def _prove(self, record: Bytes, index: int, word: int) -> bool:
        return self.keyed.prove(record, self._key(index), word)

    def _forget(self, index: int, word: int) -> None:
        self.keyed.remove(self._key(index), word)
        super()._forget(index, word)


def _open_slots(keyed: KeyedStore, listing: Identity) -> Segment:
    """Open the slots of a listing. They hold for one file, and only until its last user has left."""
    inode, run = inode_digest(keyed.segment.inode()), f"{keyed.state[State.RUN]:x}"
    key = xxh3_128_hexdigest(f"{listing.key} {inode} {run}".encode())
    identity = replace(listing, kind=SLOTS_KIND, key=key, evidence=inode, lineage=run)
    return Segment.open(identity, Placement(directory=keyed.segment.placement.directory), or_in_ram=True)


def _same_run(keyed: KeyedStore, slots: Segment) -> bool:
    return slots.identity.lineage == f"{keyed.state[State.RUN]:x}"
