"""The hash table that leads from a 128-bit key to a record's word. See docs/format.md.

1. A cell holds the key's low half, a check, the stamp and the word. The check is the key's high half XOR
   the other two, so a cell that is damaged, or read while it is written, matches no key.
2. A key lies in the first free cell at or after its home, which the top bits of its low half give. So the
   cells are nearly in the order of their keys, and a table is rebuilt in one pass with little memory.
3. A table that is too full is replaced by a new one at the end of the log. Readers look at the table's
   word again after a miss, in case the old table has been given back under them.
4. Single cells are read and written with system calls, which cost a process no page tables.
5. The cell of a dropped record stays as it is, and counts as that of a removed entry.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from onecopy.memory.segments.header import HEADER_BYTES, State
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.log import EMPTY, FAILED, FLOOR_SHIFT, UNIT, Integers, Words, floor_of

LOW, CHECK, STAMP, WORD = range(4)  # the columns of an array of cells
REMOVED = FAILED  # The word of a cell that searches must go past.
KEY = struct.Struct("<QQ")
SLOTS = 4096  # of a keyed segment. They hold the words below, and from the 512th on the first table.

_CELL = struct.Struct("<QQQQ")
_CELL_BYTES = _CELL.size
_SEARCH_BYTES = 8 * _CELL_BYTES
_SPILL_CELLS = 128  # after the last home, so that no search wraps round
_CHUNK_CELLS = 1 << 15
_FIRST_OFFSET, _FIRST_BITS = HEADER_BYTES + 4096, 9
_TABLE_HEAD = struct.Struct("<8sQ48x")  # a mark, and the table's word
_TABLE_MARK = b"KEYINDEX"
_MOST_LOAD = 0.7


class Slot(IntEnum):
    """Words that stay with a keyed segment. The counts may be off after a kill, until the next run."""

    TABLE = 0  # the table's offset | log2 of its homes; 0 for the first table
    ENTRIES = 1
    USED_CELLS = 2  # entries, and the cells of removed ones
    FREED_BYTES = 3  # of the body, that have been given back
    LONGEST_LISTING = 4  # for `onecopy ls`
    NEXT_TABLE = 5  # the word of the last table that was begun, which a drop must spare too


_TABLE, _DEAD_END = int(Slot.TABLE), int(State.DEAD_END)


class CellTable(NamedTuple):
    offset: int  # of the first cell
    bits: int

    @classmethod
    def from_word(cls, word: int) -> CellTable:
        return cls(word - word % UNIT, word % UNIT) if word else cls(_FIRST_OFFSET, _FIRST_BITS)

    @classmethod
    def at(cls, start: int, entries: int) -> CellTable:
        """Return a table whose head lies at `start`, with room for at least a quarter more entries."""
        return cls(start + _TABLE_HEAD.size, max(_FIRST_BITS, int(entries * 1.25 / _MOST_LOAD).bit_length()))

    @property
    def word(self) -> int:
        return self.offset | self.bits

    @property
    def cells(self) -> int:
        return (1 << self.bits) + _SPILL_CELLS

    @property
    def most_used_cells(self) -> int:
        return int((1 << self.bits) * _MOST_LOAD)

    @property
    def extent(self) -> tuple[int, int]:
        """The offset and size of what the table takes of the body: nothing, for the first."""
        size = _TABLE_HEAD.size + self.cells * _CELL_BYTES
        return self.offset - _TABLE_HEAD.size, 0 if self.offset == _FIRST_OFFSET else size

    def homes(self, lows: Words) -> Integers:
        return (lows >> np.uint64(64 - self.bits)).astype(np.int64)


class KeyIndex:
    def __init__(self, segment: Segment, state: memoryview, slots: memoryview) -> None:
        self.segment = segment
        self._state = state
        self.slots = slots

    @property
    def table(self) -> CellTable:
        return CellTable.from_word(self.slots[_TABLE])

    def extents(self) -> list[tuple[int, int]]:
        """Return what tables take of the body. The next comes first, since it may become the current one."""
        return [CellTable.from_word(self.slots[slot]).extent for slot in (Slot.NEXT_TABLE, Slot.TABLE)]

    def find(self, low: int, high: int) -> tuple[int, int, int]:
        """Return the offset of a key's cell, its stamp and its word.

        For a key that is absent: the cell that it would get, or 0 if there is none; 0; and EMPTY or REMOVED.
        """
        while True:
            table = self.slots[_TABLE]
            bits = table % UNIT or _FIRST_BITS
            first = table - bits if table else _FIRST_OFFSET
            place, end = first + (low >> 64 - bits) * _CELL_BYTES, first + (_CELL_BYTES << bits)
            place, stamp, word = self._search(low, high, place, end + _SPILL_CELLS * _CELL_BYTES)
            if word > self._state[_DEAD_END] << FLOOR_SHIFT | REMOVED:  # `floor_of`, without the call
                return place, stamp, word
            if self.slots[_TABLE] == table:
                return place, 0, min(word, REMOVED)

    def _search(self, low: int, high: int, place: int, end: int) -> tuple[int, int, int]:
        while data := os.pread(self.segment.fd, min(_SEARCH_BYTES, end - place), place):
            for cell_low, check, stamp, word in _CELL.iter_unpack(data):
                if word == EMPTY:
                    return place, 0, EMPTY
                if cell_low == low:
                    return (place, stamp, word) if check ^ stamp ^ word >> 1 == high else (place, 0, REMOVED)
                place += _CELL_BYTES
        return 0, 0, EMPTY

    def find_many(self, keys: Words) -> tuple[Words, Words]:
        """Return the stamps and the words of an (n, 2) array of keys. A word is EMPTY for an absent key."""
        while True:
            table = self.table
            if len(keys) * 256 < table.cells:  # Mapping the table would cost more than the searches.
                found = [self.find(low, high)[1:] for low, high in keys.tolist()]
                stamps, words = np.array(found, np.uint64).reshape(-1, 2).T
            else:
                stamps, words = self._search_many(table, keys)
            if table == self.table:
                return stamps, np.where(words > floor_of(self._state), words, np.uint64(EMPTY))

    def _search_many(self, table: CellTable, keys: Words) -> tuple[Words, Words]:
        mapping = self.segment.map(0, table.offset + table.cells * _CELL_BYTES, "read")
        cells = mapping[table.offset :].view(np.uint64).reshape(-1, 4)
        stamps, words = np.zeros((2, len(keys)), np.uint64)
        rows, places = np.arange(len(keys)), table.homes(keys[:, 0])
        while len(rows):
            seen = cells.take(places, axis=0)
            same = seen[:, LOW] == keys[rows, 0]
            found = same & (seen[:, CHECK] ^ seen[:, STAMP] ^ seen[:, WORD] >> np.uint64(1) == keys[rows, 1])
            stamps[rows[found]], words[rows[found]] = seen[found, STAMP], seen[found, WORD]
            more = ~same & (seen[:, WORD] != EMPTY) & (places + 1 < table.cells)
            rows, places = rows[more], places[more] + 1
        return stamps, words

    def write(self, place: int, low: int, high: int, stamp: int, word: int) -> bool:
        return self.segment.write([_CELL.pack(low, high ^ stamp ^ word >> 1, stamp, word)], place)

    def chunks(self) -> Iterator[tuple[int, Words]]:
        """Yield copies of all cells, with the number of each chunk's first. No search spans two chunks."""
        table, start = self.table, 0
        while start < table.cells:
            cells = np.zeros((min(_CHUNK_CELLS, table.cells - start), 4), np.uint64)
            os.preadv(self.segment.descriptor(), [cells], table.offset + start * _CELL_BYTES)  # type: ignore[list-item]
            if start + len(cells) < table.cells and len(free := np.flatnonzero(cells[:, WORD] == EMPTY)):
                cells = cells[: free[-1] + 1]
            yield start, cells
            start += len(cells)

    def entries(self) -> Iterator[Words]:
        """Yield the cells that name a record, in the order of their keys."""
        table = self.table
        for start, cells in self.chunks():
            homes = table.homes(cells[:, LOW]) - start
            # A damaged cell may lie where no search would lead.
            is_placed = (homes >= 0) & (homes <= np.arange(len(cells)))
            cells = cells[is_placed & (cells[:, WORD] > floor_of(self._state))]
            if len(cells):
                yield cells[cells[:, LOW].argsort()]

    def write_chunk(self, table: CellTable, start: int, cells: Words) -> bool:
        return self.segment.write([cells.reshape(-1).view(np.uint8)], table.offset + start * _CELL_BYTES)

    def fill(self, table: CellTable, entries: Iterable[Words]) -> int | None:
        """Write entries, given in order, to a table of zeros. Returns their number, or None without room."""
        count = free = 0
        for cells in entries:
            steps = np.arange(len(cells))
            places = np.maximum.accumulate(np.maximum(table.homes(cells[:, LOW]) - steps, free)) + steps
            first, free = int(places[0]), int(places[-1]) + 1
            run = np.zeros((free - first, 4), np.uint64)
            run[places - first] = cells
            if free > table.cells or not self.write_chunk(table, first, run):
                return None
            count += len(cells)
        has_head = self.segment.write([_TABLE_HEAD.pack(_TABLE_MARK, table.word)], table.extent[0])
        return count if has_head else None

    def is_whole(self) -> bool:
        """Tell whether the table's word leads to a table, all of which the file holds."""
        if not (word := self.slots[_TABLE]):
            return True
        start, size = self.table.extent
        inside = self.segment.identity.body_offset <= start <= self.segment.size() - size
        return inside and os.pread(self.segment.fd, UNIT, start) == _TABLE_HEAD.pack(_TABLE_MARK, word)

    def clear(self) -> None:
        table = CellTable.from_word(0)
        self.write_chunk(table, 0, np.zeros((table.cells, 4), np.uint64))
        self.slots[_TABLE] = self.slots[Slot.NEXT_TABLE] = 0
