"""Large records that a reader maps instead of copying, so that a slice of one costs a slice.

1. The mapping is private: a page is copied when it is written to, and no other reader sees that.
2. Its other pages are still the file's, so they are *pinned* by a shared lock on the record's bytes. The lock
   belongs to the open file that was mapped. It so lasts as long as the mapping, in any fork too, and takes
   no descriptor.
3. No hole is punched in pinned bytes. Whoever punches marks the records as gone first, and a reader looks
   at that mark after it has pinned, so one of the two sees the other.
4. A mapping keeps its whole file alive. So the last user of a segment frees all of it that is not pinned.
"""

import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress

from onecopy.memory.libc import Bytes, closing_fd, punch_hole
from onecopy.memory.pages import map_privately, written_share
from onecopy.memory.segments import header
from onecopy.system import locks

Extents = Iterable[tuple[int, int]]  # offsets and sizes

LEAST_MAPPED_BYTES = 2 << 20  # A smaller record is soon copied, and a copy is quicker to write to.
_MOST_MAPPINGS = 1024  # at a time in a process, which may have 65,530 in all
_BREAK_EVEN_SHARE = 1 / 3  # A page that is written to costs about three times as much as one that is copied.
_MOST_HITS_PER_TRIAL = 16

_owner = object()  # of every mapping. Its references count them, with no code to run when one ends.


def map_pinned(fd: int, offset: int, length: int) -> Bytes | None:
    """Return bytes of a file as the caller's own, or None if the process cannot spare a mapping."""
    if sys.getrefcount(_owner) > _MOST_MAPPINGS:
        return None
    try:
        with closing_fd(locks.reopen(fd, os.O_RDONLY)) as own:
            return (
                map_privately(own, offset, length, _owner) if locks.hold_shared(own, offset, length) else None
            )
    except OSError:
        return None


class Mapper:
    """Maps the records of one store, unless its callers overwrite most of each, as by normalising in place.

    A trial is a mapping whose written pages are counted when it ends. The hits after it follow its result,
    and there are more of those the longer the trials have agreed.
    """

    def __init__(self) -> None:
        self._is_overwritten = False
        self._agreeing_trials = self._hits = 0

    def map(self, fd: int, offset: int, length: int) -> Bytes | None:
        """Like `map_pinned`, but also return None if a copy will probably be quicker."""
        self._hits += 1
        if self._hits < min(self._agreeing_trials, _MOST_HITS_PER_TRIAL):
            return None if self._is_overwritten else map_pinned(fd, offset, length)
        self._hits = 0
        if (mapping := map_pinned(fd, offset, length)) is not None:
            weakref.finalize(mapping, self._end_trial, mapping.ctypes.data, length).atexit = False
        return mapping

    def _end_trial(self, address: int, length: int) -> None:
        is_overwritten = (written_share(address, length) or 0) > _BREAK_EVEN_SHARE
        self._agreeing_trials = self._agreeing_trials + 1 if is_overwritten == self._is_overwritten else 1
        self._is_overwritten = is_overwritten


def punch_unpinned(fd: int, start: int, end: int, spared: Extents = (), *, keep_gil: bool = False) -> int:
    """Free a range, but for what is pinned or `spared`. Returns about how many bytes are pinned."""
    pinned = locks.held_ranges(fd, start, end)
    for offset, size in sorted([*pinned, *spared, (end, 0)]):
        if start < min(offset, end):
            punch_hole(fd, start, min(offset, end) - start, keep_gil=keep_gil)
        start = max(start, offset + size)
    return sum(size for _, size in pinned)


def are_held(fd: int) -> bool:
    return locks.held_range(fd, header.HEADER_BYTES, 0) is not None


def free_the_rest(fd: int) -> None:
    """Free the body of a segment that only mappings keep alive. Hold its users' byte exclusively."""
    with suppress(header.DamagedError):  # Another has done so.
        body, size = header.read_identity(fd, "a cache").body_offset, os.fstat(fd).st_size
        header.retire(fd, size)
        punch_unpinned(fd, body, size)
