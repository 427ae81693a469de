"""Threads that only wait for storage, ahead of those that decode: for `warm`, and for `Loader`'s misses.

1. A key waits, is then read, and leaves when it is taken or forgotten. Reads begin in the order of `start`.
2. No more reads begin than the window allows, those that have ended but are not yet taken included.
3. A read that someone has taken waits at most for loads that run, so later keys cannot hold a taker up.
4. Each read that has begun has a thread. Any other waits here, where the window can still hold it back.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

from onecopy.datasets.sample_cache import SampleCache
from onecopy.fill.window import Window, bytes_held
from onecopy.system.threads import ThreadPool

K = TypeVar("K")


def size_of_miss(miss: tuple[SampleCache, int]) -> int | None:
    """A `size_of` for a cache's slot."""
    cache, slot = miss
    return None if cache.storage is None else cache.storage.size_hint(cache.path(slot))


class ReadAhead(Generic[K]):
    """Calls `read` on keys before they are needed.

    `size_of` tells what a read will need, or 0 for a file of unknown size. None means a whole load, which
    may need anything.
    """

    def __init__(
        self,
        read: Callable[[K], Any],
        threads: int,
        window: Window,
        size_of: Callable[[K], int | None] = lambda _: None,
    ) -> None:
        self._read, self._window, self._size_of = read, window, size_of
        self._waiting: OrderedDict[K, None] = OrderedDict()
        self._reads: dict[K, Future[Any]] = {}
        self._ended: dict[K, None] = {}  # those of `_reads` that have, in that order
        self._awaited: Counter[K] = Counter()  # those that have been taken, until their results are
        self._in_line: set[K] = set()  # those that have a thread, and have yet to pass `_may_begin`
        self._changed = threading.Condition()
        self._pool = ThreadPool(threads)
        self._idle_threads = threads
        self._loading = 0  # how many whole loads run

    def start(self, keys: Iterable[K]) -> None:
        with self._changed:
            self._waiting |= {key: None for key in keys if key not in self._reads}
            self._submit()

    def take(self, key: K) -> Any:
        """Return what is read for a key. Unless that read has begun, the caller's own thread does it."""
        with self._changed:
            read = self._remove(key)
            self._awaited[key] += 1
            if read is None:
                self._in_line.add(key)
            self._submit()
        try:
            return self._read_in_turn(key) if read is None else read.result()
        finally:
            with self._changed:
                self._awaited -= Counter([key])
                self._in_line.discard(key)  # in case `size_of` has raised
                self._changed.notify_all()

    def forget(self, keys: Iterable[K]) -> None:
        """Drop the reads that nobody has taken."""
        with self._changed:
            for key in keys:
                self._remove(key)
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
        allowed = 0 if self._pool.closed else self._window.allowed()
        while self._waiting and self._idle_threads and len(self._reads) < allowed:
            key, _ = self._waiting.popitem(last=False)
            self._idle_threads -= 1
            self._in_line.add(key)
            self._reads[key] = self._pool.submit(self._work, key)
        self._changed.notify_all()

    def _work(self, key: K) -> Any:
        try:
            return self._read_in_turn(key)
        finally:
            with self._changed:
                self._idle_threads += 1
                if key in self._reads:
                    self._ended[key] = None
                self._submit()

    def _read_in_turn(self, key: K) -> Any:
        if size := self._size_of(key):
            self._window.note(size)
        is_whole_load = size is None
        with self._changed:
            self._submit()
            self._changed.wait_for(partial(self._may_begin, key, is_whole_load))
            self._in_line.discard(key)
            self._changed.notify_all()
            if not self._is_wanted(key):
                return None
            self._loading += is_whole_load
        try:
            with self._window.loading() if is_whole_load else nullcontext():
                result = self._read(key)
            if not size:
                self._window.note(bytes_held(result))
            return result
        finally:
            if is_whole_load:
                with self._changed:
                    self._loading -= 1
                    self._changed.notify_all()

    def _is_wanted(self, key: K) -> bool:
        return key in self._reads or key in self._awaited

    def _may_begin(self, key: K, is_whole_load: bool) -> bool:
        """Tell whether a read may go on, although its size or another's may have shrunk the window."""
        if is_whole_load and self._is_wanted(key) and self._loading >= self._window.room_for_loads():
            return False
        if key in self._awaited or key not in self._reads:
            return True
        if is_whole_load and not self._in_line.isdisjoint(self._awaited):
            return False
        allowed = self._window.allowed()
        return len(self._reads) <= allowed or key in islice(self._reads, allowed)
