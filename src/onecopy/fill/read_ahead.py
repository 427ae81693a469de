"""Threads that only wait for storage, ahead of the few that decode."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Generic, TypeVar

from onecopy.fill.concurrency import Concurrency, estimate_bytes
from onecopy.system.threads import ThreadPool

T = TypeVar("T")
R = TypeVar("R")


class ReadAhead(Generic[T, R]):
    """Calls `read` on the tasks that `take` gives, and holds the results until they are taken in turn.

    `size_of` tells what a read will need, or 0 if it cannot.
    """

    def __init__(
        self,
        take: Callable[[int], list[T]],
        read: Callable[[T], R],
        size_of: Callable[[T], int],
        threads: int,
    ) -> None:
        self._take, self._read, self._size_of = take, read, size_of
        self._concurrency = Concurrency(2 * threads, sizes_known=True)
        self._results: SimpleQueue[tuple[T, R] | BaseException | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._held = 0  # being read, or waiting to be taken
        self._readers = threads
        self._pool = ThreadPool(threads)
        for _ in range(threads):
            self._pool.submit(self._work).add_done_callback(self._reader_ended)

    def take(self, _: int) -> list[tuple[T, R]]:
        """Wait for the next task that has been read. There is none at the end."""
        result = self._results.get()
        if result is None:
            self._results.put(None)  # for the other takers
            return []
        if isinstance(result, BaseException):
            raise result
        with self._changed:
            self._held -= 1
            self._changed.notify(2)  # More may be allowed than before.
        return [result]

    def close(self) -> None:
        self._pool.stop()
        self._results.put(None)
        with self._changed:
            self._changed.notify_all()
        self._pool.close()
        self._concurrency.close()

    def _work(self) -> None:
        while not self._pool.closed and (tasks := self._take(1)):
            if size := self._size_of(tasks[0]):
                self._concurrency.note(size)
            with self._changed:
                self._changed.wait_for(lambda: self._held < self._concurrency.allowed() or self._pool.closed)
                self._held += 1
            if not self._pool.closed:
                result = self._read(tasks[0])
                if not size:
                    self._concurrency.note(estimate_bytes(result))
                self._results.put((tasks[0], result))

    def _reader_ended(self, reader: Future[None]) -> None:
        if not reader.cancelled() and (error := reader.exception()):
            self._results.put(error)
        with self._changed:
            self._readers -= 1
            if not self._readers:
                self._results.put(None)
