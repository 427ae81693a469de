"""The samples still to load, in a list that the processes which fill the same caches work through together.

1. One process orders each block of the list, and a cursor in shared memory hands it out in that order. So
   however many ranks take part, a disk sees one reader that moves forward.
2. Whoever takes from the list holds a shared lock until its part is stored. When no such lock is left,
   what is still missing was lost with its taker.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.leaf import Indices
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.tree import Selection
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import WORKING_BYTE, WRITE_BYTE
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.system import locks
from onecopy.system.waiting import holders

BLOCK_SAMPLES = 1 << 22
# Ordering a whole block takes a minute. A long list starts with a short one, so that a wrong path shows soon.
_LONG_LIST, _FIRST_BLOCK_SAMPLES = 1 << 16, 256


class FillTask(NamedTuple):
    part: int
    slot: int


class Stopped(Exception):
    """The fill was told to stop while it ordered files."""


def count_quickly(part: Selection) -> tuple[int, int]:
    """Count cached and failed samples. Of a long list, those that other lists cached count once ordered."""
    return part.cache.store.count(part.slots, look=part.total <= _LONG_LIST)


class Samples:
    """The samples of several selections, numbered end to end and cut into blocks."""

    def __init__(self, parts: list[Selection], stopped: Callable[[], bool]) -> None:
        self.parts = parts
        self._stopped = stopped
        self._starts = [0, *accumulate(part.total for part in parts)]
        total, storage = self._starts[-1], parts[0].cache.storage
        if storage is not None and not storage.random_access:  # Each block would cost a pass over it.
            self.blocks = [range(total)]
        else:
            first = [0, _FIRST_BLOCK_SAMPLES] if total > _LONG_LIST else [0]
            bounds = [*first, *range(BLOCK_SAMPLES, total, BLOCK_SAMPLES), total]
            self.blocks = [range(start, end) for start, end in pairwise(sorted(set(bounds)))]

    def task(self, number: int) -> FillTask:
        part = bisect_right(self._starts, number) - 1
        slots, position = self.parts[part].slots, number - self._starts[part]
        return FillTask(part, position if slots is None else int(slots[position]))

    def missing(self, block: range, *, skip_substituted: bool = False) -> Iterator[Indices]:
        """Yield the numbers of a block's samples that are not cached, in the order of their storage."""
        for part, (start, end) in zip(self.parts, pairwise(self._starts)):
            positions = np.arange(max(start, block.start), min(end, block.stop)) - start
            if len(positions):
                store, slots = part.cache.store, positions if part.slots is None else part.slots[positions]
                wanted = np.empty(len(slots), bool)
                for at in range(0, len(slots), _LONG_LIST):  # Looking a file up may take a `stat`.
                    if self._stopped():
                        raise Stopped
                    some, is_lenient = slots[at : at + _LONG_LIST], skip_substituted and part.substitutes
                    wanted[at : at + _LONG_LIST] = store.empty(some) if is_lenient else ~store.cached(some)
                numbers = start + positions[wanted]
                if part.cache.storage is not None:
                    paths = _Paths(part.cache, slots[wanted], self._stopped)
                    numbers = numbers[part.cache.storage.read_order(paths)]
                yield numbers


class FillPlan:
    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._key = fingerprint([(part.cache.store.segment.inode(), part.slots) for part in samples.parts])
        self._blobs: list[Blob] = []
        self._lists: list[NDArray[np.uint32]] = []
        self._ends = [0]  # the cursor after each list
        self._extending = threading.Lock()
        self._add_block()
        self._segment = self._blobs[0].segment
        self._state, _ = self._segment.map_front()
        self._lock = self._segment.lock(WRITE_BYTE)

    def take(self, count: int) -> list[FillTask]:
        start = self._lock.call(self._advance, count)
        if start + count > self._ends[-1]:
            with self._extending:
                while start + count > self._ends[-1] and len(self._lists) < len(self._samples.blocks):
                    self._add_block()
        return [self._task_at(cursor) for cursor in range(start, min(start + count, self._ends[-1]))]

    @contextmanager
    def working(self) -> Iterator[None]:
        with closing(self._segment.lock(WORKING_BYTE, shared=True)) as mine:
            self._lock.call(self._join, mine)
            yield

    def others_are_working(self) -> bool:
        return locks.held_byte(self._segment.fd, WORKING_BYTE) is not None

    def working_pids(self) -> list[int]:
        """Return the processes that are working, as far as this one can see them. It takes a while."""
        return holders(self._segment.fd, WORKING_BYTE)

    def close(self) -> None:
        self._lock.close()
        for blob in self._blobs:
            blob.segment.close()

    def _add_block(self) -> None:
        block, segment = self._samples.blocks[len(self._lists)], self._samples.parts[0].cache.store.segment
        name = f"{segment.identity.name} (order of the fill)"
        identity = Identity("plan", name, fingerprint([self._key, block.start]))
        blob = Blob.obtain(
            identity, Placement(directory=segment.placement.directory), partial(self._write, block)
        )
        self._blobs.append(blob)
        self._lists.append(blob.data[: int(blob.root)].view(np.uint32))
        self._ends.append(self._ends[-1] + len(self._lists[-1]))

    def _write(self, block: range, writer: BlobWriter) -> bytes:
        for numbers in self._samples.missing(block):
            writer.append((numbers - block.start).astype(np.uint32).view(np.uint8), align=4)
        return b"%d" % writer.size

    def _task_at(self, cursor: int) -> FillTask:
        block = bisect_right(self._ends, cursor) - 1
        offset = self._lists[block].item(cursor - self._ends[block])
        return self._samples.task(self._samples.blocks[block].start + offset)

    def _advance(self, count: int) -> int:
        start = self._state[State.CURSOR]
        self._state[State.CURSOR] = start + count
        return start

    def _join(self, mine: locks.FileLock) -> None:
        if not self.others_are_working():  # The list may be that of a fill that gave up.
            self._state[State.CURSOR] = 0
        mine.acquire()


class _Paths(Sequence[str]):
    """The files of some slots, each named only when it is asked for."""

    def __init__(self, cache: SampleCache, slots: Indices, stopped: Callable[[], bool]) -> None:
        self._cache, self._slots, self._stopped = cache, slots, stopped

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, index: Any) -> Any:
        if self._stopped():
            raise Stopped
        return self._cache.path(self._slots.item(index))
