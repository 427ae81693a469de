"""Calls that talk to other ranks, as in "rank 0 downloads, then `dist.barrier()`".

The process that runs such a call waits for ranks that wait for its result. So each rank must make the call.

1. While the call runs, a thread looks for a collective. When it sees one, it takes a lock that says so.
2. Whoever waits for the result sees that lock, and stops waiting.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from types import FrameType

from onecopy.memory.segments.segment import BUILD_BYTE, WORKING_BYTE, Segment
from onecopy.system import locks, waiting

_SECONDS_BETWEEN_LOOKS = 0.1
_BLOCKED_SECONDS = 1.0  # in one call of torch.distributed, none of which computes for so long


class BuilderNeedsOthers(Exception):
    """The process that makes the call waits for other ranks."""


@contextmanager
def unless_builder_needs_others() -> Iterator[None]:
    """Have this thread's wait for a blob end in `BuilderNeedsOthers`, if that is so."""

    def look(fd: int, byte: int | None) -> None:
        if byte == BUILD_BYTE and locks.held_byte(fd, WORKING_BYTE) is not None:
            raise BuilderNeedsOthers

    token = waiting.while_waiting.set(look)
    try:
        yield
    finally:
        waiting.while_waiting.reset(token)


class CollectiveWatch:
    """Enter it around a call that others wait for in a segment. `has_seen` tells if it had a collective."""

    def __init__(self, segment: Segment) -> None:
        self._has_seen = False
        self._segment = segment
        self._caller, self._count = threading.get_ident(), _count_collectives()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="onecopy-once", daemon=True)

    @property
    def has_seen(self) -> bool:
        return self._has_seen or _count_collectives() > self._count

    def __enter__(self) -> CollectiveWatch:
        self._token = waiting.while_waiting.set(None)  # The call's own waits are for other things.
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        waiting.while_waiting.reset(self._token)
        self._thread.join()

    def _watch(self) -> None:
        place, since = None, time.monotonic()
        while not self.has_seen:
            if self._ended.wait(_SECONDS_BETWEEN_LOOKS):
                return
            # The count misses other groups, `recv` and the making of a group. The stack misses `work.wait()`.
            if (now := self._place_in_distributed()) is None or now != place:
                place, since = now, time.monotonic()
            self._has_seen = time.monotonic() - since > _BLOCKED_SECONDS
        self._has_seen = True  # The call may go on to destroy the group, and its count.
        with closing(self._segment.lock(WORKING_BYTE, shared=True)) as lock:
            lock.acquire()
            self._ended.wait()

    def _place_in_distributed(self) -> tuple[FrameType, int] | None:
        frame = sys._current_frames().get(self._caller)
        is_inside = frame and f"{frame.f_globals.get('__name__')}.".startswith("torch.distributed.")
        return (frame, frame.f_lasti) if frame and is_inside else None


def _count_collectives() -> int:
    """Return how many this process has begun in the default group, if that has other ranks."""
    dist = sys.modules.get("torch.distributed")
    with suppress(AttributeError, RuntimeError):  # There is no group, or its backend does not count.
        if dist and dist.group.WORLD.size() > 1:
            from onecopy.system.torch_internals import collectives_begun

            return collectives_begun(dist.group.WORLD)
    return 0
