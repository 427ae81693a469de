"""Running the user's code in a short-lived child, so that nothing it opens or starts reaches the parent."""

from __future__ import annotations

import ctypes
import gc
import math
import os
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import util
from multiprocessing.connection import Connection
from typing import Generic, NoReturn, TypeVar

from onecopy.system.lost_threads import LostThreads
from onecopy.system.open_files import unshare_positions
from onecopy.system.processes import stat_fields
from onecopy.system.stalls import DEADLOCK_SECONDS, StallWatch

T = TypeVar("T")
R = TypeVar("R")

HANG_SECONDS = 30.0  # without an answer or any use of the CPU
_POLL_SECONDS = 0.25
_MOST_LOSSES = 3
_PR_SET_PDEATHSIG = 1

is_child = False  # whether this process is such a child


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a call that crashed or hung."""

    reason: str


class NeedsParent:
    """Stands for the result of a call that may only have failed because it ran in a fork."""


def map_in_child(
    function: Callable[[T], R], items: Sequence[T], *, most_seconds: float = math.inf
) -> list[R | Lost | NeedsParent]:
    """Call a function for each item, in one forked child. After a crash or a hang, another takes over."""
    results: list[R | Lost | NeedsParent] = []
    for _ in range(_MOST_LOSSES):
        if len(results) == len(items):
            break
        try:
            child = _Child(function, items[len(results) :])
        except OSError:  # No memory or process is left for it.
            return results + [NeedsParent()] * (len(items) - len(results))
        try:
            while len(results) < len(items) and child.is_usable:
                results.append(child.receive(most_seconds))
        finally:
            child.end()
    return results + results[-1:] * (len(items) - len(results))


class _Child(Generic[T, R]):
    def __init__(self, function: Callable[[T], R], items: Sequence[T]) -> None:
        self.is_usable, self._is_reaped = True, False
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The child would write what is buffered a second time.
                stream.flush()
        ends = os.pipe()
        self._answers = Connection(ends[0], writable=False)
        # Not through multiprocessing, which forbids a DataLoader's worker to have children.
        with Connection(ends[1], readable=False) as sender, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of a fork beside threads. `receive` allows for it.
            lost = LostThreads()
            self._pid = os.fork()
            if not self._pid:
                _serve(function, items, sender, lost)

    def receive(self, most_seconds: float) -> R | Lost | NeedsParent:
        watch, ticks = StallWatch(self._pid), None
        started = busy_at = time.monotonic()
        while not self._answers.poll(min(_POLL_SECONDS, most_seconds)):
            now, (state, used) = time.monotonic(), self._status()
            if state == "Z":  # Another process holds the pipe open.
                return self._lose(self._cause_of_death())
            if used != ticks or state == "R":
                ticks, busy_at = used, now
            watch.look()
            if watch.locked_seconds > DEADLOCK_SECONDS:  # No proof is needed, as the parent makes the call.
                self.is_usable = False
                return NeedsParent()
            if now - busy_at > HANG_SECONDS or now - started > most_seconds:
                return self._lose(f"hung for {min(HANG_SECONDS, most_seconds):.0f} s")
        try:
            return self._answers.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            return self._lose(self._cause_of_death())
        except Exception:  # The answer names a class that only the child has.
            return NeedsParent()

    def end(self) -> None:
        self._answers.close()
        if not self._is_reaped:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                if self.is_usable or self._status()[0] != "D":  # A dead mount would block the wait too.
                    os.waitpid(self._pid, 0)

    def _lose(self, reason: str) -> Lost:
        self.is_usable = False
        return Lost(reason)

    def _cause_of_death(self) -> str:
        self._is_reaped = True
        with suppress(ChildProcessError, ValueError):
            if (code := os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])) < 0:
                return f"ended its process with {signal.Signals(-code).name}"
        return "ended its process"

    def _status(self) -> tuple[str, list[bytes]]:
        """Return the child's state, and the CPU time that it has used."""
        try:
            fields = stat_fields(f"/proc/{self._pid}")
        except OSError:
            return "Z", []
        return fields[0].decode(), fields[11:15]


def _serve(function: Callable[[T], R], items: Sequence[T], sender: Connection, lost: LostThreads) -> NoReturn:
    global is_child
    is_child = True
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        gc.freeze()  # The parent's garbage may own temporary files, or memory on a GPU.
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads did not come along.
        lost.restart_executors()
        unshare_positions()
        _drop_connections()
        util._run_after_forkers()  # type: ignore[attr-defined]  # A Manager's proxies then connect anew.
        for item in items:
            try:
                sender.send(function(item))
            except (Exception, SystemExit):
                sender.send(NeedsParent())
    finally:
        os._exit(0)


def _drop_connections() -> None:
    """Make inherited sockets fail. A request on one would put the parent's end out of step with its peer."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd > 2 and stat.S_ISSOCK(os.fstat(fd).st_mode):
                os.dup2(nothing, fd)
