"""`Loader`'s ways to read one sample, in which an image stays stored bytes until it is written to a batch."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset
from torchvision import tv_tensors

from onecopy.datasets.leaf import Readable, check_index
from onecopy.datasets.reader import Reader
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.tree import read_as
from onecopy.loader.batching.read_ahead import ReadAhead
from onecopy.memory.codec import Pixels
from onecopy.memory.libc import Bytes
from onecopy.samples import SCALARS, items_of, replace_at
from onecopy.system.torch_internals import pytree_containers
from onecopy.transforms import lazy_image
from onecopy.transforms.imaging.decode import DecodeError, Jpeg, read_info
from onecopy.transforms.imaging.forms import RGB, ImageType
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.pipeline import NotFused, Pipeline
from onecopy.transforms.random_source import RandomSource

Transform = Callable[..., Any]

# Collating copies these, so they may be views of the cache until then.
_COPIED_TYPES = {np.ndarray, torch.Tensor, tv_tensors.Image, tv_tensors.Mask, tv_tensors.BoundingBoxes}
_PIXEL_BYTES_PER_ENCODED_BYTE = 10


class NotOnThreads(Exception):
    """A sample needs the user's own code after all, which runs on the training loop's thread only."""


class PendingLabel:
    """A label that is yet to go through `target_transform`, on the training loop's thread."""

    __slots__ = ("label", "transform")

    def __init__(self, transform: Transform, label: object) -> None:
        self.transform = transform
        self.label = label

    def real(self) -> Any:
        return self.transform(self.label)


class Pipelines:
    """Each transform, compiled once. One that a whole pass has not used is forgotten."""

    def __init__(self) -> None:
        self._used: dict[int, Pipeline] = {}  # by the id of the transform, which the pipeline keeps alive
        self._unused: dict[int, Pipeline] = {}

    def of(self, transform: Transform) -> Pipeline:
        key = id(transform)
        if key not in self._used:
            self._used[key] = self._unused.get(key) or Pipeline(transform)
        return self._used[key]

    def begin_pass(self) -> None:
        self._used, self._unused = {}, self._used

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipelines, ()


class FusingReader(Reader):
    """Fuses the steps that it knows, and runs all else as written. One thread uses it at a time."""

    random: RandomSource  # of the sample that is being read

    def __init__(self, pipelines: Pipelines, ahead: ReadAhead) -> None:
        self._pipelines = pipelines
        self._ahead = ahead
        self._kinds: dict[type, type | None] = {}
        self._is_lazy = True

    def give(
        self, take: Callable[[Any], None], dataset: object, index: Any, key: bytes, position: int
    ) -> None:
        """Read a sample and pass it to `take`, which does the work that its `LazyImage`s have put off."""
        try:
            self.random = RandomSource(key, position)
            take(self.read(dataset, index))
            return
        except DecodeError:
            pass
        # Only a dataset that sees the error can name the file, or substitute another.
        self.random, self._is_lazy = RandomSource(key, position), False
        try:
            take(self.read(dataset, index))
        finally:
            self._is_lazy = True

    def read(self, dataset: Any, index: int) -> Any:
        while True:
            if type(dataset) not in self._kinds:
                self._kinds[type(dataset)] = read_as(dataset)
            kind = self._kinds[type(dataset)]
            if kind is Readable:
                return dataset._read_through(self, index)
            if kind is Subset:
                dataset, index = dataset.dataset, dataset.indices[index]
            elif kind is ConcatDataset:
                ends = dataset.cumulative_sizes
                index = check_index(index, ends[-1])
                part = bisect_right(ends, index)
                dataset, index = dataset.datasets[part], index - (ends[part - 1] if part else 0)
            else:
                return self.call("__getitem__", dataset.__getitem__, index)

    def load(self, cache: SampleCache, slot: int) -> Any:
        payload = cache.store.read(slot)
        if payload is None:
            payload = self._ahead.fill(cache, slot)
        if self._is_lazy:
            try:
                return with_lazy_images(cache.decode_lazily(slot, payload), read_info)
            except OpaqueSample:
                pass
        return cache.decode(slot, payload)

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        pipeline = self._pipelines.of(transform)
        if pipeline.fuses and not named:
            return pipeline.run(self.random, *arguments)
        return transform(*finished(arguments), **finished(named))

    def call(self, name: str, function: Transform, /, *arguments: object) -> Any:
        return function(*finished(arguments))


class ThreadReader(FusingReader):
    """Runs none of the user's code. So a sample may hold views of the cache, which it never leaves with."""

    work_bytes = 0  # about how many bytes of pixels the samples so far had

    def load(self, cache: SampleCache, slot: int) -> Any:
        payload = cache.store.view(slot)
        if payload is None:
            if not cache.thread_safe:
                raise NotOnThreads
            payload = self._ahead.fill(cache, slot)
            self.work_bytes += _PIXEL_BYTES_PER_ENCODED_BYTE * len(payload)
        value = cache.decode_lazily(slot, payload)
        self.work_bytes += len(payload) * (_PIXEL_BYTES_PER_ENCODED_BYTE if type(value) is Jpeg else 1)
        try:
            return with_lazy_images(value)
        except OpaqueSample:
            return cache.decode(slot, payload.copy())

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        if not named:
            try:
                return self._pipelines.of(transform).run_fused(self.random, *arguments)
            except NotFused:
                pass
        raise NotOnThreads

    def relabel(self, transform: Transform, label: object) -> Any:
        return PendingLabel(transform, label)

    def call(self, name: str, function: Transform, /, *arguments: object) -> Any:
        raise NotOnThreads


class OpaqueSample(Exception):
    """A stored sample holds an object in which an undecoded image, or a view of the cache, could hide."""


def with_lazy_images(value: Any, info_of: Callable[[Bytes], dict[Any, Any]] | None = None) -> Any:
    """Turn what `decode_lazily` gave into a sample for a pipeline. `info_of` reads a JPEG's metadata."""
    kind = type(value)
    if kind is Pixels:
        channels = value.array.shape[2]
        return LazyImage(value.array, RGB if channels == 3 else ImageType("pil", channels), value.info)
    if kind is Jpeg:
        return LazyImage(value, RGB, info_of(value.data) if info_of else None)
    if kind is tuple or kind is list:
        return kind([item if type(item) in SCALARS else with_lazy_images(item, info_of) for item in value])
    if kind is dict:
        return {key: with_lazy_images(item, info_of) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(with_lazy_images(item, info_of) for item in value)
    if kind in SCALARS or isinstance(value, Image.Image | np.number | np.bool_ | bytes):
        return value
    if kind in _COPIED_TYPES and not (kind is np.ndarray and value.dtype.hasobject):
        return value
    raise OpaqueSample


def finished(value: Any) -> Any:
    """Return a sample with a real image in place of each lazy one. All else stays the very same object."""
    kind = type(value)
    if kind is LazyImage:
        return value.finish()
    if (items := items_of(value)) is None:
        return lazy_image.finished(value) if kind in pytree_containers else value
    for key, item in [(key, item) for key, item in items if type(item) not in SCALARS]:
        if (real := finished(item)) is not item:
            value = replace_at(value, (key,), real)
    return value
