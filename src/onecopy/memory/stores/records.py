"""A store with one slot for each sample, which every process on the machine can read.

1. A slot holds a word of the log: see log.py. It changes by one aligned 8-byte write. The word of a dropped
   record may stay in its slot, and counts as empty.
2. Records are stored under the write lock. A reader changes a slot without it, to mark the record that it
   has just checked as proven or lost. If that overwrites a newer word, space is lost, never data.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onecopy.errors import ArgumentError
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.memory.sizes import format_size
from onecopy.memory.stores import log
from onecopy.memory.stores.log import (
    EMPTY,
    FAILED,
    HEAD,
    HEAD_BYTES,
    UNPROVEN,
    Integers,
    Located,
    RecordLog,
    Words,
)
from onecopy.memory.stores.views import Views

MAX_SAMPLES = 2**32
BLOCK_SLOTS = 1 << 20  # so that work on all slots needs little private memory
_NO_SLOT = np.uint64(2**64 - 1)


class RecordStore:
    """Payloads by slot number. The first one that is stored in a slot stays."""

    # A record's tag is its slot's number XOR this, so that a damaged slot cannot take bytes of a sample
    # for the head of a record. None where records are not tagged by slot.
    _salt: int | None

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.state, self._slots = segment.map_front()
        self._log = RecordLog(segment, self.state)
        self._salt = xxh3_64_intdigest(segment.identity.key.encode())
        if not self.state[State.CHECKED] and (lost := self._log.lock.call(self._distrust_earlier_run)):
            self._log.report_damage(f"is cut short or has a damaged index, and has lost {lost:,} samples")
        self._log.watch_ram()

    @classmethod
    def open(cls, identity: Identity, placement: Placement) -> RecordStore:
        cls.check_length(identity.name, identity.slots)
        return cls(Segment.open(identity, placement))

    @staticmethod
    def check_length(name: str, length: int) -> None:
        if length > MAX_SAMPLES:
            raise ArgumentError(
                f"{name!r} has {length:,} samples, and a cache holds at most {MAX_SAMPLES:,}.",
                remedy="Cache it in parts, and join them with ConcatDataset.",
            )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.segment,)

    def __len__(self) -> int:
        return self.segment.identity.slots

    def duplicate(self) -> RecordStore:
        """Return a handle of the same store that closes on its own."""
        return type(self)(self.segment.duplicate())

    def close(self) -> None:
        self._log.close()
        self.state = self._slots = log.ClosedWords(self.segment)  # type: ignore[assignment]
        self._log = RecordLog(self.segment, self.state)  # The old one would keep the memory mapped.

    def has(self, index: int) -> bool:
        return self._slots[index] > self._log.floor or self._look_up(index) > FAILED

    def has_failed(self, index: int) -> bool:
        return self._slots[index] == FAILED

    def cached(self, indices: Integers) -> NDArray[np.bool_]:
        return np.asarray(self._words_of(indices) > FAILED)

    def empty(self, indices: Integers) -> NDArray[np.bool_]:
        return np.asarray(self._words_of(indices) == EMPTY)

    def count(self, indices: Integers | None = None, *, look: bool = True) -> tuple[int, int]:
        """Return how many of the slots are cached, and how many have failed.

        Without `look` it never touches storage, and a `ListedStore` counts only what it has found so far.
        """
        if look:
            self._look_up_all(indices)
        return count_slots(self._words() if indices is None else self._words()[indices], self._log.floor)

    @property
    def nbytes(self) -> int:
        return self._log.nbytes

    @property
    def given_back_bytes(self) -> int:
        return self.verdicts[State.GIVEN_BACK]

    @property
    def dead_end(self) -> int:
        """A number that grows whenever records are dropped."""
        return self._log.dead_end

    @property
    def verdicts(self) -> memoryview:
        """The state words in which checks count their drops."""
        return self.state

    @property
    def full(self) -> bool:
        return self._log.quota.spent

    def unmap(self) -> None:
        self._log.unmap()

    def read(self, index: int) -> Bytes | None:
        """Return a payload as the caller's own. No page tables outlast it, unlike those of a `view`."""
        word = self._slots[index]
        if word <= FAILED and (word := self._look_up(index)) <= FAILED:
            return None
        return self._payload(self._log.read(word), index, word)

    def view(self, index: int, views: Views) -> Bytes | None:
        """Return a payload in place. Writing to it is a segfault, so it must never reach a user."""
        views.add(self._log)
        word = self._slots[index]
        if word <= FAILED and (word := self._look_up(index)) <= FAILED:
            return None
        return self._payload(self._log.view(word), index, word)

    def locate(self, indices: Integers, views: Views) -> Located:
        """Return where the payloads of many slots lie in one read-only mapping. Each is proven."""
        views.add(self._log)
        words = self._words_of(indices)
        if (unproven := _are_unproven(words)).any():
            for index in indices[unproven].tolist():
                self.view(index, views)
            words = self._words()[indices]
        return self._log.locate(words, self._tags(indices))

    def put(self, index: int, parts: Sequence[Buffer]) -> bool:
        """Store flat buffers as one payload. Returns False if the cache is full."""
        self._check_size(index, parts)
        if not self.full and self._log.lock.call(
            self._append, index, log.make_record(parts, (index ^ (self._salt or 0), 0))
        ):
            self._log.settle(self._slots[index])
            return True
        return self._refuse(index)

    def drop(self, drops: int) -> bool:
        """Forget every payload, as drop number `drops`. Returns False if another process has."""
        return self._log.drop(lambda: self._words().fill(EMPTY), drops)

    def mark_failed(self, index: int, *, discard: bool = False) -> None:
        """Count a sample as failed. With `discard`, forget a record that turned out to be useless."""
        if (word := self._slots[index]) <= self._log.floor or discard:
            self._log.lock.call(self._replace, index, word, FAILED)

    def remove(self, index: int) -> None:
        """Empty a slot. Its record's room is not used again."""
        if (word := self._slots[index]) != EMPTY:
            self._log.lock.call(self._replace, index, word, EMPTY)

    def measure(self, indices: Integers) -> tuple[Integers, Integers]:
        """Return the indices in the order of their records, and the size of each: 0 if it is lost."""
        for index in indices[_are_unproven(self._words_of(indices))].tolist():
            self.read(index)
        words = self._words_of(indices)
        order = words.argsort()
        return indices[order], log.extents(words[order])[1]

    def read_records(self, indices: Integers, sizes: Integers, out: Bytes) -> None:
        """Copy measured records end to end for another store's `put_records`, each tagged with its slot."""
        whole = self._log.read_many(self._words_of(indices), sizes, out)
        heads, words = (np.cumsum(sizes) - sizes) // 8, out.view(np.uint64)
        if (tags := self._tags(indices)) is not None:
            whole &= words[heads] == tags
        words[heads] = np.where(whole, indices.astype(np.uint64), _NO_SLOT)

    def put_records(self, indices: Integers, sizes: Integers, data: Bytes) -> None:
        """Store what `read_records` gave, in one write where all of it is new and fits. Changes `data`."""
        places, words = np.cumsum(sizes) - sizes, data.view(np.uint64)
        sound = words[places // 8] == indices.astype(np.uint64)
        if (tags := self._tags(indices)) is not None and sound.all() and not self.full:
            words[places // 8] = tags
            if self._log.lock.call(self._append_all, indices, sizes, data):
                return
        new = sound & ~self.cached(indices)
        for index, place in zip(indices[new].tolist(), places[new].tolist()):
            length = HEAD.unpack_from(data, place)[1]  # type: ignore[arg-type]
            if not self.put(index, [data[place + HEAD_BYTES : place + HEAD_BYTES + length]]):
                break

    def _look_up(self, index: int) -> int:
        """Return the word of a slot that has no record. A subclass may know of one elsewhere."""
        return EMPTY

    def _look_up_all(self, indices: Integers | None) -> None:
        """Do as `_look_up` for many slots, or for all."""

    def _words(self) -> Words:
        return np.asarray(self._slots[:])

    def _words_of(self, indices: Integers) -> Words:
        self._look_up_all(indices)
        words: Words = self._words()[indices]
        if (floor := self._log.floor) > FAILED:
            words[(words <= floor) & (words != FAILED)] = EMPTY
        return words

    def _tags(self, indices: Integers) -> Words | None:
        return None if self._salt is None else indices.astype(np.uint64) ^ np.uint64(self._salt)

    def _check_size(self, index: int, parts: Sequence[Buffer]) -> None:
        log.check_size(parts, lambda: f"sample {index} of {self.segment.identity.name!r}")

    def _append(self, index: int, record: list[Buffer]) -> bool:
        if self.has(index):
            return True
        size = sum(map(len, record))
        offset = self._log.append_or_give_up(record, size)
        if offset is not None:
            self._slots[index] = log.make_word(offset, size)
        return offset is not None

    def _append_all(self, indices: Integers, sizes: Integers, data: Bytes) -> bool:
        offset = None if self.cached(indices).any() else self._log.append([data], len(data))
        if offset is not None:
            self._words()[indices] = log.make_words(offset + np.cumsum(sizes) - sizes, sizes)
        return offset is not None

    def _refuse(self, index: int) -> bool:
        self._replace(index, FAILED, EMPTY)  # The load itself has worked.
        self._log.warn_full(
            lambda: f"{format_size(self.nbytes)}, with {self.count(look=False)[0]:,} of {len(self):,} samples"
        )
        return False

    def _payload(self, record: Bytes | None, index: int, word: int) -> Bytes | None:
        if record is not None:
            tag, length, _, _, _ = HEAD.unpack_from(record)  # type: ignore[arg-type]
            payload, salt = record[HEAD_BYTES : HEAD_BYTES + length], self._salt
            if len(payload) == length and (salt is None or tag == index ^ salt):
                if not word & UNPROVEN:
                    return payload
                if self._prove(record, index, word):
                    self._replace(index, word, word ^ UNPROVEN)
                    return payload
        if self._log.is_dropped(word):
            self._replace(index, word, EMPTY)
        else:
            self._forget(index, word)
            self._log.report_damage(f"has a damaged record (sample {index})")
        return None

    def _prove(self, record: Bytes, index: int, word: int) -> bool:
        return log.is_intact(record)

    def _forget(self, index: int, word: int) -> None:
        self._replace(index, word, EMPTY)

    def _replace(self, index: int, old: int, new: int) -> None:
        if self._slots[index] == old:
            self._slots[index] = new

    def _distrust_earlier_run(self) -> int:
        """Mark what an earlier run left as unproven, since it may have ended in a power cut.

        Returns how many samples are lost.
        """
        lost = 0
        if self.segment.is_file and not self.state[State.CHECKED]:
            for start in range(0, len(self), BLOCK_SLOTS):
                block = self._words()[start : start + BLOCK_SLOTS]
                if block.any():
                    words = block.copy()
                    inside = log.lie_in_body(words, self.segment)
                    lost += int(np.count_nonzero(~inside & (words > FAILED)))
                    block[:] = np.where(inside, words | UNPROVEN, EMPTY)
        self.state[State.CHECKED] = 1
        return lost


def _are_unproven(words: Words) -> NDArray[np.bool_]:
    return np.asarray((words & UNPROVEN > 0) & (words > FAILED))


def count_slots(words: Words, floor: int) -> tuple[int, int]:
    """Count from the slots themselves: a counter beside them would be wrong after a kill."""
    cached = failed = 0
    for start in range(0, len(words), BLOCK_SLOTS):
        block = words[start : start + BLOCK_SLOTS]
        cached += int(np.count_nonzero(block > floor))
        failed += int(np.count_nonzero(block == FAILED))
    return cached, failed
