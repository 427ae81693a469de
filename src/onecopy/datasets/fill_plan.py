"""The list of samples still to load, which the processes that fill one cache work through together.

1. One process orders the list, and a cursor in shared memory hands it out in that order. So however
   many ranks take part, a disk sees one reader that moves forward.
2. Whoever takes from the list holds a shared lock until its part is stored. When no such lock is left,
   what is still missing was lost with its taker.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from onecopy.datasets.disk_order import in_disk_order
from onecopy.datasets.image_cache import ImageCache
from onecopy.datasets.leaf import Indices
from onecopy.datasets.tree import Reach
from onecopy.memory import locks
from onecopy.memory.blob import Blob, BlobWriter
from onecopy.memory.header import Identity, State
from onecopy.memory.placement import Placement
from onecopy.memory.segment import WORKING_BYTE, WRITE_BYTE
from onecopy.sharing.keys import fingerprint

_BLOCK = 1 << 22


class FillPlan:
    def __init__(self, reach: Reach, stopped: Callable[[], bool]) -> None:
        segment = reach.cache.store.segment

        def build(writer: BlobWriter) -> bytes:
            for slots in missing(reach):
                if isinstance(reach.cache, ImageCache):
                    slots = in_disk_order(slots, reach.cache.files.full_path, stopped)
                writer.append(slots.astype(np.uint32).view(np.uint8), align=4)
            return b"%d" % writer.size

        identity = Identity(
            "plan",
            f"{segment.identity.name} (order of the fill)",
            fingerprint([segment.inode(), reach.slots]),
        )
        blob = Blob.obtain(identity, Placement(directory=segment.placement.directory), build)
        self._segment = blob.segment
        self._slots = blob.data[: int(blob.root)].view(np.uint32)
        self._state, _ = blob.segment.map_front()
        self._lock = blob.segment.lock(WRITE_BYTE)

    def __len__(self) -> int:
        return len(self._slots)

    def take(self, count: int) -> list[int]:
        start = self._lock.call(self._advance, count)
        return self._slots[start : start + count].tolist()  # type: ignore[no-any-return]

    @contextmanager
    def working(self) -> Iterator[None]:
        with closing(self._segment.lock(WORKING_BYTE, shared=True)) as mine:
            self._lock.call(self._join, mine)
            yield

    def close(self) -> None:
        self._lock.close()
        self._segment.close()

    def others_are_working(self) -> bool:
        return locks.held_byte(self._segment.fd, WORKING_BYTE) is not None

    def _advance(self, count: int) -> int:
        start = self._state[State.CURSOR]
        self._state[State.CURSOR] = min(start + count, len(self._slots))
        return start

    def _join(self, mine: locks.FileLock) -> None:
        if not self.others_are_working():  # The list may be that of a fill that gave up.
            self._state[State.CURSOR] = 0
        mine.acquire()


def missing(reach: Reach, *, skip_failed: bool = False) -> Iterator[Indices]:
    """Yield the slots that are not cached, in blocks, so that no length needs much private memory."""
    store = reach.cache.store
    for start in range(0, reach.total, _BLOCK):
        end = min(start + _BLOCK, reach.total)
        slots = np.arange(start, end) if reach.slots is None else reach.slots[start:end]
        yield slots[store.empty(slots) if skip_failed else ~store.cached(slots)]
