"""What the first user of a kept keyed store does: check its index, and give back its dead records' room.

A record is dead once no cell names it. Someone who read its word earlier may still use it, so room is
given back only while nobody holds the readers' byte. Whoever comes later cannot reach a dead record.
"""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from onecopy.errors import StorageError
from onecopy.memory.libc import closing_fd
from onecopy.memory.segments import folder, header
from onecopy.memory.segments.header import State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import READERS_BYTE, Segment
from onecopy.memory.stores import log
from onecopy.memory.stores.keyed.index import CHECK, REMOVED, WORD, CellTable, KeyIndex, Slot
from onecopy.memory.stores.log import EMPTY, UNPROVEN, Integers, Words
from onecopy.system import locks

_BLOCK_BYTES = 4096
_QUICK_COPY_BYTES = 256 << 20
# As shares of the live records' size: how much may be dead before it is looked for, and before it is
# worth a copy of the file.
_TOLERATED_SHARE, _COMPACTED_SHARE = 1 / 64, 1 / 4


def distrust_earlier_run(index: KeyIndex) -> int:
    """Mark every entry as unproven, since the earlier run may have ended in a power cut.

    Returns how many entries are lost.
    """
    lost = entries = used = 0
    if not index.is_whole():
        lost = max(1, index.slots[Slot.ENTRIES])
        index.clear()
    table = index.table
    for start, cells in index.chunks():
        words = cells[:, WORD].copy()
        inside = log.lie_in_body(words, index.segment)
        cells[:, WORD] = np.where(inside, words | UNPROVEN, np.minimum(words, REMOVED))
        if not np.array_equal(words, cells[:, WORD]) and not index.write_chunk(table, start, cells):
            raise StorageError(
                f"cannot open the cache {index.segment.identity.name!r}: its disk is full.",
                remedy="Free some room there.",
            )
        lost += int(np.count_nonzero(~inside & (words > REMOVED)))
        entries += int(np.count_nonzero(inside))
        used += int(np.count_nonzero(words != EMPTY))
    index.slots[Slot.ENTRIES], index.slots[Slot.USED_CELLS] = entries, used
    index.slots[Slot.FREED_BYTES] = min(index.slots[Slot.FREED_BYTES], index.segment.size())
    return lost


def reclaim(index: KeyIndex, state: memoryview) -> None:
    """Punch holes where records are dead. Where that leaves much waste, replace the file by a compact one."""
    segment, size = index.segment, index.segment.size()
    if _has_readers(segment):
        return
    live = sum(int(log.extents(cells[:, WORD])[1].sum()) for cells in index.entries())
    dead = size - segment.identity.body_offset - index.table.extent[1] - live
    if dead - index.slots[Slot.FREED_BYTES] <= live * _TOLERATED_SHARE:
        return
    words = np.concatenate([np.empty(0, np.uint64), *(cells[:, WORD].copy() for cells in index.entries())])
    words.sort()
    if _has_readers(segment) or segment.size() != size:  # They went on while this process was stopped.
        return
    freed = _punch_gaps(index, words, size)
    # On a file system that cannot punch holes, the blocks tell.
    wasted = max(dead - freed, dead - size + os.fstat(segment.fd).st_blocks * 512)
    if (dead if live < _QUICK_COPY_BYTES else wasted) > live * _COMPACTED_SHARE:
        with suppress(OSError, StorageError):  # Without room for a copy, the old file serves as well.
            _compact(index, words, state)
    index.slots[Slot.FREED_BYTES] = freed  # Last, so that the next user takes up the work of a killed one.


def _has_readers(segment: Segment) -> bool:
    # The segment's own description may be one that holds the byte.
    with closing_fd(locks.reopen(segment.descriptor())) as fd:
        return locks.held_byte(fd, READERS_BYTE) is not None


def _punch_gaps(index: KeyIndex, words: Words, size: int) -> int:
    """Free the whole blocks that neither a record nor the table touches, and return their bytes."""
    offsets, sizes = log.extents(words)
    if (table := index.table.extent)[1]:
        place = offsets.searchsorted(table[0])
        offsets, sizes = np.insert(offsets, place, table[0]), np.insert(sizes, place, table[1])
    starts = np.maximum.accumulate(np.append(index.segment.identity.body_offset, offsets + sizes))
    starts, ends = starts + -starts % _BLOCK_BYTES, np.append(offsets, size) // _BLOCK_BYTES * _BLOCK_BYTES
    gaps = list(zip(starts[ends > starts].tolist(), (ends - starts)[ends > starts].tolist()))
    for start, length in gaps:
        index.segment.punch(start, length)
    return sum(length for _, length in gaps)


def _compact(index: KeyIndex, words: Words, state: memoryview) -> None:
    """Copy the records `words`, in their order, and a new table to a file that takes the old one's name."""
    old, (offsets, sizes) = index.segment, log.extents(words)
    body, live, path = old.identity.body_offset, int(sizes.sum()), old.path
    table = CellTable.at(body + live, len(words))
    if not path.endswith(folder.KEPT) or old.spare_bytes(0.5) < sum(table.extent):
        return
    places = body + np.cumsum(sizes) - sizes
    # Until it is renamed, the copy is a file that goes with its last user.
    unique = replace(old.identity, key=os.urandom(16).hex())
    with closing(Segment.open(unique, Placement(directory=os.path.dirname(os.path.dirname(path))))) as new:
        os.posix_fallocate(new.fd, 0, sum(table.extent))
        _copy_records(old, new, offsets, sizes)
        copy = KeyIndex(new, *new.map_front())
        if copy.fill(table, _moved(index, words, log.make_words(places, sizes))) != len(words):
            return
        copy.slots[Slot.TABLE], copy.slots[Slot.ENTRIES] = table.word, len(words)
        copy.slots[Slot.LONGEST_LISTING] = index.slots[Slot.LONGEST_LISTING]
        header.initialize(new.fd, old.identity)
        os.fsync(new.fd)
        if not _has_readers(old) and os.fstat(old.fd).st_nlink:
            state[State.REPLACED] = 1
            os.rename(new.path, path)


def _copy_records(old: Segment, new: Segment, offsets: Integers, sizes: Integers) -> None:
    os.lseek(new.fd, new.identity.body_offset, os.SEEK_SET)
    for offset, left in log.runs(offsets, sizes):
        while left and (sent := os.sendfile(new.fd, old.fd, offset, left)):
            offset, left = offset + sent, left - sent


def _moved(index: KeyIndex, words: Words, new_words: Words) -> Iterator[Words]:
    """Yield the entries, with each of the sorted `words` replaced by its new one."""
    for cells in index.entries():
        rows = words.searchsorted(cells[:, WORD]).clip(max=len(words) - 1)
        cells[:, CHECK] ^= (words[rows] ^ new_words[rows]) >> np.uint64(1)
        cells[:, WORD] = new_words[rows] | UNPROVEN
        yield cells
