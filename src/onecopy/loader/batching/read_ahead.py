"""Fetching the misses among coming samples, many at a time, so that a first epoch does not wait on each."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np

from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.tree import walk
from onecopy.memory import codec
from onecopy.memory.budget import InFlight
from onecopy.memory.libc import Bytes
from onecopy.system.threads import READS_IN_FLIGHT, ThreadPool

Key = tuple[SampleCache, int]

_MOST_BYTES = 128 << 20  # of samples that are being fetched, or wait to be taken
_FIRST_READS = 2  # until the size of a sample is known


class ReadAhead:
    """Reads ahead in those of some caches that threads may fill."""

    def __init__(self, caches: Iterable[SampleCache]) -> None:
        self._caches = {cache for cache in caches if cache.thread_safe}
        self._waiting: dict[Key, None] = {}  # in order
        self._reads: dict[Key, Future[Any]] = {}
        self._sample_bytes = 0  # follows a larger sample at once, and smaller ones slowly
        self._claim: InFlight | None = None
        self._pool = ThreadPool(READS_IN_FLIGHT)
        self._lock = threading.Lock()

    def start(self, dataset: object, indices: Sequence[int]) -> list[Key]:
        """Start to fetch the misses among some samples. The caller passes the result to `forget`."""
        keys: list[Key] = []
        # A bad index is reported by the read itself, at its place in the epoch.
        with suppress(IndexError, TypeError, ValueError):
            for leaf, inner, _ in walk(dataset, np.array(indices, np.int64)) if self._caches else ():
                cache = leaf._machine_cache
                if cache in self._caches and (slots := leaf._slots(inner)) is not None:
                    keys += [(cache, slot) for slot in slots[~cache.store.cached(slots)].tolist()]
        if keys:
            self._claim = self._claim or InFlight(_MOST_BYTES)
            with self._lock:
                self._waiting |= {key: None for key in keys if key not in self._reads}
                self._submit()
        return keys

    def fill(self, cache: SampleCache, slot: int) -> Bytes:
        """Finish a miss, and return its payload."""
        with self._lock:
            self._waiting.pop((cache, slot), None)
            read = self._reads.pop((cache, slot), None)
            self._submit()
        return codec.join(cache.fill(slot) if read is None else cache.put_fetched(slot, read.result()))

    def forget(self, keys: list[Key]) -> None:
        """Drop reads that nobody took, because another process stored their samples first."""
        with self._lock:
            for key in keys:
                self._waiting.pop(key, None)
                if read := self._reads.pop(key, None):
                    read.cancel()
            self._submit()

    def close(self) -> None:
        self._pool.close()
        with self._lock:
            self._waiting.clear()
            self._reads.clear()
        if self._claim is not None:
            self._claim.close()

    def _submit(self) -> None:
        if self._claim is None or self._pool.closed:
            return
        most = max(1, self._claim.nbytes // self._sample_bytes) if self._sample_bytes else _FIRST_READS
        while self._waiting and len(self._reads) < most:
            del self._waiting[key := next(iter(self._waiting))]
            self._reads[key] = self._pool.submit(self._fetch, *key)

    def _fetch(self, cache: SampleCache, slot: int) -> Any:
        fetched = cache.fetch(slot)
        nbytes = sum(len(part) for part in fetched if isinstance(part, bytes | memoryview | np.ndarray))
        with self._lock:
            self._sample_bytes = max(1, nbytes, self._sample_bytes * 15 // 16)
            self._submit()
        return fetched
