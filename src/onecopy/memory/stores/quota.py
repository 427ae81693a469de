"""How far a record store may grow, and why it may not.

1. The budget is asked for a grant at a time, which all writers of the segment draw on.
2. Only the holder of the write lock grants. Anyone may withdraw a grant, or find that room has returned.
3. `max_bytes` stops one handle, since another may have been given more. The budget stops them all.
"""

import math
import time
from collections.abc import Callable

from onecopy.memory.segments.header import MOST_DROPS, State, note_payer
from onecopy.memory.segments.segment import Segment
from onecopy.memory.sizes import format_size
from onecopy.system.cgroups import group_folders, group_id

_LEAST_GRANT_BYTES, _MOST_GRANT_BYTES = 128 << 10, 4 << 20
_RETRY_NANOSECONDS = 250_000_000
# A full cache waits for this share of the reserve to be free, lest it grow and shrink by turns.
_RETURNED_SHARE = 0.25


class Quota:
    def __init__(
        self, segment: Segment, state: memoryview, most_offset: int, freed: Callable[[], int]
    ) -> None:
        self.freed = freed
        self._segment = segment
        self._state = state
        self._most_offset = most_offset
        max_bytes = segment.placement.max_bytes
        self._own_end = math.inf if max_bytes is None else segment.identity.body_offset + max_bytes
        # A user who names a size has thought about the rest of the job, so less is held back.
        self._reserve_share = 1.0 if max_bytes is None else 0.5
        self._max_bytes_at = -1  # how often room had been freed when this handle reached `max_bytes`

    @property
    def _at_max_bytes(self) -> bool:
        return self._max_bytes_at == self._frees()

    def _frees(self) -> int:
        return self._state[State.DROPS] + self._state[State.REMOVALS] + self._state[State.DEAD_END]

    @property
    def spent(self) -> bool:
        return self._at_max_bytes or self._state[State.DROPS] >= MOST_DROPS or self._is_refused()

    def _is_refused(self) -> bool:
        refused = self._state[State.FULL]
        # Either way round, since another container may have another clock.
        if refused and abs((now := time.monotonic_ns()) - refused) > _RETRY_NANOSECONDS:
            has_room = self._segment.spare_bytes(self._reserve_share + _RETURNED_SHARE) > 0
            refused = self._state[State.FULL] = 0 if has_room else now
        return bool(refused)

    def covers(self, start: int, end: int) -> bool:
        """Tell whether the body may grow from one offset to another."""
        if self._state[State.DROPS] >= MOST_DROPS:
            return False
        if end > self._own_end and end - self.freed() > self._own_end:
            return False
        if end > self._state[State.GRANTED]:
            spare = self._segment.spare_bytes(self._reserve_share)
            if end - start > spare or end > self._most_offset:
                return False
            # In step with the cache's size: hundreds of caches may each hold a grant of the same free RAM.
            # Where RAM is plentiful they may be larger, since asking takes as long as a load.
            least, most = max(_LEAST_GRANT_BYTES, spare >> 13), max(_MOST_GRANT_BYTES, spare >> 10)
            grant = min(max(least, start // 16), most, spare)
            self._state[State.GRANTED] = min(max(end, start + grant), self._most_offset)
            for folder in group_folders("memory"):  # A page is charged to whoever writes it first.
                note_payer(self._state, group_id(folder))
        return True

    def most_bytes(self, held_bytes: int) -> float:
        """Return how large the body could grow, if nothing else took more RAM."""
        spare = self._segment.spare_bytes(self._reserve_share)
        return min(held_bytes + spare, self._own_end - self._segment.identity.body_offset)

    def give_up(self, end: int) -> None:
        """Stop short of an offset, until room returns."""
        if end - self.freed() > self._own_end:
            self._max_bytes_at = self._frees()
        else:
            self._state[State.FULL] = time.monotonic_ns()

    def cause_and_remedy(self) -> tuple[str, str]:
        if self._at_max_bytes:
            return "max_bytes is reached", "Raise max_bytes"
        if given := self._state[State.GIVEN_BACK]:
            return (
                f"it has given back {format_size(given)} as RAM ran short",
                "Pass directory= to use a local disk",
            )
        if self._segment.is_file and self._segment.in_ram:
            return "its directory or the RAM has no more to spare", "Choose a directory= on a local disk"
        if self._segment.is_file:
            return "its disk has no more to spare", "Choose a larger directory="
        return "no more RAM can be spared", "Pass directory= to use a local disk"
