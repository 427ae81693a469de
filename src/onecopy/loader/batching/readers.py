"""Reading the samples of a batch one by one, each from its slot and through the stages of its route."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import repeat
from typing import Any

from onecopy.datasets.failures import warn_of_substitute
from onecopy.datasets.leaf import NO_SLOT
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.stage import Caller, Transform
from onecopy.errors import SampleError
from onecopy.fill.read_ahead import ReadAhead, size_of_miss
from onecopy.fill.window import Window
from onecopy.loader.batching.lazy_samples import lazy_sample
from onecopy.loader.batching.routes import Route, RoutedSamples, Routes
from onecopy.loader.batching.task import BatchTask
from onecopy.memory import codec
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.views import Views
from onecopy.readers.pillow.unfinished import finished_lazily
from onecopy.system.threads import READS_IN_FLIGHT
from onecopy.transforms.imaging.decode import DecodeError
from onecopy.transforms.imaging.forms import RGB
from onecopy.transforms.lazy_image import LazyImage, finished
from onecopy.transforms.random_source import RandomSource

Miss = tuple[SampleCache, int]  # with its slot
Address = tuple[Route, int, tuple[Any, ...]]  # a sample's slot, and its label if the cache has none

_MOST_MISSES, _MOST_MISS_BYTES = 1 << 14, 128 << 20  # that are being fetched, or wait to be taken
_PIXEL_BYTES_PER_ENCODED_BYTE = 10


class Detour(Exception):
    """A reader cannot make a sample. Threads leave it to the training loop's, and that to the dataset."""


def read_ahead(routes: Routes) -> ReadAhead[Miss]:
    """Return what fetches a pass's misses many at a time, so that a first epoch does not wait on each."""
    # Other misses are loaded one by one. Each worker would keep room for many out of the caches for nothing.
    most = _MOST_MISSES if any(cache.thread_safe for cache in routes.caches) else 1
    window = Window(most, most_bytes=_MOST_MISS_BYTES, copies=1)
    return ReadAhead(lambda miss: miss[0].fetch(miss[1]), READS_IN_FLIGHT, window, size_of_miss)


class BatchReads:
    """Where a task's samples lie. Their misses are read ahead, where threads may, until it is closed."""

    def __init__(self, task: BatchTask, routes: Routes, ahead: ReadAhead[Miss]) -> None:
        self.task, self.routes, self._ahead = task, routes, ahead
        self.addresses: list[Address | None] = [None] * len(task.indices)  # None: only the dataset knows
        self.labels: dict[int, object] = {}  # by position: those that threads left for `target_transform`
        self._misses: list[Miss] = []
        for samples in routes.locate(task.indices):
            for position, address in zip(samples.positions.tolist(), _addresses(samples)):
                self.addresses[position] = address
            if (cache := samples.route.cache) and cache.thread_safe:
                slots = samples.slots[~cache.store.cached(samples.slots)].tolist()
                self._misses += [(cache, slot) for slot in slots if slot != NO_SLOT]
        if self._misses:
            ahead.start(self._misses)

    def random(self, position: int) -> RandomSource:
        return RandomSource(self.task.key, self.task.position + position)

    def fill(self, cache: SampleCache, slot: int) -> Bytes:
        """Finish a miss, and return its payload."""
        return codec.join(cache.put_fetched(slot, self._ahead.take((cache, slot))))

    def close(self) -> None:
        """Drop the reads that nobody took, because another process stored their samples first."""
        if self._misses:
            self._ahead.forget(self._misses)


def _addresses(samples: RoutedSamples) -> Iterable[Address]:
    labels = repeat(()) if samples.labels is None else zip(samples.labels)
    return zip(repeat(samples.route), samples.slots.tolist(), labels)


class SampleReader(Caller):
    """Fuses the steps that it knows, and runs all else as written. One thread uses it at a time."""

    _position: int  # of the sample that is being read
    _random: RandomSource

    def __init__(self, reads: BatchReads, *, has_lazy_images: bool = False) -> None:
        """`has_lazy_images` says that Pillow has the hooks that those need, and keeps them."""
        self._reads = reads
        self._defer = finished_lazily if has_lazy_images else None
        self._pipelines = reads.routes.pipelines

    def give(self, position: int, take: Callable[[int, Any], None]) -> None:
        """Read a sample and pass it to `take`, which does the work that its `LazyImage`s have put off."""
        try:
            return take(position, self.read(position))
        except (Detour, DecodeError):  # Only a dataset that sees the error can name the file.
            pass
        return take(position, self._reads.routes.dataset[self._reads.task.indices[position]])

    def read(self, position: int) -> Any:
        reads = self._reads
        if (address := reads.addresses[position]) is None:
            raise Detour
        self._position, self._random = position, reads.random(position)
        try:
            return self._follow(*address)
        except SampleError as error:
            if not address[0].substitutes:
                raise
            for samples in reads.routes.locate_substitute(reads.task.indices[position]):
                (substitute,) = _addresses(samples)
                with suppress(SampleError):
                    sample = self._follow(*substitute)
                    reads.addresses[position] = substitute
                    warn_of_substitute(error)
                    return sample
        raise Detour

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        pipeline = self._pipelines.of(transform)
        if pipeline.fuses and not named:
            return pipeline.run(self._random, *arguments, defer=self._defer)
        if named and not arguments:
            return pipeline.run_by_name(finished(named))
        if self._defer:
            arguments = tuple(map(self._defer, arguments))
        return transform(*finished(arguments), **finished(named))

    def relabel(self, target_transform: Transform, label: object) -> Any:
        return target_transform(finished(label))

    def call(self, function: Transform, argument: object) -> Any:
        return function(finished(argument))

    def as_array(self, image: Any) -> Any:
        if type(image) is LazyImage and image.type == RGB:  # With no PIL image in between.
            image.type = RGB._replace(kind="array")
        return super().as_array(finished(image))

    def _follow(self, route: Route, slot: int, label: tuple[Any, ...]) -> Any:
        if slot == NO_SLOT or route.cache is None:
            raise Detour
        stored = self._load(route.cache, slot)
        sample = (stored, *label) if label else stored
        for stage in route.stages:
            sample = stage.run(sample, slot, self)
        return sample

    def _load(self, cache: SampleCache, slot: int) -> Any:
        payload = cache.store.read(slot)
        if payload is None:
            payload = self._reads.fill(cache, slot)
        return lazy_sample(cache, slot, payload, for_user=True)


class ThreadReader(SampleReader):
    """Runs none of the user's code. So a sample may hold views of the cache, which it never leaves with."""

    work_bytes = 0  # about how many bytes of pixels the samples so far had

    def __init__(self, reads: BatchReads, views: Views | None) -> None:
        """Without `views` it reads copies, which no drop can spoil."""
        super().__init__(reads)
        self._views = views

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        if named:
            raise Detour
        return self._pipelines.of(transform).run_fused(self._random, *arguments)

    def relabel(self, target_transform: Transform, label: object) -> None:
        """Leave the label out. The training loop's thread puts it in."""
        self._reads.labels[self._position] = finished(label)

    def call(self, function: Transform, argument: object) -> Any:
        raise Detour

    def _load(self, cache: SampleCache, slot: int) -> Any:
        payload = cache.store.read(slot) if self._views is None else cache.store.view(slot, self._views)
        if payload is None:
            if not cache.thread_safe:
                raise Detour
            payload = self._reads.fill(cache, slot)
            self.work_bytes += _PIXEL_BYTES_PER_ENCODED_BYTE * len(payload)
        try:
            sample = lazy_sample(cache, slot, payload)
        except SampleError:
            if self._views is not None:
                self._views.check()  # Then the sample is sound, and must get no substitute.
            raise
        is_encoded = type(sample) is LazyImage and sample.is_encoded
        self.work_bytes += len(payload) * (_PIXEL_BYTES_PER_ENCODED_BYTE if is_encoded else 1)
        return sample
