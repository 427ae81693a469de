"""Listing shards and caching their samples in one pass, from front to back."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial

from onecopy.datasets.failures import FAILURES_IN_A_ROW, broken_source_error, load_error
from onecopy.datasets.shards.cache import describe
from onecopy.datasets.shards.store import ShardStore, Sweep
from onecopy.storage.archives.source import stream_each
from onecopy.storage.shards.listing import Contents, list_by_headers


class FirstPass:
    """With `substitutes`, a sample that fails is left to the fill that follows, which reports it."""

    def __init__(self, store: ShardStore, workers: int | None, *, substitutes: bool) -> None:
        self.shards_done = 0
        self._store, self._workers, self._substitutes = store, workers, substitutes
        self._samples = self._failures_in_a_row = 0

    def run(self) -> Iterator[Contents]:
        """Once the cache is full, only the headers of the other shards are read."""
        yield from self._counted(self._read_until_full())
        yield from self._counted(list_by_headers(self._store.files.shards[self.shards_done :]))

    def _counted(self, shards: Iterator[Contents]) -> Iterator[Contents]:
        for contents in shards:
            self.shards_done += 1
            yield contents

    def _read_until_full(self) -> Iterator[Contents]:
        store, files = self._store, self._store.files
        threads = None if self._workers is None else max(1, self._workers)
        with closing(Sweep(store, threads)) as sweep:
            for shard, reader in enumerate(stream_each(map(files.file, range(len(files.shards))))):
                contents = Contents()
                for sample in contents.read(reader, store.form.is_wanted):
                    if not store.keyed.full:
                        done = partial(self._done, self._samples, shard, sample.start)
                        sweep.add(shard, sample, is_compressed=contents.is_compressed, done=done)
                    self._samples += 1
                yield contents
                if store.keyed.full:
                    break
                reader.file.advise(os.POSIX_FADV_DONTNEED)  # So that RAM does not hold it twice.
            sweep.finish()

    def _done(self, slot: int, shard: int, start: int, cause: BaseException | None) -> None:
        self._failures_in_a_row = 0 if cause is None else self._failures_in_a_row + 1
        if cause is None:
            return
        error = load_error(describe(slot, self._store.files.shards[shard].name, start), cause)
        if not self._substitutes:
            raise error from cause
        if self._failures_in_a_row >= FAILURES_IN_A_ROW:
            raise broken_source_error(FAILURES_IN_A_ROW, slot + 1 - FAILURES_IN_A_ROW, error) from error
