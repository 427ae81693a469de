"""Telling a process that will never go on from one that is only slow.

A fork copies the state of every thread pool and lock, but none of the threads. A child that waits for one of
those threads is asleep on a futex, like a child that waits for a live thread. Only the whole process tells
the two apart, so it is looked at from outside, through /proc. That also works if it holds the GIL.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from onecopy.system.processes import stat_fields

DEADLOCK_SECONDS = 3.0
_LONGEST_STEP_SECONDS = 1.0  # A longer gap between two looks means that the watcher was suspended too.
_IDLE_SHARE, _IDLE_TICKS = 0.02, 2  # of a core, which polling and heartbeats stay below
_FUTEX = {"x86_64": "202", "aarch64": "98", "riscv64": "98", "ppc64le": "221"}.get(os.uname().machine)
_FUTEX_PRIVATE = 128
_BYSTANDER = b"onecopy-aside"


def stand_aside() -> None:
    """Declare that no load ever waits for this thread, so that its waking does not hide a deadlock."""
    with suppress(OSError):
        Path("/proc/thread-self/comm").write_bytes(_BYSTANDER)


class _Thread(NamedTuple):
    sleeps: int  # how often it has gone to sleep
    is_on_lock: bool
    needs_sibling: bool  # Only another thread of the process can wake it: no timer, I/O or other process.


class StallWatch:
    """Follows a process that has work to do. Call `look` a few times a second.

    Attributes:
        idle_seconds: For how long it has used next to no CPU. Slow I/O looks like this.
        locked_seconds: For how long its main thread has also waited for a lock, while no thread has come
            back from anything but a lock. That may be a deadlock behind a timeout, or one long request.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.reset()

    def reset(self) -> None:
        """Note that the process has made progress."""
        self.idle_seconds = self.locked_seconds = self._deadlocked_seconds = 0.0
        self._looked, self._ticks = time.monotonic(), 0
        self._threads: dict[int, _Thread] = {}

    @property
    def is_deadlocked(self) -> bool:
        """Whether every thread waits for another. That is a proof, so no slow load is mistaken for it."""
        return self._deadlocked_seconds >= DEADLOCK_SECONDS

    def look(self) -> None:
        try:
            ticks = sum(map(int, stat_fields(f"/proc/{self._pid}")[11:15]))
            threads = _sleeping_threads(self._pid)
        except OSError:  # It, or one of its threads, has just ended.
            self.reset()
            return
        now, before = time.monotonic(), self._threads
        step, self._looked, self._threads = min(now - self._looked, _LONGEST_STEP_SECONDS), now, threads
        if ticks - self._ticks > _IDLE_TICKS + self.idle_seconds * _IDLE_SHARE * os.sysconf("SC_CLK_TCK"):
            self._ticks, self.idle_seconds, self.locked_seconds = ticks, 0.0, 0.0
        else:
            self.idle_seconds += step
        main = threads.get(self._pid)
        is_locked = main and main.is_on_lock
        if threads:  # A thread that polls is now and then seen awake, which tells nothing.
            is_quiet = all(each.is_on_lock or each == before.get(tid, each) for tid, each in threads.items())
            self.locked_seconds = self.locked_seconds + step if is_locked and is_quiet else 0.0
        is_deadlocked = (
            is_locked and threads == before and all(each.needs_sibling for each in threads.values())
        )
        self._deadlocked_seconds = self._deadlocked_seconds + step if is_deadlocked else 0.0


def _sleeping_threads(pid: int) -> dict[int, _Thread]:
    """Describe a process's threads but the bystanders. Return none unless all of them sleep."""
    threads = {}
    for folder in Path(f"/proc/{pid}/task").iterdir():
        status = dict(line.partition(b":\t")[::2] for line in (folder / "status").read_bytes().splitlines())
        if not status[b"State"].startswith(b"S"):
            return {}
        if status[b"Name"] != _BYSTANDER:
            threads[int(folder.name)] = _Thread(
                int(status.get(b"voluntary_ctxt_switches", 0)), *_wait(folder)
            )
    return threads


def _wait(thread: Path) -> tuple[bool, bool]:
    """Tell whether a thread waits for a lock of its own process, and whether it does so with no timeout."""
    if _FUTEX:
        with suppress(OSError):  # A strict ptrace policy hides the call.
            number, *arguments = (thread / "syscall").read_text().split()
            if number != _FUTEX:
                return False, False
            address, operation, _, timeout = (int(each, 16) for each in arguments[:4])
            is_own = bool(operation & _FUTEX_PRIVATE) or _is_private(thread, address)
            return is_own, is_own and not timeout
    return "futex" in (thread / "wchan").read_text(), False


def _is_private(thread: Path, address: int) -> bool:
    """Tell whether an address lies in memory that no other process has. Joining a thread waits on such."""
    for line in (thread / "maps").read_bytes().splitlines():
        extent, access, _ = line.split(maxsplit=2)
        start, end = (int(each, 16) for each in extent.split(b"-"))
        if start <= address < end:
            return access.endswith(b"p")
    return False
