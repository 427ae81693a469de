"""Reading a dataset's structure and transforms, to decide what is fused and where it runs."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from onecopy.datasets.cached import CachedDataset
from onecopy.datasets.image_dataset import ImageDataset
from onecopy.datasets.leaf import SampleCache, check_index, holder_of, read_or_substitute, replace_first
from onecopy.datasets.source import CachedSource
from onecopy.datasets.splitting import steps_of
from onecopy.datasets.tree import is_plain
from onecopy.imaging.decode import DecodeError
from onecopy.imaging.forms import Form, form_of
from onecopy.loading.dice import Dice
from onecopy.loading.read_ahead import ReadAhead
from onecopy.loading.recipe import Recipe, finished
from onecopy.loading.steps.registry import is_known
from onecopy.memory.libc import Bytes
from onecopy.sharing import codec

Reader = Callable[[int, Dice], Any]
_RGB = Form("pil", 3)


class NotOnThreads(Exception):
    """A sample needs the user's own code after all, which runs on the training loop's thread only."""


class Later:
    """A label that is yet to go through `target_transform`, on the training loop's thread."""

    __slots__ = ("label", "transform")

    def __init__(self, transform: Callable[[Any], Any], label: Any) -> None:
        self.transform = transform
        self.label = label


@dataclass
class Branch:
    """How one leaf of the dataset is read."""

    source: str
    recipe: Recipe
    form: Form | None
    obstacle: str = ""  # why it cannot be read on threads


class Plan:
    """`read(index, dice)` gives a dataset's sample, with a `Draft` in place of an image that is fused.

    With `on_threads`, samples may hold views of the cache and `Later` labels, so they must not reach
    the user's code as they are. That is valid only where no branch has an obstacle.
    """

    def __init__(self, dataset: Any, *, on_threads: bool, ahead: ReadAhead | None = None) -> None:
        self.branches: list[Branch] = []
        self.fuses = False  # whether reading through the plan gains anything over `dataset[index]`
        self._on_threads = on_threads
        self._ahead = ahead
        self.read = self._reader(dataset, [])

    @property
    def obstacle(self) -> str:
        return next((branch.obstacle for branch in self.branches if branch.obstacle), "")

    def _reader(self, dataset: Any, outer: list[Any]) -> Reader:
        """Return a reader of `dataset` that also applies `outer`, the steps of wrappers around it."""
        if is_plain(dataset, Subset):
            inner, indices = self._reader(dataset.dataset, outer), dataset.indices
            return lambda index, dice: inner(indices[index], dice)
        if is_plain(dataset, ConcatDataset):
            return self._concatenated(dataset, outer)
        if is_plain(dataset, CachedDataset):
            return self._wrapped(dataset, outer)
        if is_plain(dataset, ImageDataset):
            return self._images(dataset, outer)
        if type(dataset) is CachedSource:
            return self._cached(dataset, outer)
        name = type(dataset).__name__
        return self._as_written(
            name, lambda index, dice: dataset[index], outer, f"{name} has its own __getitem__"
        )

    def _misses(self, cache: SampleCache) -> Callable[[int], Bytes]:
        if self._ahead is None:
            return cache.read
        self._ahead.watch(cache)
        return partial(self._ahead.fill, cache)

    def _as_written(self, source: str, read: Reader, steps: list[Any], obstacle: str) -> Reader:
        recipe = Recipe(steps)
        self.branches.append(Branch(source, recipe, _RGB, obstacle))
        self.fuses |= any(map(is_known, steps))
        return (lambda index, dice: _on_first(recipe, read(index, dice), dice)) if steps else read

    def _concatenated(self, dataset: Any, outer: list[Any]) -> Reader:
        parts = [self._reader(part, outer) for part in dataset.datasets]
        starts = [0, *dataset.cumulative_sizes]

        def read(index: int, dice: Dice) -> Any:
            index = check_index(index, starts[-1])
            part = bisect_right(starts, index) - 1
            return parts[part](index - starts[part], dice)

        return read

    def _wrapped(self, dataset: CachedDataset, outer: list[Any]) -> Reader:
        own, whole = steps_of(dataset._transform), dataset._sample_transform
        # After an unknown step, a bare sample may have become a tuple, whose first element is meant.
        apart = whole is not None or (outer and not all(map(is_known, own)))
        inner = self._reader(dataset._inner, own if apart else own + outer)
        read = _substituting(inner, len(dataset)) if dataset._on_error == "substitute" else inner
        if not apart:
            return read

        def finish(index: int, dice: Dice) -> Any:
            sample = finished(read(index, dice))
            return sample if whole is None else whole(sample)

        return self._as_written("sample_transform", finish, outer, "sample_transform runs as written")

    def _images(self, dataset: ImageDataset, outer: list[Any]) -> Reader:
        cache, relabel, length = dataset._cache, dataset.target_transform, len(dataset)
        recipe = Recipe(steps_of(dataset.transform) + outer)
        run, ours = recipe.run_from(0, _RGB), cache.thread_safe and dataset.loader is cache
        obstacle = _recipe_obstacle(recipe, _RGB) if ours else "loader= is the user's own function"
        source = (
            f"{type(dataset).__name__}({cache.store.segment.identity.name!r}, store={cache.form.store!r})"
        )
        self.branches.append(Branch(source, recipe, _RGB, obstacle))
        self.fuses = True
        miss = self._misses(cache) if ours else cache.read
        hit, to_pixels = cache.store.view if self._on_threads else cache.store.read, cache.form.to_pixels
        labels, later = dataset._labels if dataset._as_listed() else None, self._on_threads

        def image_of(slot: int, dice: Dice) -> Any:
            payload = hit(slot)
            if payload is None:
                payload = miss(slot)
            if not run.count:
                return recipe.on_value(cache.attempt(slot, cache.form.to_image, payload, discard=True), dice)
            try:
                return recipe.on_pixels(cache.attempt(slot, to_pixels, payload, discard=True), run, dice)
            except DecodeError as error:
                raise cache.failure(slot, error, discard=True) from error

        def read(index: int, dice: Dice) -> Any:
            if type(index) is not int or not 0 <= index < length:
                index = check_index(index, length)
            if ours and labels is not None:
                image, label = image_of(index, dice), labels[index]
            else:
                path, label = dataset.samples[index]
                slot = cache.files.slot_of(path) if ours else None
                image = recipe.on_value(dataset.loader(path), dice) if slot is None else image_of(slot, dice)
            if relabel is not None:
                label = Later(relabel, label) if later else relabel(label)
            return image, label

        return _substituting(read, length) if dataset._on_error == "substitute" else read

    def _cached(self, dataset: CachedSource, outer: list[Any]) -> Reader:
        cache, split, length = dataset._cache, dataset.split, len(dataset)
        source = f"cache({cache.store.segment.identity.name!r})"
        own = split.after if split else []
        # Where the image is: a split knows, and `transform=` means the first element of a tuple.
        holders = {tuple, None} if split is None else {None} if split.place == "whole" else {tuple, list}
        if outer:
            holders -= (
                {list} if split is None or split.place == "first" or all(map(is_known, own)) else {None}
            )
        recipe, as_written = Recipe(own + outer), Recipe(outer)
        shapes = dataset.shapes or {(None, None)}
        forms = [form if holder in holders else None for holder, form in shapes]
        obstacles = (_recipe_obstacle(recipe, form) for form in forms if recipe.steps)
        self.branches.append(Branch(source, recipe, forms[0], next(filter(None, obstacles), "")))
        self.fuses = True
        on_threads, miss = self._on_threads, self._misses(cache)
        hit = cache.store.view if on_threads else cache.store.read

        def read(index: int, dice: Dice) -> Any:
            if type(index) is not int or not 0 <= index < length:
                index = check_index(index, length)
            payload = hit(index)
            if payload is None:
                if on_threads and not cache.thread_safe:
                    raise NotOnThreads
                payload = miss(index)
            if not recipe.steps:
                return codec.decode(payload)
            sample = codec.decode_to_pixels(payload)
            holder = holder_of(sample)
            image = sample[0] if holder else sample
            is_pixels = type(image) is codec.Pixels
            form = Form("pil", image.array.shape[2]) if is_pixels else form_of(image)
            if on_threads and not (holder in holders and recipe.is_fused(form)):
                raise NotOnThreads
            if form and is_pixels and holder in holders and (run := recipe.run_from(0, form)).count:
                image = recipe.on_pixels(image.array, run, dice)
                return replace_first(sample, image) if holder else image
            sample = codec.decode(payload)
            if holder not in holders:
                return _on_first(as_written, split.finish(sample) if split else sample, dice)
            return (
                replace_first(sample, recipe.on_value(sample[0], dice))
                if holder
                else recipe.on_value(sample, dice)
            )

        return read


def _on_first(recipe: Recipe, sample: Any, dice: Dice) -> Any:
    if holder_of(sample) is tuple:
        return replace_first(sample, recipe.on_value(sample[0], dice))
    return recipe.on_value(sample, dice)


def _recipe_obstacle(recipe: Recipe, form: Form | None) -> str:
    if recipe.is_fused(form):
        return ""
    step = next((step for step, reason, _ in recipe.explain(form) if reason), None)
    return "the transform does not end in a tensor" if step is None else f"{name_of(step)} runs as written"


def name_of(step: Any) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _substituting(read: Reader, length: int) -> Reader:
    return lambda index, dice: read_or_substitute(read, check_index(index, length), length, dice)
