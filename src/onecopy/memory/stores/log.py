"""The body of a store: records, which are appended and never change. See docs/format.md.

1. A record is complete before a word points to it, so a killed writer costs space, never data.
2. Records are written with O_APPEND, so two writers never overlap even if one of them was stopped in the
   middle and the other went on without the lock. The lock saves space: it keeps a sample from being
   stored twice, and the budget exact.
3. Readers take no lock. They reach a record's bytes through the offset in its word, and that dependency
   orders the two reads on every processor.
4. What an earlier run left in a file is unproven until a reader has matched it to its checksum.
5. Records are dropped oldest first, by moving the mark `DEAD_END` on. One below it is gone, whatever word
   still leads to it. Only the holder of the drop lock moves the mark, and only then punches a hole.
6. Offsets are never used twice, so a dropped record turns to zeros and never to another's bytes. Who copies a
   record looks at the mark afterwards. Who views one does so once the work is done: see views.py.
   A large record is handed out as a mapping, and stays until that ends: see segments/pins.py.
"""

from __future__ import annotations

import mmap
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from onecopy.errors import SampleError, warn
from onecopy.memory import pressure
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.pages import move_to_huge_pages
from onecopy.memory.segments import pins
from onecopy.memory.segments.header import HEADER_BYTES, MOST_DROPS, State, is_first, may_be_payer
from onecopy.memory.segments.segment import DROP_BYTE, WRITE_BYTE, Segment
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.quota import Quota
from onecopy.system.locks import call_if_free
from onecopy.system.urgent_calls import seek_end

Words = NDArray[np.uint64]
Integers = NDArray[np.int64]

MAX_RECORD_BYTES = 10**9
_LEAST_SETTLED_BYTES = 8 << 20  # Moving to huge pages takes longer than writing, and gains little below this.
_MOST_PUNCHED_BYTES = 1 << 30  # at a time, since no Python code runs meanwhile

# A word is 0 (empty), 1 (no record), or offset / 64 << 25 | size / 64 << 1 | unproven.
EMPTY, FAILED, UNPROVEN = 0, 1, 1
UNIT = 64
_OFFSET_SHIFT = 25
FLOOR_SHIFT = _OFFSET_SHIFT - 6  # from an offset, which is a multiple of 64, to its place in a word
_SIZE_MASK = (1 << 24) - 1
_MAX_OFFSET = UNIT << (64 - _OFFSET_SHIFT)

# A tag, the lengths of the payload and of the note after it, the checksum of both, and a second tag.
HEAD = struct.Struct("<QIIQQ")
HEAD_BYTES = HEAD.size
_DEAD_END = int(State.DEAD_END)


class Located(NamedTuple):
    """Payloads in one mapping. Writing to it is a segfault, so it must never reach a user."""

    mapping: Bytes
    offsets: Integers
    lengths: Integers  # -1 where there is no payload


class RecordLog:
    """Reads and appends records.

    An index may lie in the body too. Its owner then says how many bytes it has `freed` itself, and which
    `extents` must outlast the records around them.
    """

    def __init__(
        self,
        segment: Segment,
        state: memoryview,
        freed: Callable[[], int] = int,
        extents: Callable[[], pins.Extents] = tuple,
    ) -> None:
        self.segment = segment
        self.lock = segment.lock(WRITE_BYTE)
        self._drop_lock = segment.lock(DROP_BYTE)
        self.quota = Quota(segment, state, _MAX_OFFSET, partial(_freed_bytes, segment, state, freed, extents))
        self._state, self._extents = state, extents
        self._known_size = self._punched_end = 0
        self._pinned_bytes = 0  # that the last punch had to leave
        self._mapping: Bytes = np.empty(0, np.uint8)
        self._mapper = pins.Mapper()
        self._damage_reported = False

    def close(self) -> None:
        pressure.forget(self)
        # None may write or punch through a number that is about to name another file.
        with self.lock.threads, self._drop_lock.threads:
            self.segment.close()
        self.lock.close()
        self._known_size = 0
        self.unmap()

    def unmap(self) -> None:
        self._mapping = np.empty(0, np.uint8)

    @property
    def nbytes(self) -> int:
        """The room that the body takes."""
        return self.segment.size() - self.segment.identity.body_offset - self.quota.freed()

    @property
    def dead_end(self) -> int:
        return self._state[_DEAD_END]

    @property
    def floor(self) -> int:
        return floor_of(self._state)

    def read(self, word: int) -> Bytes | None:
        """Return a record as the caller's own, or None if it is dropped or the file is cut short."""
        offset, size = _extent(word)
        if not size or (offset + size > self._known_size and not self._reaches(offset + size)):
            return None
        if (
            size >= pins.LEAST_MAPPED_BYTES
            and (mapped := self._mapper.map(self.segment.fd, offset, size)) is not None
        ):
            return mapped if offset >= self._state[_DEAD_END] else None
        record = np.empty(size, np.uint8)
        is_whole = os.preadv(self.segment.fd, [record], offset) == size  # type: ignore[list-item]
        return record if is_whole and offset >= self._state[_DEAD_END] else None

    def read_part(self, word: int, start: int, *outs: memoryview) -> bool:
        """Fill buffers from some way into a record. Returns False if that is dropped or lies outside it."""
        offset, size = _extent(word)
        length = sum(map(len, outs))
        is_whole = start + length <= size and os.preadv(self.segment.fd, outs, offset + start) == length
        return is_whole and offset >= self._state[_DEAD_END]

    def view(self, word: int) -> Bytes | None:
        """Like `read`, but return the record in place. See `Views`."""
        offset, size = _extent(word)
        if not size or ((end := offset + size) > self._known_size and not self._reaches(end)):
            return None
        return self._mapped(end)[offset:end] if offset >= self._state[_DEAD_END] else None

    def is_dropped(self, word: int) -> bool:
        return bool((word >> _OFFSET_SHIFT) * UNIT < self._state[_DEAD_END])

    def read_note(self, word: int) -> bytes:
        offset, size = _extent(word)
        head = os.pread(self.segment.descriptor(), HEAD_BYTES, offset).ljust(HEAD_BYTES, b"\0")
        _, length, note_length, _, _ = HEAD.unpack(head)
        if HEAD_BYTES + length + note_length > size:
            return b""
        return os.pread(self.segment.fd, note_length, offset + HEAD_BYTES + length)

    def locate(self, words: Words, tags: Words | None) -> Located:
        """Find the payloads of many proven records, and check their first tags if those are given."""
        offsets, sizes = extents(words)
        end = int((offsets + sizes).max(initial=0))
        if end > self._known_size:
            self._reaches(end)
        found = (sizes > 0) & (words & np.uint64(UNPROVEN) == 0) & (offsets + sizes <= self._known_size)
        found &= offsets >= self._state[_DEAD_END]
        offsets *= found
        end = max(min(end, self._known_size), UNIT)
        # Whatever prints the variables of a traceback would die of SIGBUS on a page beyond the file.
        mapping = self._mapped(end)[: end + -end % mmap.PAGESIZE]
        lengths = mapping.view(np.uint32)[offsets // 4 + 2].astype(np.int64)
        found &= lengths <= sizes - HEAD_BYTES
        if tags is not None:
            found &= mapping.view(np.uint64)[offsets // 8] == tags
        return Located(mapping, offsets + HEAD_BYTES, np.where(found, lengths, -1))

    def read_many(self, words: Words, sizes: Integers, out: Bytes) -> NDArray[np.bool_]:
        """Copy records of the expected sizes end to end, and return which of them were there."""
        offsets, actual = extents(words)
        whole, places = actual == sizes, np.cumsum(sizes) - sizes
        firsts = np.flatnonzero(np.diff(offsets - places, prepend=-1 - len(out)))  # of runs of neighbours
        for first, last, run in zip(firsts, [*firsts[1:], None], np.split(out, places[firsts[1:]])):
            if os.preadv(self.segment.descriptor(), [run], offsets[first]) < len(run):  # type: ignore[list-item]
                whole[first:last] = False
        return np.asarray(whole & (offsets >= self._state[_DEAD_END]))

    def append(self, parts: Sequence[Buffer], size: int) -> int | None:
        """Write at the end, and return the offset or None if there is no room. Call it under the lock."""
        fd = self.lock.descriptor()
        while True:
            before = os.lseek(fd, 0, os.SEEK_END)
            offset = -(-before // UNIT) * UNIT
            if not self.quota.covers(offset, offset + size):
                return None
            pressure.keep_watching()
            written = self.segment.append(fd, [bytes(offset - before), *parts])
            if written and os.lseek(fd, 0, os.SEEK_CUR) != before + written:
                continue  # A writer that had been stopped came in between, so the offset is unknown.
            if before + written == offset + size:
                return offset
            self.segment.punch(before, written)
            return None

    def append_or_give_up(self, parts: Sequence[Buffer], size: int) -> int | None:
        """Like `append`, but the store is full from now on if there is no room."""
        offset = self.append(parts, size)
        if offset is None:
            self.quota.give_up(-(-self.segment.size() // UNIT) * UNIT + size)
        return offset

    def settle(self, word: int) -> None:
        """Make a new record quick to map, if it is large. Call it outside the lock."""
        offset, size = _extent(word)
        if size >= _LEAST_SETTLED_BYTES and self.segment.in_ram:
            move_to_huge_pages(self.segment.fd, offset, size)

    def drop(self, forget: Callable[[], None], drops: int) -> bool:
        """Drop all records, unless there have been so many `drops` already. `forget` empties the index."""

        def under_lock() -> bool:
            if self._state[State.DROPS] >= drops:
                return False
            forget()
            with self._drop_lock.threads, closing(self._drop_lock):
                is_alone = self._drop_lock.acquire(brief=True)
                end = self._move_dead_end(self.segment.size())
                if is_alone:
                    self._punch_up_to(end, keep_gil=False)
            self._state[State.FULL] = 0
            self._state[State.DROPS] = drops  # Last, or a check could count one difference twice.
            return True

        return self.lock.call(under_lock)

    def watch_ram(self) -> None:
        """Give RAM back from now on, whenever it runs short."""
        if self.segment.in_ram:
            self._reaches(0)
            pressure.watch(self)

    def weight(self, payer: int) -> int:
        """Return about how many bytes `give_back` could free for a `group_id`, or for 0, the machine.

        It makes no system call, since a job may have thousands of caches and little time.
        """
        if payer and not may_be_payer(self._state, payer):
            return 0
        end = max(self._state[State.GRANTED], self._known_size)
        return end - max(self._punched_end, self.segment.identity.body_offset) + self._pinned_bytes

    def give_back(self, wanted_bytes: Callable[[], int]) -> None:
        """Drop the oldest records until no bytes are wanted, unless another process is doing so."""
        state, body = self._state, self.segment.identity.body_offset

        def under_lock(fd: int) -> None:
            size = state[State.GRANTED] = seek_end(fd)
            if self._pinned_bytes:  # Their readers may have let go of them since.
                self._punch_up_to(state[_DEAD_END], keep_gil=True)
            # Asked under the lock, or each rank would give back the same amount.
            while self._punched_end < size and (wanted := wanted_bytes()) > 0:
                start = max(state[_DEAD_END], body)
                end = self._move_dead_end(min(start + min(wanted, _MOST_PUNCHED_BYTES), size))
                state[State.GIVEN_BACK] += end - start
                self._punch_up_to(end, keep_gil=True)

        with self._drop_lock.threads:
            if self.segment.fd >= 0:
                call_if_free(self.segment.fd, DROP_BYTE, under_lock)

    def _move_dead_end(self, end: int) -> int:
        end = self._state[_DEAD_END] = max(self._state[_DEAD_END], -(-end // UNIT) * UNIT)
        return end

    def _punch_up_to(self, end: int, *, keep_gil: bool) -> None:
        # From the start each time: a viewer that touches a hole gets a new page there.
        fd, body = self.segment.fd, self.segment.identity.body_offset
        self._pinned_bytes = pins.punch_unpinned(fd, body, end, self._extents(), keep_gil=keep_gil)
        self._punched_end = end

    def warn_full(self, contents: Callable[[], str]) -> None:
        """Say that the store is full, once for all the processes that use it."""
        if self._state[State.DROPS] >= MOST_DROPS:
            return
        if not self._state[State.WARNED] and self.lock.call(is_first, self._state, State.WARNED):
            cause, remedy = self.quota.cause_and_remedy()
            warn(
                f"the cache {self.segment.identity.name!r} is full at {contents()}: {cause}. The rest are "
                f"read from the source each time. {remedy}, or store smaller samples."
            )

    def report_damage(self, what: str) -> None:
        if not self._damage_reported:
            self._damage_reported = True
            warn(f"the cache {self.segment.identity.name!r} {what}. What is lost is loaded again.")

    def _reaches(self, end: int) -> bool:
        size = self._known_size = self.segment.size()
        return end <= size

    def _mapped(self, end: int) -> Bytes:
        mapping = self._mapping
        if end > len(mapping):
            # Twice the size, since each new mapping of a growing file faults its pages in again.
            mapping = self._mapping = self.segment.map(0, max(end, self._known_size) // 8 * 16, "read")
        return mapping


def floor_of(state: memoryview) -> int:
    """Return the number above which a word leads to a record that has not been dropped."""
    return state[_DEAD_END] << FLOOR_SHIFT | FAILED


def _freed_bytes(
    segment: Segment,
    state: memoryview,
    freed: Callable[[], int],
    extents: Callable[[], pins.Extents],
) -> int:
    """Count the bytes of the body that have been given back, in three ways that each may miss some."""
    if not (end := state[_DEAD_END]):
        return freed()
    status, identity = os.fstat(segment.descriptor()), segment.identity
    dropped = end - identity.body_offset - sum(size for offset, size in {*extents()} if offset < end)
    holes = (
        status.st_size - identity.body_offset - (status.st_blocks * 512 - HEADER_BYTES - 8 * identity.slots)
    )
    return min(max(freed(), dropped, holes if segment.in_ram else 0), status.st_size - identity.body_offset)


def check_size(parts: Sequence[Buffer], what: Callable[[], str]) -> None:
    if (length := sum(map(len, parts))) > MAX_RECORD_BYTES:
        raise SampleError(
            f"{what()} takes {format_size(length)}, and the limit is {format_size(MAX_RECORD_BYTES)}.",
            remedy="Split it into smaller samples.",
        )


def make_record(parts: Sequence[Buffer], tags: tuple[int, int], note: bytes = b"") -> list[Buffer]:
    """Return the buffers of a record whose payload is the flat buffers `parts`."""
    length, checksum = sum(map(len, parts)), xxh3_64()
    for part in (*parts, note):
        checksum.update(part)  # type: ignore[arg-type]
    head = HEAD.pack(tags[0], length, len(note), checksum.intdigest(), tags[1])
    return [head, *parts, note + bytes(-(HEAD_BYTES + length + len(note)) % UNIT)]


def is_intact(record: Bytes) -> bool:
    """Match a record to its checksum."""
    _, length, note_length, checksum, _ = HEAD.unpack_from(record)  # type: ignore[arg-type]
    content = record[HEAD_BYTES : HEAD_BYTES + length + note_length]
    intact: bool = xxh3_64_intdigest(content) == checksum  # type: ignore[arg-type]
    return intact and len(content) == int(length + note_length)


def make_word(offset: int, size: int) -> int:
    return offset // UNIT << _OFFSET_SHIFT | size // UNIT << 1


def make_words(offsets: Integers, sizes: Integers) -> Words:
    return np.asarray(
        (offsets // UNIT).astype(np.uint64) << _OFFSET_SHIFT | (sizes // UNIT << 1).astype(np.uint64)
    )


def _extent(word: int) -> tuple[int, int]:
    return (word >> _OFFSET_SHIFT) * UNIT, (word >> 1 & _SIZE_MASK) * UNIT


def extents(words: Words) -> tuple[Integers, Integers]:
    """Return the offsets and sizes of records. Both are 0 where a word names none."""
    offsets, sizes = words >> _OFFSET_SHIFT, words >> 1 & _SIZE_MASK
    return offsets.astype(np.int64) * UNIT, sizes.astype(np.int64) * UNIT


def runs(offsets: Integers, sizes: Integers) -> list[tuple[int, int]]:
    """Join the records that follow each other, and return the offset and size of each such run."""
    firsts = np.flatnonzero(offsets != np.append(-1, offsets + sizes)[:-1])
    return list(zip(offsets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist())) if len(sizes) else []


def lie_in_body(words: Words, segment: Segment) -> NDArray[np.bool_]:
    offsets, sizes = extents(words)
    return (offsets >= segment.identity.body_offset) & (offsets + sizes <= segment.size())


class ClosedWords:
    """Stands in for mapped words after `close`, so that the hot path needs no check of its own."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def __getitem__(self, _: object) -> int:
        return self._segment.descriptor()
