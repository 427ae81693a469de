"""A store whose keys nobody lists first, which every process on the machine can read.

1. A key is a digest of 16 bytes, and is compared in full. Its stamp is a number that stands for the state
   of what was read, such as a file's size and time. A new stamp replaces the entry.
2. Readers take no lock. Writers append a record and then set its cell, under the write lock.
3. A replaced record stays where it is until it is dropped or nobody has the store open, so its word can be
   kept. Only a store in which nobody keeps words may `purge` or `discard` records.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import STAMPS_KIND, Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import READERS_BYTE, Segment
from onecopy.memory.sizes import format_size
from onecopy.memory.stores import log
from onecopy.memory.stores.keyed import upkeep
from onecopy.memory.stores.keyed.index import KEY, LOW, REMOVED, SLOTS, CellTable, KeyIndex, Slot
from onecopy.memory.stores.log import EMPTY, HEAD, HEAD_BYTES, UNIT, UNPROVEN, RecordLog, Words
from onecopy.system import locks

_ZEROS_BYTES = 1 << 20
_REMOVALS = int(State.REMOVALS)


class KeyedStore:
    """Payloads by key. A stamp of 0 in a lookup accepts any entry."""

    def __init__(self, segment: Segment) -> None:
        """Use `open`."""
        self._attach(segment, *segment.map_front())
        if not self.state[State.CHECKED] and (lost := self.log.lock.call(self._take_over)):
            self.log.report_damage(f"is cut short or has a damaged index, and has lost {lost:,} entries")
        locks.hold_shared(segment.fd, READERS_BYTE)
        if segment.identity.kind != STAMPS_KIND:
            self.log.watch_ram()

    def _attach(self, segment: Segment, state: memoryview, slots: memoryview) -> None:
        self.segment, self.state = segment, state
        self.index = KeyIndex(segment, state, slots)
        self.log = RecordLog(segment, state, lambda: slots[Slot.FREED_BYTES], self.index.extents)

    @staticmethod
    def identity(identity: Identity) -> Identity:
        """Return what the segment of such a store has."""
        return replace(identity, slots=SLOTS, keyed=True)

    @classmethod
    def open(cls, identity: Identity, placement: Placement) -> KeyedStore:
        while True:
            store = cls(Segment.open(cls.identity(identity), placement))
            if not store.state[State.REPLACED] or os.fstat(store.segment.fd).st_nlink:
                return store
            store.close()  # A compacted copy has taken this file's place.

    @classmethod
    def find(cls, identity: Identity, placement: Placement) -> KeyedStore | None:
        """Like `open`, but create none."""
        segment = Segment.find(cls.identity(identity), placement)
        if segment is None:
            return None
        with closing(segment):
            return cls.open(segment.identity, placement)

    def __reduce__(self) -> tuple[object, ...]:
        return KeyedStore, (self.segment,)

    def duplicate(self) -> KeyedStore:
        """Return a handle of the same store that closes on its own."""
        return KeyedStore(self.segment.duplicate())

    def close(self) -> None:
        self.log.close()
        closed = log.ClosedWords(self.segment)
        self._attach(self.segment, closed, closed)  # type: ignore[arg-type]

    def count(self) -> int:
        """Count the entries in the index itself, since a counter may be wrong after a kill."""
        while True:
            table, count = self.index.table, sum(map(len, self.index.entries()))
            if table == self.index.table:
                return count

    @property
    def nbytes(self) -> int:
        """The room that the records take, without the index."""
        return max(0, self.log.nbytes - self.index.table.extent[1])

    @property
    def full(self) -> bool:
        return self.log.quota.spent

    def has(self, key: bytes, stamp: int = 0) -> bool:
        stored = self.stamp(key)
        return stored is not None and stamp in (0, stored)

    def stamp(self, key: bytes) -> int | None:
        """Return the stamp of a key's entry, if it has one."""
        _, stamp, word = self.index.find(*KEY.unpack(key))
        return stamp if word > REMOVED else None

    def get(self, key: bytes, stamp: int = 0) -> Bytes | None:
        """Return a key's payload as the caller's own."""
        low, high = KEY.unpack(key)
        removals = self.state[_REMOVALS]
        _, stored, word = self.index.find(low, high)
        if word <= REMOVED or (stamp and stamp != stored):
            return None
        record = self.log.read(word)
        if self.state[_REMOVALS] != removals:  # Its room may have been given back meanwhile.
            return self.get(key, stamp)
        if record is not None:
            tag, length, _, _, second_tag = HEAD.unpack_from(record)  # type: ignore[arg-type]
            if self.prove(record, key, word) if word & UNPROVEN else tag == low and second_tag == high:
                return record[HEAD_BYTES : HEAD_BYTES + length]
        self.remove(key, word)
        if not self.log.is_dropped(word):
            self.log.report_damage("has a damaged record")
        return None

    def read_part(self, key: bytes, stamp: int, start: int, *outs: memoryview) -> int | None:
        """Fill buffers from some way into a key's payload, and return the whole payload's length."""
        removals = self.state[_REMOVALS]
        _, stored, word = self.index.find(*KEY.unpack(key))
        if word <= REMOVED or stamp != stored or (word & UNPROVEN and self.get(key, stamp) is None):
            return None
        head = memoryview(bytearray(HEAD_BYTES))
        if not (self.log.read_part(word, 0, head) and self.log.read_part(word, HEAD_BYTES + start, *outs)):
            return None
        if self.state[_REMOVALS] != removals:
            return self.read_part(key, stamp, start, *outs)
        low, length, _, _, high = HEAD.unpack(head)
        return length if KEY.pack(low, high) == key else None

    def put(self, key: bytes, parts: Sequence[Buffer], stamp: int = 0, note: bytes = b"") -> bool:
        """Store flat buffers as a key's payload, with a note for `notes`. Returns False if it is full."""
        log.check_size(parts, lambda: f"a result for {self.segment.identity.name!r}")
        if not self.full:
            record = log.make_record(parts, KEY.unpack(key), note)
            if word := self.log.lock.call(self.append, key, stamp, record):
                self.log.settle(word)
                return True
        self.log.warn_full(lambda: f"{format_size(self.nbytes)}, with {self.count():,} entries")
        return False

    def remove(self, key: bytes, word: int | None = None) -> None:
        """Remove a key's entry: only if it is still the record `word`, where that is given."""
        self.log.lock.call(self._remove, key, word)

    def restamp(self, key: bytes, old: int, new: int) -> bool:
        """Give an entry another stamp, if it has the old one."""

        def under_lock() -> bool:
            low, high = KEY.unpack(key)
            place, stamp, word = self.index.find(low, high)
            return word > REMOVED and stamp in (old, new) and self.index.write(place, low, high, new, word)

        return self.stamp(key) in (old, new) and self.log.lock.call(under_lock)

    def drop(self, drops: int) -> bool:
        """Remove every entry, as drop number `drops`. Returns False if another process has."""

        def forget() -> None:
            slots = self.index.slots
            self.index.clear()
            slots[Slot.ENTRIES] = slots[Slot.USED_CELLS] = 0
            slots[Slot.FREED_BYTES] = self.segment.size() - self.segment.identity.body_offset
            self.state[State.REMOVALS] += 1

        return self.log.drop(forget, drops)

    def purge(self, note: bytes) -> int:
        """Remove the entries with a note, give back their room, and return their number."""
        keys = [key for key, _, held in self.notes() if held == note]
        self.discard(keys)
        return len(keys)

    def discard(self, keys: Sequence[bytes]) -> None:
        """Remove entries, and give back their room."""
        words = np.array([self.log.lock.call(self._remove, key, None) for key in keys], np.uint64)
        offsets, sizes = log.extents(np.sort(words[words != EMPTY]))

        def give_back() -> None:
            self.state[State.REMOVALS] += 1
            self.index.slots[Slot.FREED_BYTES] += int(sizes.sum())
            self.state[State.FULL] = 0

        if len(offsets):
            self.log.lock.call(give_back)
            for offset, size in log.runs(offsets, sizes):
                self.segment.punch(offset, size)

    def notes(
        self, among: Callable[[Words], NDArray[np.bool_]] | None = None
    ) -> Iterator[tuple[bytes, int, bytes]]:
        """Yield each entry's key, stamp and note. The order is that of the keys, and so as good as random.

        `among` chooses entries by the low halves of their keys. A note is not matched to its checksum.
        """
        for cells in self.index.entries():
            chosen = cells if among is None else cells[among(cells[:, LOW])]
            for low, check, stamp, word in map(np.ndarray.tolist, chosen):
                note = self.log.read_note(word)
                if not self.log.is_dropped(word):
                    yield KEY.pack(low, check ^ stamp ^ word >> 1), stamp, note

    def prove(self, record: Bytes, key: bytes, word: int) -> bool:
        """Match an unproven record to its key and checksum, so that no other reader need do so."""
        low, high = KEY.unpack(key)
        tag, _, _, _, second_tag = HEAD.unpack_from(record)  # type: ignore[arg-type]
        if (tag, second_tag) != (low, high) or not log.is_intact(record):
            return False
        place, stamp, found = self.index.find(low, high)
        if found == word:
            self.index.write(place, low, high, stamp, word ^ UNPROVEN)
        return True

    def append(self, key: bytes, stamp: int, record: list[Buffer]) -> int:
        """Store a record unless the key has one, and return its word or EMPTY. Call it under the lock."""
        low, high = KEY.unpack(key)
        index, slots = self.index, self.index.slots
        place, stored, old = index.find(low, high)
        if old > REMOVED and stamp in (0, stored):
            return old
        if old == EMPTY and (not place or slots[Slot.USED_CELLS] >= index.table.most_used_cells):
            if not self._grow():
                return EMPTY
            place, _, old = index.find(low, high)
        size, table = sum(map(len, record)), slots[Slot.TABLE]
        if not place or (offset := self.log.append_or_give_up(record, size)) is None:
            return EMPTY
        if table != slots[Slot.TABLE]:  # It grew while this process was stopped.
            place, _, old = index.find(low, high)
        if not place or not index.write(place, low, high, stamp, word := log.make_word(offset, size)):
            return EMPTY
        slots[Slot.USED_CELLS] += old == EMPTY
        slots[Slot.ENTRIES] += old <= REMOVED
        self.state[State.STORED] += 1
        return word

    def _remove(self, key: bytes, word: int | None) -> int:
        """Return the word of what was removed, or EMPTY."""
        low, high = KEY.unpack(key)
        place, _, found = self.index.find(low, high)
        if found <= REMOVED or (word is not None and word | UNPROVEN != found | UNPROVEN):
            return EMPTY
        self.index.write(place, low, high, 0, REMOVED)
        self.index.slots[Slot.ENTRIES] = max(0, self.index.slots[Slot.ENTRIES] - 1)
        return found

    def _grow(self) -> bool:
        """Move the entries to a new table. Returns False if there is no room for one."""
        index, old, entries = self.index, self.index.table, self.count()
        size = CellTable.at(0, entries).extent[1]
        whole, rest = divmod(size, _ZEROS_BYTES)
        index.slots[Slot.NEXT_TABLE] = CellTable.at(-(-self.segment.size() // UNIT) * UNIT, entries).word
        start = self.log.append_or_give_up([bytes(_ZEROS_BYTES)] * whole + [bytes(rest)], size)
        if start is None:
            index.slots[Slot.NEXT_TABLE] = 0
            return False
        new = CellTable.at(start, entries)
        index.slots[Slot.NEXT_TABLE] = new.word
        if (count := index.fill(new, index.entries())) is None:
            self.log.quota.give_up(0)
        elif index.table == old:  # Or another process has done it, while this one was stopped.
            index.slots[Slot.ENTRIES] = index.slots[Slot.USED_CELLS] = count
            index.slots[Slot.TABLE], new = new.word, old
        index.slots[Slot.FREED_BYTES] += new.extent[1]
        self.segment.punch(*new.extent)
        return count is not None

    def _take_over(self) -> int:
        """Make a new segment, or one of an earlier run, ready for use. Returns how many entries are lost."""
        if self.state[State.CHECKED]:
            return 0
        lost = 0
        if self.segment.is_file:
            self.index.slots[Slot.NEXT_TABLE] = 0
            lost = upkeep.distrust_earlier_run(self.index)
            upkeep.reclaim(self.index, self.state)
        self.state[State.STORED] = self.index.slots[Slot.ENTRIES]
        self.state[State.RUN] = int.from_bytes(os.urandom(8), "little")
        self.state[State.CHECKED] = 1
        return lost
