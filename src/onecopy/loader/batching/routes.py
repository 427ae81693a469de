"""The route of each sample of a pass: its cache and its stages, and whether threads can follow it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Subset, default_collate

from onecopy.datasets.images.base import ImageDataset
from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.leaf import NO_SLOT, CachedLeaf, Indices, StagedDataset
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.shards.cache import ShardCache
from onecopy.datasets.stage import AS_WRITTEN, Transform
from onecopy.datasets.tree import NO_INDICES, Branch, Wrapper, cached_branches, descend, machine_indices
from onecopy.errors import OnecopyError
from onecopy.loader.batching.fusing import Pipelines, transforms_in
from onecopy.loader.batching.lazy_samples import lazy_sample
from onecopy.loader.batching.rows.gathering import Gatherer
from onecopy.loader.randomness.seeds import has_workers
from onecopy.memory.libc import Bytes
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.views import Dropped, Views
from onecopy.results.cached.leaf import CachedSource
from onecopy.transforms.imaging.forms import RGB, ImageType
from onecopy.transforms.node import name_of
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.sample import describe

_SLOTS_TRIED = 64  # in the search for a cached sample
_SAMPLES_CHECKED = 2000  # to tell whether nearly all are cached
_MOST_COUNTED = 100_000  # Counting all slots is then quicker than finding a few.
# Looking for hits in each of many small batches would cost more than the checks.
_SAMPLES_PER_COUNT, _SECONDS_PER_COUNT = 256, 0.005
_SAMPLES_STANDING_IN = 32  # for all that are counted at once, when each cache has had its first hit
_MOST_AWAITED = 16
_MOST_FROZEN_BYTES = 128 << 20  # Copying as much takes about as long as forking workers does.


class Route:
    """What one leaf and the wrappers around it declare when a pass begins."""

    def __init__(self, branch: Branch, pipelines: Pipelines) -> None:
        self.leaf = branch.dataset
        self.is_users = branch.kind is None  # whether the leaf has its own `__getitem__`
        self.substitutes = branch.substitutes
        self.cache: SampleCache | None = None  # None where the user's own code does the reading
        if not self.is_users and self.leaf._reads_its_cache():
            self.cache = self.leaf._machine_cache
        ours = branch.way[:-1] if self.is_users else branch.way
        self.stages = [each._stage() for each in reversed(ours) if isinstance(each, StagedDataset)]
        self.transforms = [(stage, stage.transform) for stage in self.stages if stage.transform is not None]
        self.target_transform: Transform | None = self.stages[0].target_transform if self.stages else None
        self._pipelines = pipelines

    @property
    def leads_with_image(self) -> bool:
        """Whether each sample is a tuple that starts with an image which we have decoded ourselves."""
        if isinstance(self.cache, ShardCache):
            return self.cache.form.leads_with_image
        return isinstance(self.cache, ImageCache) and self.cache.thread_safe

    def before_transforms(self, stored: object, slot: int) -> Any:
        """Return the sample that a slot's value is when it comes to the first transform, with no label."""
        if isinstance(self.cache, ImageCache):
            return stored, None
        return self.stages[0].run(stored, slot, AS_WRITTEN) if self.stages[0].transform is None else stored

    @cached_property
    def example(self) -> Any:
        """One cached sample, before the transforms. Where there is none, it is the type of an RGB image.

        Only its types and shapes may be used, since its values lie in the cache and may be dropped.
        """
        cache = self.cache
        if cache is None or self.leads_with_image:
            return RGB
        slots = np.linspace(0, len(cache.store) - 1, _SLOTS_TRIED).astype(np.int64)
        for slot in slots[cache.store.cached(slots)].tolist():
            views = Views()
            if (payload := cache.store.view(slot, views)) is not None:
                with suppress(Dropped):
                    return views.run(self._example_in, cache, slot, payload)
        return RGB

    def _example_in(self, cache: SampleCache, slot: int, payload: Bytes) -> Any:
        return self.before_transforms(lazy_sample(cache, slot, payload), slot)

    def calls(self) -> Iterator[tuple[Pipeline, tuple[Any, ...], dict[str, Any]]]:
        """Yield each transform with the example's arguments. A later one gets the type that the last gave."""
        as_written, transforms = [self.leaf] * self.is_users, self.transforms
        if self.cache is None and not self.is_users and isinstance(self.leaf, CachedSource):
            as_written = [self.leaf._machine_cache.source]  # It calls its transform whole.
            transforms = [each for each in transforms if each[0] is not self.stages[0]]
        for transform in {id(value): value for value in transforms_in(as_written)}.values():
            yield self._pipelines.of(transform), (RGB,), {}
        sample = self.example if transforms else None
        for stage, transform in transforms:
            pipeline = self._pipelines.of(transform)
            positional, named = ((sample,), {}) if type(sample) is ImageType else stage.arguments(sample)
            yield pipeline, positional or (named,), named
            sample = positional[0] if len(positional) == 1 else positional or named
            if isinstance(image_type := describe(sample) or sample, ImageType):
                sample = pipeline.output_type(image_type) or sample

    def obstacle(self) -> str:
        """Return why its samples cannot be made on threads, or nothing if they can."""
        if self.is_users:
            return f"{type(self.leaf).__name__} has its own __getitem__"
        if self.cache is None and isinstance(self.leaf, ImageDataset):
            return "loader= is the user's own function"
        if self.cache is None:
            return "its source runs as written"
        for pipeline, arguments, named in self.calls():
            if (obstacle := pipeline.obstacle(*arguments)) or named:
                return obstacle or "a transform is called by keyword"
        for stage in self.stages:
            if stage.sample_transform is not None:
                return _users_function("sample_transform=", stage.sample_transform)
        return ""


class RoutedSamples(NamedTuple):
    """Some samples that take one route."""

    route: Route
    positions: Indices  # among the samples that were asked for
    slots: Indices
    labels: list[Any] | None  # see `CachedLeaf._locate`


class Routes:
    """The routes of a dataset, for one pass."""

    def __init__(self, dataset: Any, pipelines: Pipelines) -> None:
        self.dataset = dataset
        self.pipelines = pipelines
        self._by_way: dict[tuple[int, ...], Route] = {}  # by the ids of the datasets on it
        self._branches = list(descend(dataset, NO_INDICES, plain_only=True))  # It keeps those ids in use.
        distinct: dict[tuple[int, ...], Route] = {}
        for branch in self._branches:
            if branch.kind is None or (branch.kind is CachedLeaf and len(branch.dataset)):
                key = id(branch.dataset), *(id(each) for each in branch.way if isinstance(each, Wrapper))
                distinct[key] = distinct.get(key) or Route(branch, pipelines)
                self._by_way[tuple(map(id, branch.way))] = distinct[key]
        self.all = list(distinct.values())
        self.target_transforms = [r.target_transform for r in self.all if r.target_transform is not None]
        self.caches = list(dict.fromkeys(route.cache for route in self.all if route.cache is not None))
        # Those that hold results of the user's code, which a check may drop.
        self.checked = {cache for cache in self.caches if type(cache).confirm is not SampleCache.confirm}
        self._unconfirmed = set(list(self.checked)[:_MOST_AWAITED])  # They have had no hit in this pass.
        self._uncounted, self._next_count = 0, 0.0
        self._unsafe = Views()
        for cache in self.caches:
            if not cache.thread_safe:
                self._unsafe.add(cache.store)

    @cached_property
    def rows(self) -> Gatherer:
        return Gatherer(self.dataset)

    @cached_property
    def reads_batches(self) -> bool:
        """Whether the user's dataset has a `__getitems__` that `DataLoader` would reach."""
        first = next(branch for branch in self._branches if branch.kind is not Subset)
        return bool(getattr(first.dataset, "__getitems__", None))

    @property
    def has_lost_samples(self) -> bool:
        """Whether a cache that threads cannot fill has dropped any since the pass began."""
        return not self._unsafe.are_whole

    def confirm(self, *batches: Sequence[Any]) -> bool:
        """Have the hits in some batches checked, where that is due. Return False if one has differed."""
        self._uncounted += sum(map(len, batches))
        is_due = self._uncounted >= _SAMPLES_PER_COUNT and time.monotonic() >= self._next_count
        if not self.checked or not (self._unconfirmed or is_due):
            return True
        self._next_count = time.monotonic() + _SECONDS_PER_COUNT
        if not self._unconfirmed:
            indices: Sequence[Any] = list(islice(chain(*batches), _SAMPLES_STANDING_IN))
        else:
            indices = batches[0] if len(batches) == 1 else list(chain(*batches))
        weight, self._uncounted, is_same = self._uncounted // max(len(indices), 1), 0, True
        for route, _, slots, _ in self.locate(indices):
            if (cache := route.cache) in self.checked and cache is not None:
                hits = slots[(slots != NO_SLOT) & cache.store.cached(slots)]
                if len(hits) and cache.confirm(hits.item(0), weight * len(hits)):
                    self._unconfirmed.discard(cache)
                elif len(hits):
                    self._unconfirmed.add(cache)
                    is_same = False
        return is_same

    def locate(self, indices: Sequence[Any], within: Branch | None = None) -> Iterator[RoutedSamples]:
        """Find some samples of the dataset, or of one within it. Those left out are to be read as written.

        A bad index ends the search, so that the dataset itself reports it, in its place.
        """
        *above, dataset = within.way if within else (self.dataset,)
        if not self.caches:
            return
        with suppress(LookupError, TypeError, ValueError, OnecopyError):
            for branch in descend(dataset, indices, plain_only=True, above=tuple(above)):
                if branch.kind is CachedLeaf and (route := self._by_way[tuple(map(id, branch.way))]).cache:
                    positions = np.arange(len(indices)) if branch.positions is None else branch.positions
                    yield RoutedSamples(route, positions, *route.leaf._locate(branch.indices))

    def locate_substitute(self, index: int) -> Iterator[RoutedSamples]:
        """Find the first sample that may take the place of one which has failed."""
        *_, branch = (
            branch
            for branch in descend(self.dataset, [index])
            if isinstance(branch.dataset, StagedDataset) and branch.dataset._on_error == "substitute"
        )
        return self.locate((branch.indices + 1) % len(branch.dataset), branch)  # type: ignore[operator,arg-type]


def obstacle_to_threads(loader: DataLoader[Any], routes: Routes) -> str:
    """Return why a loader's next pass cannot run on threads, or nothing if it can."""
    if loader.batch_sampler is None:
        return "batch_size is None"
    if routes.rows.is_plain:
        return _obstacle_to_plain_rows(loader, routes.rows)
    if obstacle := next(filter(None, map(Route.obstacle, routes.all)), ""):
        return obstacle
    if routes.reads_batches:
        return "its source has its own __getitems__"
    if loader.collate_fn is not default_collate:
        return _users_function("collate_fn", loader.collate_fn)
    return "" if all(map(_needs_no_workers, routes.caches)) else _misses_that_need_workers(loader)


def _needs_no_workers(cache: SampleCache) -> bool:
    store = cache.store
    return cache.thread_safe or (len(store) <= _MOST_COUNTED and store.count()[0] == len(store))


def _obstacle_to_plain_rows(loader: DataLoader[Any], rows: Gatherer) -> str:
    if loader.collate_fn is not default_collate:
        return _users_function("collate_fn", loader.collate_fn)
    if loader.num_workers and loader.worker_init_fn is not None:  # It may change the worker's dataset.
        return _users_function("worker_init_fn", loader.worker_init_fn)
    if has_workers(loader) and rows.private_bytes > _MOST_FROZEN_BYTES:
        return (
            f"num_workers keeps edits out of a pass, and {format_size(rows.private_bytes)} are too much to "
            "copy for that; onecopy.share the data, or leave num_workers out"
        )
    return ""


def _users_function(argument: str, function: object) -> str:
    return f"{argument} is the user's own function ({name_of(function)})"


def _misses_that_need_workers(loader: DataLoader[Any]) -> str:
    """A few misses, such as those that `drop_last` left, are not worth starting processes for."""
    is_strict = loader.worker_init_fn is not None  # It may open the source, which then loads nowhere else.
    indices = machine_indices(loader.sampler)
    total = len(loader.dataset)  # type: ignore[arg-type]
    if indices is not None:  # A bad one is reported later, in its batch's place.
        indices, total = indices % max(total, 1), len(indices)
    if not is_strict and total > _SAMPLES_CHECKED:
        chosen = np.random.default_rng(0).integers(total, size=_SAMPLES_CHECKED)
        indices = chosen if indices is None else indices[chosen]
    missing: Counter[str] = Counter()
    for branch in cached_branches(loader.dataset, indices):
        if not (cache := branch.dataset._machine_cache).thread_safe:
            slots = branch.dataset._slots(branch.indices)
            cached, failed = cache.store.count(slots)
            missing[cache.name] += (
                len(cache.store if slots is None else slots) - cached - failed * (not is_strict)
            )
    if missing.total() <= (0 if is_strict else min(total, _SAMPLES_CHECKED) // 100):
        return ""
    return (
        f"samples of {missing.most_common(1)[0][0]!r} are not cached, and their source is not marked "
        "thread_safe; threads take over once they are"
    )
