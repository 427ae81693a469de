"""Waiting for a lock: who holds it, and whether that process will ever let go.

The kernel names no owner for an open file description lock, but lists it in /proc/PID/fdinfo.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from onecopy.errors import warn
from onecopy.system.processes import is_stopped, open_files, own_pids
from onecopy.system.stalls import StallWatch

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2e-5, 0.02
_LOOK_SECONDS = 0.7  # between looks at the holder
_HIDDEN_SECONDS = 10.0  # for which a holder that /proc does not show may keep a brief lock
_REMEMBER_HIDDEN_SECONDS = 120.0
_IDLE_SECONDS = 30.0  # for which a holder may do nothing before a warning names it

# Called now and then with the descriptor and the byte that this thread waits for. It may raise.
while_waiting: ContextVar[Callable[[int, int | None], None] | None] = ContextVar("waiting", default=None)


class _Holder(NamedTuple):
    pid: int
    link: str  # of the descriptor that carries the lock

    def holds(self, byte: int | None) -> bool:
        try:
            lines = Path(self.link.replace("/fd/", "/fdinfo/")).read_text().splitlines()
        except OSError:
            return False
        # Such as "lock: 1: OFDLCK ADVISORY READ -1 fe:00:2156464 4 4", which ends in the first and last byte.
        held = [line.split() for line in lines if line.startswith("lock:")]
        return any(words[2] == "FLOCK" if byte is None else words[-2] == str(byte) for words in held)


# The locks that this process has stopped waiting for, so that it waits and warns only once for each.
_Lock = tuple[int, int, int | None]  # device, inode, byte
_stopped: dict[_Lock, _Holder] = {}
_hidden_until: dict[_Lock, float] = {}


def holders(fd: int, byte: int | None) -> list[int]:
    """Return the visible processes that hold a byte of the file or, with no byte, its `flock`."""
    return sorted({holder.pid for holder in _find_holders(fd, byte)})


def _find_holders(fd: int, byte: int | None) -> Iterator[_Holder]:
    ours, status = os.readlink(f"/proc/self/fd/{fd}"), os.fstat(fd)
    for pid in own_pids():
        for link, target in open_files(pid):
            if target == ours and _is_file(link, status) and (holder := _Holder(pid, link)).holds(byte):
                yield holder


def _is_file(link: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(link), status)
    except OSError:
        return False


class Waiter:
    """One wait for a lock that `name` describes. See `FileLock.acquire` for `brief`."""

    def __init__(self, fd: int, byte: int | None, name: str, *, brief: bool) -> None:
        status = os.fstat(fd)
        self._fd, self._byte, self._name, self._brief = fd, byte, name, brief
        self._watches: dict[int, StallWatch] | None = {}  # by the holder's PID, until one has been named
        self._lock = status.st_dev, status.st_ino, byte

    def pauses(self) -> Iterator[float]:
        """Yield how long to sleep before each attempt, until waiting is of no more use."""
        holder, now = _stopped.get(self._lock), time.monotonic()
        if holder and holder.holds(self._byte) and is_stopped(holder.pid):
            return
        if now < _hidden_until.get(self._lock, 0):
            return
        pause, looked, seen, suspect = _FIRST_PAUSE_SECONDS, now, now, None
        while True:
            yield pause
            pause = min(pause * 1.3, _LONGEST_PAUSE_SECONDS)
            if time.monotonic() - looked < _LOOK_SECONDS:
                continue
            if look := while_waiting.get():
                look(self._fd, self._byte)
            if holder is None or not holder.holds(self._byte):
                holder = next(_find_holders(self._fd, self._byte), None)
            looked = time.monotonic()
            if holder is None:
                if self._brief and looked - seen > _HIDDEN_SECONDS:
                    _hidden_until[self._lock] = looked + _REMEMBER_HIDDEN_SECONDS
                    return self._say(f"a process in another container has for {_HIDDEN_SECONDS:.0f} s held")
                continue
            seen, stopped = looked, is_stopped(holder.pid)
            if stopped and holder == suspect:  # At two looks in a row, since strace stops it all the time.
                _stopped[self._lock] = holder
                return self._say(f"PID {holder.pid} is stopped, and holds")
            suspect = holder if stopped else None
            self._name_if_idle(holder.pid)

    def _name_if_idle(self, pid: int) -> None:
        """An idle holder may wait for slow storage, or for this process. Only the user can tell."""
        if self._watches is not None:
            watch = self._watches.setdefault(pid, StallWatch(pid))
            watch.look()
            if watch.idle_seconds > _IDLE_SECONDS:
                self._watches = None
                warn(
                    f"still waiting for PID {pid}, which holds the lock of {self._name} and has been idle "
                    f"for {_IDLE_SECONDS:.0f} s. If it waits for another rank in there, neither will go on: "
                    "move that wait out of the call."
                )

    def _say(self, who: str) -> None:
        warn(f"{who} the lock of {self._name}. Going on without it; resume or end that job.")
