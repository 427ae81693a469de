"""Threads that only wait for storage, ahead of those that decode: for `warm`, and for `Loader`'s misses.

1. A key waits, is then read, and leaves when it is taken or forgotten. Reads begin in the order of `start`.
2. No more reads begin than the window allows, those that have ended but are not yet taken included.
3. A read that someone has taken never waits for the window, so a taker cannot be held up by later keys.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from onecopy.fill.window import Window, bytes_held
from onecopy.system.threads import ThreadPool

K = TypeVar("K")


class ReadAhead(Generic[K]):
    """Calls `read` on keys before they are needed. `size_of` tells what a read will need, or 0."""

    def __init__(
        self,
        read: Callable[[K], Any],
        threads: int,
        window: Window,
        size_of: Callable[[K], int] | None = None,
    ) -> None:
        self._read, self._window, self._size_of = read, window, size_of
        self._waiting: dict[K, None] = {}
        self._reads: dict[K, Future[Any]] = {}
        self._ended: dict[K, None] = {}  # those of `_reads` that have, in that order
        self._changed = threading.Condition()
        self._pool = ThreadPool(threads)

    def start(self, keys: Iterable[K]) -> None:
        with self._changed:
            self._waiting |= {key: None for key in keys if key not in self._reads}
            self._submit()

    def take(self, key: K) -> Any:
        """Return what is read for a key. Unless that read has begun, the caller's own thread does it."""
        with self._changed:
            read = self._remove(key)
            self._submit()
        return self._read(key) if read is None else read.result()

    def forget(self, keys: Iterable[K]) -> None:
        """Drop the reads that nobody has taken."""
        with self._changed:
            for read in filter(None, map(self._remove, keys)):
                read.cancel()
            self._submit()

    def as_completed(self, take_keys: Callable[[int], list[K]]) -> Iterator[tuple[K, Any]]:
        """Read all that `take_keys` gives, a few at a time, and yield each key with its result."""
        while not self._pool.closed:
            self.start(take_keys(max(1, self._window.most - len(self._waiting) - len(self._reads))))
            with self._changed:
                self._changed.wait_for(lambda: self._ended or not self._reads)
                if not self._ended:
                    return
                key = next(iter(self._ended))
            yield key, self.take(key)

    def close(self) -> None:
        self._pool.stop()
        with self._changed:
            self.forget([*self._waiting, *self._reads])
        self._pool.close()
        self._window.close()

    def _remove(self, key: K) -> Future[Any] | None:
        self._waiting.pop(key, None)
        self._ended.pop(key, None)
        return self._reads.pop(key, None)

    def _submit(self) -> None:
        while self._waiting and len(self._reads) < self._window.allowed() and not self._pool.closed:
            del self._waiting[key := next(iter(self._waiting))]
            self._reads[key] = self._pool.submit(self._work, key)
        self._changed.notify_all()

    def _work(self, key: K) -> Any:
        try:
            if size := self._size_of and self._size_of(key):
                self._window.note(size)
                with self._changed:
                    self._submit()
                    self._changed.wait_for(partial(self._fits, key))
            result = self._read(key)
            if not size:
                self._window.note(bytes_held(result))
            return result
        finally:
            with self._changed:
                if key in self._reads:
                    self._ended[key] = None
                self._submit()

    def _fits(self, key: K) -> bool:
        """Tell whether a read may go on, although its size may have shrunk the window."""
        allowed = self._window.allowed()
        return len(self._reads) <= allowed or key not in self._reads or key in islice(self._reads, allowed)
