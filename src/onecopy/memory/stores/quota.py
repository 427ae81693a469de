"""How far a record store may grow, and why it may not.

1. The budget is asked for a grant at a time, which all writers of the segment draw on.
2. Only the holder of the write lock changes the shared words.
3. `max_bytes` stops one handle, since another may have been given more. The budget stops them all.
"""

import math
from collections.abc import Callable

from onecopy.memory.segments.header import MOST_DROPS, State
from onecopy.memory.segments.segment import Segment

_LEAST_GRANT_BYTES, _MOST_GRANT_BYTES = 128 << 10, 4 << 20


class Quota:
    def __init__(
        self, segment: Segment, state: memoryview, most_offset: int, freed: Callable[[], int]
    ) -> None:
        self._freed = freed
        self._segment = segment
        self._state = state
        self._most_offset = most_offset
        max_bytes = segment.placement.max_bytes
        self._own_end = math.inf if max_bytes is None else segment.identity.body_offset + max_bytes
        self._max_bytes_at = -1  # how often room had been freed when this handle reached `max_bytes`

    @property
    def _at_max_bytes(self) -> bool:
        return self._max_bytes_at == self._frees()

    def _frees(self) -> int:
        return self._state[State.DROPS] + self._state[State.REMOVALS]

    @property
    def spent(self) -> bool:
        return self._at_max_bytes or bool(self._state[State.FULL]) or self._state[State.DROPS] >= MOST_DROPS

    def covers(self, start: int, end: int) -> bool:
        """Tell whether the body may grow from one offset to another."""
        if self._state[State.DROPS] >= MOST_DROPS:
            return False
        if end > self._own_end and end - self._freed() > self._own_end:
            return False
        if end > self._state[State.GRANTED]:
            # A user who names a size has thought about the rest of the job, so less is held back.
            spare = self._segment.spare_bytes(1.0 if self._segment.placement.max_bytes is None else 0.5)
            if end - start > spare or end > self._most_offset:
                return False
            # In step with the cache's size: hundreds of caches may each hold a grant of the same free RAM.
            # Where RAM is plentiful they may be larger, since asking takes as long as a load.
            least, most = max(_LEAST_GRANT_BYTES, spare >> 13), max(_MOST_GRANT_BYTES, spare >> 10)
            grant = min(max(least, start // 16), most, spare)
            self._state[State.GRANTED] = min(max(end, start + grant), self._most_offset)
        return True

    def give_up(self, end: int) -> None:
        """Stop for good, short of an offset. Room that appears between epochs belongs to the workers."""
        if end - self._freed() > self._own_end:
            self._max_bytes_at = self._frees()
        else:
            self._state[State.FULL] = 1

    def cause_and_remedy(self) -> tuple[str, str]:
        if self._at_max_bytes:
            return "max_bytes is reached", "Raise max_bytes"
        if self._segment.is_file:
            return "its directory or the RAM has no more to spare", "Choose a larger directory="
        return "no more RAM can be spared", "Pass directory= to use a local disk"
