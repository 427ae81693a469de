"""One pass of a `Loader`: the iterator that the loop holds, and the tasks that it has not finished."""

from __future__ import annotations

import atexit
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onecopy.loader.batching.task import BatchTask

_passes: set[weakref.ref[Generator[object, None, None]]] = set()


class Backlog:
    """A pass's tasks. Those that were taken but are not done come again when it is iterated anew."""

    def __init__(self, tasks: Iterator[BatchTask]) -> None:
        self._tasks = tasks
        self._taken: deque[BatchTask] = deque()

    def __iter__(self) -> Iterator[BatchTask]:
        yield from list(self._taken)
        for task in self._tasks:
            self._taken.append(task)
            yield task

    def __bool__(self) -> bool:
        return bool(self._taken)

    def done(self) -> BatchTask:
        """Strike off the oldest task that was taken, and return it."""
        return self._taken.popleft()


@dataclass
class Failure:
    """Stands in a failed batch's place. The error is taken out, or its traceback would close a cycle."""

    errors: list[Exception]


class Pass(Iterator[Any]):
    """One pass of a loader. It starts with its first batch, and ends its threads when it is dropped."""

    def __init__(self, loader: Sized, batches: Generator[object, None, None]) -> None:
        self._loader = loader
        self._batches = batches
        _passes.add(weakref.ref(batches, _passes.discard))  # A WeakSet's callback could swallow a Ctrl-C.

    def __next__(self) -> Any:
        batch = next(self._batches)
        if type(batch) is Failure:
            raise batch.errors.pop()
        return batch

    def __len__(self) -> int:
        return len(self._loader)


@atexit.register
def _close_passes() -> None:
    """End unfinished passes while the modules that their clean-up needs are still whole."""
    for batches in filter(None, [reference() for reference in list(_passes)]):
        with suppress(ValueError):  # A daemon thread is inside it.
            batches.close()
