"""The threads that a fork leaves behind: replacing those that can be replaced, and naming the others."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

# All that ties an executor to its threads, in Python 3.10 to 3.14.
_OF_THREADS = ("_threads", "_idle_semaphore", "_work_queue", "_shutdown_lock")


class LostThreads:
    """Make it just before a fork."""

    def __init__(self) -> None:
        self._threads = [each for each in threading.enumerate() if each is not threading.current_thread()]

    def names(self) -> list[str]:
        """Name those that a load might wait for, newest first. Native threads have no names in Python."""
        others = (each for each in self._threads if not (each.name.startswith("onecopy") or _executor(each)))
        return [each.name for each in others if each is not threading.main_thread()][::-1]

    def restart_executors(self) -> None:
        """In the child, have each `ThreadPoolExecutor`, such as dask's, start new threads when it is used."""
        for executor in filter(None, map(_executor, self._threads)):
            unused = vars(ThreadPoolExecutor(1))
            vars(executor).update({name: unused[name] for name in _OF_THREADS if name in unused})


def _executor(thread: threading.Thread) -> ThreadPoolExecutor | None:
    with suppress(AttributeError):  # A thread that has ended drops its target.
        if thread._target.__module__ == ThreadPoolExecutor.__module__:  # type: ignore[attr-defined]
            return thread._args[0]()  # type: ignore[attr-defined, no-any-return]
    return None
