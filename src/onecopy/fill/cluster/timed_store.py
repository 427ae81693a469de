"""A process group's store with a time limit. torch sets none, so a frozen holder would hang every rank."""

from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any

from torch.distributed import Store  # type: ignore[attr-defined]

from onecopy.system.threads import ThreadPool


class TimedStore:
    """Has the methods of `plain`, and calls them on a thread that can be left behind.

    Once one call is late, all fail.
    """

    def __init__(self, plain: Store, thread: ThreadPool, limit_seconds: float) -> None:
        self.plain = plain
        self._thread = thread
        self._limit_seconds = limit_seconds

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self.plain, method))

    def _call(self, function: Callable[..., Any], *arguments: object) -> Any:
        if not self._thread.closed:
            answer = self._thread.submit(function, *arguments)
            if wait([answer], self._limit_seconds).done and not answer.cancelled():
                return answer.result()
            self._thread.stop()
        raise RuntimeError(f"no answer within {self._limit_seconds:g} s")
