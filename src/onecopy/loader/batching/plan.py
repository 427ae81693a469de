"""Deciding where a dataset's samples can be made, from a dry run that calls none of the user's code."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.leaf import CachedLeaf, Readable
from onecopy.datasets.reader import Reader
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.tree import Wrapper, machine_indices, read_as, walk
from onecopy.loader.batching.readers import OpaqueSample, Pipelines, Transform, with_lazy_images
from onecopy.loader.batching.user_datasets import transforms_in
from onecopy.samples import leaves_of
from onecopy.transforms.imaging.forms import RGB, ImageType
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.sample import describe

_SLOTS_TRIED = 64  # in the search for a cached sample
_SAMPLES_CHECKED = 2000  # to tell whether nearly all are cached


@dataclass
class Route:
    """The way of one leaf's samples, from the cache out through the datasets around it."""

    chain: tuple[Any, ...]  # our wrappers from the outside in, and then the leaf
    cache: SampleCache | None = None  # None where the user's own code does the reading
    calls: list[tuple[Pipeline, tuple[Any, ...]]] = field(default_factory=list)  # with example arguments
    obstacle: str = ""  # why it cannot be read on threads
    has_image: bool = False  # whether a cached sample holds an 8-bit image
    target_transform: Transform | None = None

    @property
    def leaf(self) -> Any:
        return self.chain[-1]


class Plan:
    def __init__(self, dataset: object, pipelines: Pipelines) -> None:
        self.dataset = dataset
        self.pipelines = pipelines
        distinct = {tuple(map(id, chain)): chain for chain in _chains(dataset, ())}
        self.routes = [_DryRun(chain, pipelines).route() for chain in distinct.values()]

    @property
    def obstacle(self) -> str:
        return next((route.obstacle for route in self.routes if route.obstacle), "")

    @property
    def caches(self) -> list[SampleCache]:
        return list(dict.fromkeys(route.cache for route in self.routes if route.cache is not None))

    @property
    def user_datasets(self) -> list[object]:
        """The leaves that have their own `__getitem__`."""
        return [route.leaf for route in self.routes if read_as(route.leaf) is None]


def obstacle_to_threads(loader: DataLoader[Any], plan: Plan) -> str:
    """Return why a loader's next pass cannot run on threads, or nothing if it can."""
    if loader.batch_sampler is None:
        return "batch_size is None"
    if plan.obstacle:
        return plan.obstacle
    if loader.collate_fn is not default_collate:
        return "collate_fn is the user's own function"
    return "" if all(cache.thread_safe for cache in plan.caches) else _misses_that_need_workers(loader)


def _misses_that_need_workers(loader: DataLoader[Any]) -> str:
    """A few misses, such as those that `drop_last` left, are not worth starting processes for."""
    is_strict = loader.worker_init_fn is not None  # It may open the source, which then loads nowhere else.
    indices = machine_indices(loader.sampler)
    total = len(loader.dataset if indices is None else indices)  # type: ignore[arg-type]
    if not is_strict and total > _SAMPLES_CHECKED:
        chosen = np.random.default_rng(0).integers(total, size=_SAMPLES_CHECKED)
        indices = chosen if indices is None else indices[chosen]
    missing: Counter[str] = Counter()
    for leaf, inner, _ in walk(loader.dataset, indices):
        if not (cache := leaf._machine_cache).thread_safe:
            slots = leaf._slots(inner)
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


def _chains(dataset: Any, outer: tuple[object, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield each leaf that has samples, behind the wrappers of ours that it is read through."""
    kind = read_as(dataset)
    if kind is Subset:
        yield from _chains(dataset.dataset, outer)
    elif kind is ConcatDataset:
        for part in dataset.datasets:
            yield from _chains(part, outer)
    elif kind is None or len(dataset):
        if kind is Readable and isinstance(dataset, Wrapper):
            yield from _chains(dataset._inner, (*outer, dataset))
        else:
            yield (*outer, dataset)


class _DryRun(Reader):
    """Follows one example through a chain of datasets, and notes what they would do to it."""

    def __init__(self, chain: tuple[object, ...], pipelines: Pipelines) -> None:
        self._chain = iter(chain)
        self._pipelines = pipelines
        self._route = Route(chain)
        self._has_loaded = False

    def route(self) -> Route:
        self.read(None, 0)
        return self._route

    def read(self, dataset: Any, index: int) -> Any:
        dataset = next(self._chain)
        if read_as(dataset) is None:
            self._block(f"{type(dataset).__name__} has its own __getitem__")
            transforms = {id(value): value for _, _, value in transforms_in([dataset])}
            for transform in transforms.values():
                self.transform(transform, _example_image(RGB))
            return _example_image(RGB), 0
        calls = len(self._route.calls)
        try:
            return dataset._read_through(self, 0)
        except (_NoExample, LookupError, TypeError):  # Our stand-ins for a step's result may not fit.
            image = _example_image(RGB)
            if isinstance(dataset, CachedLeaf) and len(self._route.calls) == calls:
                for transform in dataset._after_cache():
                    image = self.transform(transform, image)
            return image, 0

    def load(self, cache: SampleCache, slot: int) -> Any:
        self._route.cache = cache
        stored, self._has_loaded = _example(cache), True
        self._route.has_image = any(isinstance(describe(leaf), ImageType) for leaf in leaves_of(stored))
        return stored

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        pipeline = self._pipelines.of(transform)
        self._route.calls.append((pipeline, arguments or (named,)))
        self._block(
            pipeline.obstacle(*arguments or (named,)) or "a transform is called by keyword" * bool(named)
        )
        before = describe(arguments[0]) if len(arguments) == 1 and not named else None
        after = pipeline.output_type(before) if isinstance(before, ImageType) else None
        if after is None:
            return arguments[0] if len(arguments) == 1 else arguments or named
        return _example_image(after)

    def relabel(self, transform: Transform, label: object) -> Any:
        self._route.target_transform = transform
        return label

    def call(self, name: str, function: Transform, /, *arguments: object) -> Any:
        self._block(f"{name} is the user's own function")
        return arguments[0] if self._has_loaded else _example_image(RGB)

    def _block(self, obstacle: str) -> None:
        self._route.obstacle = self._route.obstacle or obstacle


class _NoExample(Exception):
    """Nothing is cached yet."""


def _example(cache: SampleCache) -> Any:
    """Return a sample like those that a cache holds, without touching storage."""
    if isinstance(cache, ImageCache) and cache.thread_safe:
        return _example_image(RGB)
    slots = np.linspace(0, len(cache.store) - 1, _SLOTS_TRIED).astype(np.int64)
    for slot in slots[cache.store.cached(slots)].tolist():
        if (payload := cache.store.view(slot)) is not None:
            try:
                return with_lazy_images(cache.decode_lazily(slot, payload))
            except OpaqueSample:
                return cache.decode(slot, payload.copy())
    raise _NoExample


def _example_image(image_type: ImageType) -> LazyImage:
    return LazyImage(np.zeros((1, 1, image_type.channels), np.uint8), image_type)
