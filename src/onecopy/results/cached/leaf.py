"""The dataset that reads the cache of one source, and moves on to another when that source changes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from onecopy.attributes import attributes
from onecopy.datasets.leaf import CachedLeaf, Transform, check_index, is_integer
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.stage import Caller, Stage, current_caller
from onecopy.errors import RandomSourceError, UnsupportedError, warn
from onecopy.identity import passes
from onecopy.identity.checks import Checks
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.header import State, is_first
from onecopy.results.cached.advice import about_files
from onecopy.results.cached.calls import SourceCall, SourceOptions
from onecopy.results.cached.inputs import TRANSFORMS, Inspector
from onecopy.results.cached.opening import Opener, open_all
from onecopy.results.cached.source import SourceCache
from onecopy.results.cached.split.splitting import AsWritten, Replay, Split
from onecopy.results.cached.split.stand_ins import (
    TRANSFORM_NAMES,
    Attributes,
    OnOneRow,
    copy_of,
    with_attribute,
)
from onecopy.results.cached.tables import tables
from onecopy.samples import Source

_MOST_IDLE_CACHES = 3  # After so many in a row without a hit, the source runs as written until it rests.


class CachedSource(CachedLeaf):
    """A source's cached records, completed by the steps that were split off its transform."""

    _machine_cache: SourceCache
    _no_tables_ = frozenset({"origin", "assigned", "after"})  # for the key of a source that holds this one

    def __init__(self, cache: SourceCache, call: SourceCall) -> None:
        self.origin = cache.source  # The cache's source is a copy of it, once `assigned` differs from it.
        self.assigned: dict[str, Any] = {}  # the transforms that hold here, whatever the origin's are
        self.after: tuple[Transform | None] | None = None  # what replaces the random steps after the cache
        self._call = call
        self._origin_attributes: Attributes | None = None
        self._idle_caches = 0
        self._is_paused = False
        self._adopt(cache)
        self._note_look()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._call.leaves.add(self)

    def __len__(self) -> int:
        self._sync()
        try:
            return len(self._machine_cache.source)
        except OSError:  # It counts files that are away.
            return self._length

    @property
    def random_split(self) -> Split | None:
        """The split that `with_transform` acts on. Any other is part of what the user cached."""
        split = self._machine_cache.split
        return split if split is not None and split.point.is_random else None

    def __getitem__(self, index: int) -> Any:
        if self._origin_attributes is not None:
            self._sync()
        cache = self._machine_cache
        is_usual = type(index) is int and 0 <= index < self._length and self._reads_left > 0
        if is_usual and self._turn is passes.turn and cache.is_surely_current(index):
            self._reads_left -= 1
        elif not is_integer(index):
            return self._for_other_index(index).by_other_index(index)
        else:
            index, cache = self._follow(index), self._machine_cache
            if not self._reads_its_cache():
                return cache.as_written(index)
        record = cache.load(index)
        return record if cache.split is None else self._stage().run(record, index, current_caller.get())

    def read_batch(self, indices: list[int]) -> Any:
        """Return what the source's own `__getitems__` would."""
        if other := [index for index in indices if not is_integer(index)]:
            return self._for_other_index(other[0]).read_batch(indices, None)
        if self._machine_cache.findings.batches == "view":
            self._sync()
            return self._machine_cache.read_batch(indices, self.__getitem__)
        slots = [self._follow(index) for index in indices]
        cache, after = self._machine_cache, self.split and self.split.after
        if not self._reads_its_cache():
            return cache.read_batch(slots, None)
        if type(after) is OnOneRow:
            return after.on_batch([cache.load(slot) for slot in slots])
        if cache.findings.batches != "bulk" or self._needs_records():
            return [self[slot] for slot in slots]
        # Only of a stored sample is it known that `__getitems__` gives it, and leaves it as it is.
        if (records := cache.load_stored(slots)) is None:
            return cache.read_batch(slots, None)
        stage, caller = self._stage(), current_caller.get()
        return [stage.run(record, slot, caller) for record, slot in zip(records, slots)]

    def replace_after(self, after: Transform | None) -> None:
        self.after = (after,)
        self._adopt(self._machine_cache)

    def _for_other_index(self, index: object) -> SourceCache:
        """Return the cache for a read that has no slot, which only the source as written can give."""
        self._sync()
        if self._needs_records():
            raise UnsupportedError(
                f"a {type(index).__name__} as an index is passed on to the source, which knows nothing of "
                "size=, store= or with_transform().",
                remedy="Use an integer index, or leave those out.",
            )
        return self._machine_cache

    def _follow(self, index: int) -> int:
        """Look for changes before a read, and return its slot."""
        self._reads_left -= 1
        if self._reads_left < 0 or self._turn is not passes.turn:
            begin_pass([self], is_announced=self._turn is not passes.turn)
            self._reads_left -= 1
        else:
            self._sync()
        if type(index) is not int or not 0 <= index < self._length:
            index = check_index(index, len(self))
            if index >= self._length:
                follow([self])
        cache = self._machine_cache
        if not cache.is_spent:
            if not cache.is_surely_current(index):
                follow([self], index)
        elif self._needs_records() and not cache.inputs.has_its_transforms():
            follow([self])
        return index if index < self._length else check_index(index, self._length)

    def _begin_pass_(self) -> None:
        begin_pass([self])

    def _counted_cache(self) -> SampleCache:
        return self._machine_cache.counted()

    def _expect_other_indices(self) -> None:
        cache = self._machine_cache
        if not cache.options.placement.keep and cache.store.segment.fd >= 0:  # A kept one outlasts workers.
            cache.open_fallback()

    def close(self) -> None:
        self._machine_cache.fallback = None
        super().close()

    def _note_look(self) -> None:
        self._turn, self._pass = passes.turn, passes.current
        # Where no loader tells of passes, a read of each sample counts as one.
        self._reads_left = sys.maxsize if passes.in_worker else self._length

    def _sync(self) -> None:
        """Pass what has been assigned on the origin on to its copy."""
        if self._origin_attributes is None or not (news := self._origin_attributes.reassigned()):
            return
        cache = self._machine_cache
        if not (self.after or news.keys().isdisjoint(self.assigned)):  # The later assignment holds.
            held = attributes(self.origin)
            news, self.assigned = news | {name: held.get(name) for name in self.assigned}, {}
        if cache.source is not self.origin:
            for name in news.keys() - self.assigned.keys():
                object.__setattr__(cache.source, name, news[name])
        elif not news.keys().isdisjoint(self.assigned):
            self._machine_cache = cache.for_copy(copy_of(self.origin, self.assigned))

    def _opener(self, index: int | None, is_thorough: bool, inspect: Inspector) -> Opener | None:
        """Look for changes, and return what opens the next cache, if one is needed."""
        self._sync()
        cache = self._machine_cache
        inputs, state = cache.inputs, cache.store.state
        inputs.look(index, inspect, is_thorough=is_thorough)
        is_new_worker = passes.is_new_worker()  # Its cache would end with it.
        if not cache.is_outdated:
            if not (self._is_paused and is_thorough) or is_new_worker:
                return None
            self._is_paused = False
            return Opener.after(cache, self._call, inspect)
        if inputs.was_late and not cache.is_spent:  # Misses may have met the change, and been stored.
            cache.store.drop(state[State.DROPS] + 1)
        self._idle_caches = 0 if state[State.HIT] else self._idle_caches + 1
        if is_new_worker or self._idle_caches >= _MOST_IDLE_CACHES:
            state[State.FALLS_BACK] |= is_new_worker
            cause = f"{inputs.latest} {'differs in a worker' if is_new_worker else 'keeps changing'}"
            cache.cause = cache.cause or cause
            if not (cache.is_spent or self._call.has_warned) and is_first(state, State.PAUSED):
                self._call.has_warned = True
                warn(
                    f"{cause}, so the source of {cache.name!r} runs as written as long as that is so. "
                    f"{about_files(None)} To cache its samples, move what changes to transform=."
                )
            self._is_paused = True
            if not inputs.has_new_transforms:
                self._adopt(cache.without_store())
                return None
        return Opener.after(cache, self._call, inspect, stores=not self._is_paused)

    def _move_to(self, cache: SourceCache) -> None:
        """Let go of the old cache, here and in all other datasets that the change has outdated."""
        old = self._machine_cache
        inode = old.store.segment.inode()
        self._adopt(cache)
        if cache.store.segment.inode() == inode:
            self._idle_caches = 0
            return
        for leaf in list(self._call.leaves):
            held = leaf._machine_cache
            if held.store.segment.fd >= 0 and held.store.segment.inode() == inode:
                leaf._sync()
                leaf._machine_cache.inputs.look(None, Inspector(), is_thorough=True)
                if leaf._machine_cache.is_outdated:
                    leaf._adopt(leaf._machine_cache.without_store(stays_outdated=True))
                    leaf._turn = leaf._pass = object()

    def _adopt(self, cache: SourceCache) -> None:
        if not cache.is_outdated:  # First, or the files would go with the old cache.
            cache.join_fallback()
        self._machine_cache, self._length, self.split = cache, len(cache.store), cache.split
        if self.after and (split := self.random_split):
            self.split = None if self.after[0] is None else split.followed_by(self.after[0])
        self._call.leaves.add(self)

    def _needs_records(self) -> bool:
        """Tell whether its samples differ from the source's, so that it cannot simply ask that."""
        return self._machine_cache.options.images is not None or self.split is not self._machine_cache.split

    def _reads_its_cache(self) -> bool:
        return not self._machine_cache.is_spent or self._needs_records()

    def _stage(self) -> Stage:
        cache = self._machine_cache
        return Stage() if cache.split is None else SplitStage(cache, self.split)

    def _fingerprint_(self) -> object:
        follow([self])
        identity = self._machine_cache.store.segment.identity
        facts = identity.key, identity.probes, identity.evidence, self.split and self.split.after
        return (*facts, self._call.files) if self._call.files else facts

    def _portable_facts(self) -> dict[str, object]:
        cache = self._machine_cache
        probes = zip(probe_indices(self._length), cache.store.segment.identity.probes)
        return {
            **super()._portable_facts(),
            "the source's class or transform": cache.key_parts.recipe.encode(),
            **{f"the content of sample {slot}": digest and digest.encode() for slot, digest in probes},
        }

    def _portable_tables(self) -> dict[str, object]:
        return tables(self._machine_cache.source)

    def _duplicate(self) -> CachedSource:
        self._sync()
        twin = super()._duplicate()
        twin.pin(self.origin, self.assigned)
        return twin

    def _copy(self) -> CachedSource:
        """Return a duplicate that reads a shallow copy of the source."""
        twin = self._duplicate()
        twin._machine_cache = twin._machine_cache.for_copy(copy_of(self._machine_cache.source, {}))
        twin.pin(twin._machine_cache.source, {})
        return twin

    def _bare(self) -> CachedSource:
        follow([self])
        if self._machine_cache.findings.keeps_transform:
            raise RandomSourceError(
                f"with_transform() cannot take the random transform out of {self._title()!r}, since the "
                f"source's __getitem__ {self._machine_cache.findings.randomness}.",
                remedy="Assign the other transform to copy.copy(dataset), which shares the cached files.",
            )
        twin, held = self._duplicate(), attributes(self._machine_cache.source)
        twin.pin(self.origin, self.assigned | {name: held[name] for name in TRANSFORM_NAMES if name in held})
        twin.replace_after(None)
        return twin

    def pin(self, origin: Source, assigned: dict[str, Any]) -> None:
        self.origin, self.assigned = origin, assigned
        is_apart = assigned or self._machine_cache.source is not origin
        self._origin_attributes = Attributes(origin) if is_apart else None


def open_sources(sources: Sequence[Source], options: SourceOptions) -> list[CachedSource]:
    inspect, checks = Inspector(), Checks(are_on=not options.allow_random)
    return leaves_from(
        [Opener(each, options, SourceCall.of(each, options), checks, inspect) for each in sources]
    )


def leaves_from(openers: Sequence[Opener]) -> list[CachedSource]:
    return [CachedSource(cache, opener.call) for cache, opener in zip(open_all(openers), openers)]


def begin_pass(leaves: Sequence[CachedSource], *, is_announced: bool = True) -> None:
    """Look at each leaf once for each pass and process: thoroughly, unless the parent process has just."""
    thorough = {leaf: None for leaf in leaves if not is_announced or leaf._pass is not passes.current}
    due = [leaf for leaf in leaves if leaf in thorough or leaf._turn is not passes.turn]
    follow([leaf for leaf in due if leaf not in thorough])
    follow(list(thorough), is_thorough=True)
    for leaf in due:
        leaf._note_look()
        if (cache := leaf._machine_cache).store.segment.fd >= 0:
            cache.join_fallback()
        if not is_announced:
            leaf._machine_cache.repeat_check()


def follow(leaves: Sequence[CachedSource], index: int | None = None, *, is_thorough: bool = False) -> None:
    """Give another cache to each leaf whose source has changed."""
    inspect = Inspector()
    is_open = [leaf for leaf in leaves if leaf._machine_cache.store.segment.fd >= 0]
    openers = {leaf: opener for leaf in is_open if (opener := leaf._opener(index, is_thorough, inspect))}
    for leaf, cache in zip(openers, open_all(list(openers.values()))):
        leaf._move_to(cache)


def assign(leaves: Sequence[CachedSource], name: str, transform: Transform | None) -> None:
    """Give leaves another transform in place, so that every `Subset` of them follows."""
    inspect, openers = Inspector(), []
    for leaf in leaves:
        leaf._sync()
        cache = leaf._machine_cache
        source = with_attribute(cache.source, name, transform)
        openers.append(Opener(source, cache.options, leaf._call, cache.checks, inspect))
    for leaf, cache in zip(leaves, open_all(openers)):
        held, before = attributes(cache.source), attributes(leaf._machine_cache.source)
        new = {
            each: held[each]
            for each in TRANSFORMS
            if each in held and (each == name or held[each] is not before.get(each))
        }
        leaf.pin(leaf.origin, leaf.assigned | new)
        leaf.after, leaf._is_paused = None, False
        leaf._adopt(cache)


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
