"""The dataset that reads the cache of one source."""

from __future__ import annotations

from functools import partial
from typing import Any

from onecopy.datasets.leaf import CachedLeaf, check_index
from onecopy.datasets.stage import Caller, Stage, current_caller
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
        if type(index) is not int or not 0 <= index < self._length:
            index = check_index(index, self._length)
        cache = self._machine_cache
        if not index:  # Once an epoch is enough, and costs the other hits nothing.
            cache.warn_of_edits()
        record = cache.load(index)
        return record if cache.split is None else self._stage().run(record, index, current_caller.get())

    def _stage(self) -> Stage:
        cache = self._machine_cache
        return Stage() if cache.split is None else SplitStage(cache, self.split)

    def _fingerprint_(self) -> object:
        identity = self._machine_cache.store.segment.identity
        return identity.key, identity.probes, identity.evidence, self.split and self.split.after

    def _portable_facts(self) -> dict[str, object]:
        cache = self._machine_cache
        probes = zip(probe_indices(self._length), cache.store.segment.identity.probes)
        return {
            **super()._portable_facts(),
            "the source's class or transform": cache.digests.recipe.encode(),
            **{f"the content of sample {slot}": digest and digest.encode() for slot, digest in probes},
        }

    def _portable_tables(self) -> dict[str, object]:
        return tables(self._machine_cache.source)

    def _bare(self) -> CachedSource:
        twin = self._duplicate()
        if self.random_split:
            twin.split = None
        return twin


class SplitStage(Stage):
    """Makes a sample of a record, by the steps that were split off. With no `split`, it skips them."""

    def __init__(self, cache: SourceCache, split: Split | None) -> None:
        self.transform = None if split is None else split.after
        self._cache = cache
        self._split: Split = split or cache.split  # type: ignore[assignment]

    def arguments(self, sample: Any) -> Any:
        return self._split.arguments(sample)

    def with_result(self, sample: Any, result: object) -> Any:
        return self._split.with_result(sample, result)

    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        if type(sample) is not AsWritten:
            if self.transform is None:
                return self._split.skip(sample)
            sample = self._split.finish(sample, caller)
            if type(sample) is not Replay:
                return sample
            return caller.call(partial(self._cache.replay, slot, sample.error), sample.result)
        if sample.is_transformed and (self.transform is None or self._split is not self._cache.split):
            raise RandomSourceError(
                f"{self._cache.describe(slot)} cannot be read without the source's own transform.",
                remedy="Assign the other transform to a copy of the dataset, in place of with_transform().",
            )
        return sample.sample
