"""Caching the samples of whole shards from front to back, which also lists them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial

from onecopy.datasets.failures import FAILURES_IN_A_ROW, broken_source_error, load_error
from onecopy.datasets.shards.store import ShardStore, Sweep
from onecopy.storage.archives.source import stream_each
from onecopy.storage.shards.listing import Contents, list_by_headers


class StreamingFill:
    """A sample that fails is left to a later read, which reports it, unless `on_error` says to raise now."""

    def __init__(self, store: ShardStore, workers: int | None = None, on_error: str | None = None) -> None:
        self.shards_listed = 0
        self._store, self._on_error = store, on_error
        self._threads = None if workers is None else max(1, workers)
        self._samples = self._failures_in_a_row = 0

    def list_all(self) -> Iterator[Contents]:
        """Once nothing more can be stored, only the headers of the other shards are read."""
        shards = self._store.files.shards
        yield from self._counted(self.read(range(len(shards))))
        yield from self._counted(list_by_headers(shards[self.shards_listed :]))

    def read(
        self, shards: Sequence[int], is_stopped: Callable[[], bool] = lambda: False
    ) -> Iterator[Contents]:
        """Yield what each shard holds, up to the one in which the cache fills up or the samples all fail."""
        store = self._store
        with closing(Sweep(store, self._threads)) as sweep:
            for shard, reader in zip(shards, stream_each(map(store.files.file, shards))):
                contents = Contents()
                for sample in contents.read(reader, store.form.is_wanted):
                    if is_stopped():
                        return
                    if not store.keyed.full:
                        done = partial(self._done, self._samples, shard, sample.start)
                        sweep.add(shard, sample, is_compressed=contents.is_compressed, done=done)
                    self._samples += 1
                yield contents
                if store.keyed.full or self._failures_in_a_row >= FAILURES_IN_A_ROW:
                    break
                reader.file.advise(os.POSIX_FADV_DONTNEED)  # So that RAM does not hold it twice.
            sweep.finish()

    def _counted(self, shards: Iterator[Contents]) -> Iterator[Contents]:
        for contents in shards:
            self.shards_listed += 1
            yield contents

    def _done(self, slot: int, shard: int, start: int, cause: BaseException | None) -> None:
        self._failures_in_a_row = 0 if cause is None else self._failures_in_a_row + 1
        if cause is None or self._on_error is None:
            return
        error = load_error(self._store.describe(slot, shard, start), cause)
        if self._on_error == "raise":
            raise error from cause
        if self._failures_in_a_row >= FAILURES_IN_A_ROW:
            raise broken_source_error(FAILURES_IN_A_ROW, slot + 1 - FAILURES_IN_A_ROW, error) from error
