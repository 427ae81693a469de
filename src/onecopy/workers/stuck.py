"""Saying where a worker is stuck, and why."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import time
from contextlib import suppress

from onecopy.errors import SampleError
from onecopy.memory.libc import memfd_create
from onecopy.system.lost_threads import LostThreads

_SIGNAL = signal.SIGURG  # A process that has no handler for it yet ignores it.
_ANSWER_SECONDS = 0.1
_MOST_FRAMES, _MOST_NAMES = 3, 4
_OWN_FOLDERS = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(os.__file__)


class DeadlockError(SampleError):
    """All threads of a worker wait for each other, or for one that does not exist."""


class ForkNotes:
    """What a pool keeps of the moment when it forks its workers."""

    def __init__(self) -> None:
        self._lost = LostThreads()
        self._stacks = memfd_create("stacks")

    def enter_worker(self) -> None:
        self._lost.restart_executors()
        # This handler needs neither the GIL nor a running interpreter.
        faulthandler.register(_SIGNAL, self._stacks, all_threads=False, chain=True)

    def explain(self, pid: int) -> str:
        """Return the rest of a sentence that says that a worker waits."""
        names = self._lost.names()
        listed = ", ".join(map(repr, names[:_MOST_NAMES])) + (" and more" if names[_MOST_NAMES:] else "")
        return (
            f"{self._place(pid)}. The worker is a fork, which copies each thread pool, event loop and lock "
            f"but none of their threads{f' (here {listed})' if names else ''}."
        )

    def close(self) -> None:
        os.close(self._stacks)

    def _place(self, pid: int) -> str:
        with suppress(OSError):
            start = os.fstat(self._stacks).st_size
            os.kill(pid, _SIGNAL)
            time.sleep(_ANSWER_SECONDS)
            stack = os.pread(self._stacks, 1 << 16, start).decode(errors="replace")
            stack = stack.partition(" in run_worker\n")[0]  # The rest is what the parent ran when it forked.
            frames = [
                f"{function} ({path}:{line})"
                for path, line, function in re.findall(r'File "(.*)", line (\d+) in (.*)', stack)
                if "-packages/" in path.removeprefix(_OWN_FOLDERS[0]) or not path.startswith(_OWN_FOLDERS)
            ]
            if frames:
                return ", in " + ", called by ".join(frames[:_MOST_FRAMES])
        return ""
