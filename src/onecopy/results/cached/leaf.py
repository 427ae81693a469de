"""The dataset that reads the cache of one source."""

from __future__ import annotations

from functools import partial
from typing import Any

from onecopy.datasets.leaf import CachedLeaf, Transform, check_index
from onecopy.datasets.reader import Reader, current_reader
from onecopy.errors import RandomSourceError
from onecopy.identity.probes import probe_indices
from onecopy.results.cached.source import SourceCache
from onecopy.results.cached.split.splitting import Replay, Split
from onecopy.results.cached.summaries import AsWritten
from onecopy.results.cached.tables import tables


class CachedSource(CachedLeaf):
    """A source's cached records, completed by the steps that were split off its transform."""

    _machine_cache: SourceCache

    def __init__(self, cache: SourceCache) -> None:
        self._machine_cache = cache
        self._length = len(cache.store)
        self.split = cache.split  # `with_transform` replaces its steps after the cache, or makes it None.

    def __len__(self) -> int:
        return self._length

    @property
    def random_split(self) -> Split | None:
        """The split that `with_transform` acts on. Any other is part of what the user cached."""
        split = self._machine_cache.split
        return split if split is not None and split.point.is_random else None

    def __getitem__(self, index: int) -> Any:
        return self._read_through(current_reader.get(), index)

    def _after_cache(self) -> list[Transform]:
        return [] if self.split is None else [self.split.after]

    def _read_through(self, reader: Reader, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = check_index(index, self._length)
        cache = self._machine_cache
        if not index:  # Once an epoch is enough, and costs the other hits nothing.
            cache.warn_of_edits()
        record = reader.load(cache, index)
        if cache.split is None:
            return record
        if type(record) is not AsWritten:
            if self.split is None:
                return cache.split.skip(record)
            sample = self.split.finish(reader, record)
            if type(sample) is not Replay:
                return sample
            return reader.call("__getitem__", partial(cache.replay, index, sample.error), sample.result)
        if record.is_transformed and self.split is not cache.split:
            raise RandomSourceError(
                f"{cache.describe(index)} cannot be read without the source's own transform.",
                remedy="Assign the other transform to a copy of the dataset, in place of with_transform().",
            )
        return record.sample

    def _fingerprint_(self) -> object:
        identity = self._machine_cache.store.segment.identity
        return identity.key, identity.probes, identity.evidence, self.split and self.split.after

    def _portable_facts(self) -> dict[str, object]:
        cache = self._machine_cache
        probes = zip(probe_indices(self._length), cache.store.segment.identity.probes)
        return {
            **super()._portable_facts(),
            "the source's class or transform": cache.recipe.encode(),
            **{f"the content of sample {slot}": digest and digest.encode() for slot, digest in probes},
        }

    def _portable_tables(self) -> dict[str, object]:
        return tables(self._machine_cache.source)

    def _bare(self) -> CachedSource:
        twin = self._duplicate()
        if self.random_split:
            twin.split = None
        return twin
