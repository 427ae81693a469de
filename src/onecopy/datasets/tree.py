"""Looking through `Subset`, `ConcatDataset` and `CachedDataset`, down to the caches at the leaves."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, Subset, SubsetRandomSampler

from onecopy.attributes import package_of
from onecopy.datasets.leaf import CachedLeaf, Indices, StagedDataset, check_index, is_integer
from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import ArgumentError, UnsupportedError

MAX_DEPTH = 200  # Python's own limit on recursion would strike soon after.
NO_INDICES = np.empty(0, np.int64)


class Wrapper(StagedDataset):
    """A dataset whose samples are those of `_inner`, one for one."""

    _inner: Any


class Branch(NamedTuple):
    """One dataset in a tree, and what some indices of the root are in it."""

    way: tuple[Any, ...]  # the datasets from the root down to this one
    kind: type | None  # see `kind_of`
    indices: Indices | None  # None for all
    positions: Indices | None  # of those among the root's; None if they are all of them, in order

    @property
    def dataset(self) -> Any:
        return self.way[-1]

    @property
    def substitutes(self) -> bool:
        """Whether another sample takes the place of one that fails here."""
        return any(isinstance(each, StagedDataset) and each._on_error == "substitute" for each in self.way)


@dataclass
class Selection:
    """The slots of one cache that a dataset can reach."""

    cache: SampleCache
    slots: Indices | None  # sorted and distinct; None for all
    substitutes: bool

    @property
    def total(self) -> int:
        return len(self.cache.store) if self.slots is None else len(self.slots)


def is_plain(dataset: object, kind: type) -> bool:
    """Tell whether a dataset is a `kind` that reads its samples as `kind` itself does."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), method, None) is getattr(kind, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )


def kind_of(dataset: object, *, plain_only: bool = False) -> type | None:
    """Return `CachedLeaf`, `Wrapper`, `Subset` or `ConcatDataset`, or None for any other dataset.

    With `plain_only`, a subclass that reads its samples in its own way counts as another dataset.
    """
    if isinstance(dataset, StagedDataset):
        own = type(dataset)
        if plain_only and (package_of(own.__getitem__) != "onecopy" or hasattr(own, "__getitems__")):
            return None
        return Wrapper if isinstance(dataset, Wrapper) else CachedLeaf
    for kind in (Subset, ConcatDataset):
        if is_plain(dataset, kind) if plain_only else isinstance(dataset, kind):
            return kind
    return None


def descend(
    dataset: object, indices: Any = None, *, plain_only: bool = False, above: tuple[Any, ...] = ()
) -> Iterator[Branch]:
    """Yield a dataset and each one below it that some indices, or all, lead to, depth first.

    `NO_INDICES` leads to every dataset, and looks at the indices of no `Subset`. `above` is the way to
    `dataset`, if it is not the root.
    """
    return _descend((*above, dataset), _checked(indices, dataset), None, plain_only)


def _descend(
    way: tuple[Any, ...], indices: Indices | None, positions: Indices | None, plain_only: bool
) -> Iterator[Branch]:
    if len(way) > MAX_DEPTH and sum(not isinstance(each, Wrapper) for each in way[:-1]) > MAX_DEPTH:
        raise ArgumentError(
            f"Subset and ConcatDataset are nested more than {MAX_DEPTH} deep, as adding datasets in a loop "
            "does. Join the parts in one ConcatDataset([...])."
        )
    dataset = way[-1]
    kind = kind_of(dataset, plain_only=plain_only)
    yield Branch(way, kind, indices, positions)
    if kind is Wrapper:
        yield from _descend((*way, dataset._inner), indices, positions, plain_only)
    elif kind is Subset:
        # Indices that are no integers lead to no slot. Whoever only counts takes them for all.
        has_slots = plain_only or indices is NO_INDICES or _has_integers(dataset)
        inside = _in_subset(dataset, indices) if has_slots else None
        yield from _descend((*way, dataset.dataset), inside, positions, plain_only)
    elif kind is ConcatDataset and (indices is None or indices is NO_INDICES):
        for part in dataset.datasets:
            yield from _descend((*way, part), indices, positions, plain_only)
    elif kind is ConcatDataset and indices is not None:
        for part, inside, chosen in in_parts(dataset, indices):
            among = chosen if positions is None else positions[chosen]
            yield from _descend((*way, part), inside, among, plain_only)


def _checked(indices: Any, dataset: Any) -> Indices | None:
    """Return indices as a checked array. Those of the user's own dataset may be anything, and are dropped."""
    if indices is None or not isinstance(dataset, (StagedDataset, Subset, ConcatDataset)):
        return None
    if not len(indices):
        return NO_INDICES
    array, length = np.asarray(indices), len(dataset)
    if array.ndim == 1 and array.dtype.kind in "iu":
        array = array.astype(np.int64, copy=False)
        if array.view(np.uint64).max() < length:  # A negative number looks huge.
            return array
    return np.array([check_index(index, length) for index in indices], np.int64)


def _has_integers(subset: Subset[Any]) -> bool:
    return not len(subset.indices) or is_integer(subset.indices[0])


def _in_subset(subset: Subset[Any], indices: Indices | None) -> Indices | None:
    """Return what some indices of a `Subset`, or all, are in its dataset."""
    if indices is NO_INDICES:
        return indices
    chosen: Any = subset.indices
    if indices is None and isinstance(chosen, range):
        chosen = np.arange(chosen.start, chosen.stop, chosen.step)
    elif indices is not None:
        is_array = isinstance(chosen, np.ndarray | torch.Tensor)
        chosen = np.asarray(chosen)[indices] if is_array else [chosen[i] for i in indices.tolist()]
    return _checked(chosen, subset.dataset)


def in_parts(whole: ConcatDataset[Any], indices: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
    """Yield each part that some indices fall into, what they are in it, and their positions in `indices`."""
    ends = whole.cumulative_sizes
    if len(indices) < len(ends):  # A batch over thousands of parts must not pay for all of them.
        numbers = np.array([bisect_right(ends, index) for index in indices.tolist()], np.int64)
    else:
        numbers = np.searchsorted(ends, indices, "right")
    order = numbers.argsort(kind="stable")
    numbers, indices = numbers[order], indices[order]
    for start, stop in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(order)]):
        if (number := numbers.item(start)) < len(ends):  # A subclass may be longer than its parts.
            first = ends[number - 1] if number else 0
            yield whole.datasets[number], indices[start:stop] - first, order[start:stop]


def check_depth(dataset: object) -> None:
    for _ in descend(dataset, NO_INDICES, plain_only=True):
        pass


def map_leaves(dataset: object, function: Callable[[Any], Any]) -> Any:
    """Rebuild a tree of `Subset` and `ConcatDataset` around other leaves, once for each distinct leaf."""
    return _map_leaves(dataset, function, {})


def parts_of(dataset: object) -> list[Any]:
    """Return the distinct datasets under all `Subset`s and `ConcatDataset`s."""
    parts: list[Any] = []
    map_leaves(dataset, parts.append)
    return parts


def _map_leaves(node: Any, function: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    # Not a closure, which would be a cycle and keep caches open until the next collection.
    if id(node) not in done:
        if is_plain(node, Subset):
            done[id(node)] = twin = copy.copy(node)
            twin.dataset = _map_leaves(node.dataset, function, done)
        elif is_plain(node, ConcatDataset):
            done[id(node)] = twin = copy.copy(node)
            twin.datasets = [_map_leaves(part, function, done) for part in node.datasets]
        else:
            done[id(node)] = function(node)
    return done[id(node)]


def leaves(dataset: object) -> list[CachedLeaf]:
    """Return each distinct cached leaf, whether or not a `Subset` reaches it. No index is looked at."""
    found = (branch.dataset for branch in cached_branches(dataset, NO_INDICES))
    return list({id(leaf): leaf for leaf in found}.values())


def cached_branches(dataset: object, indices: Indices | None = None) -> Iterator[Branch]:
    """Yield the cached leaves that `descend` reaches."""
    return (branch for branch in descend(dataset, indices) if branch.kind is CachedLeaf)


def selections(dataset: object, indices: Indices | None = None) -> list[Selection]:
    """Return what a dataset, or some of its samples, can reach of each distinct cache."""
    found: dict[tuple[int, int], list[Selection]] = {}
    for branch in cached_branches(dataset, indices):
        cache, slots = branch.dataset._counted_cache(), branch.dataset._slots(branch.indices)
        found.setdefault(cache.store.segment.inode(), []).append(Selection(cache, slots, branch.substitutes))
    if not found and not leaves(dataset):
        raise UnsupportedError(
            f"this {type(dataset).__name__} holds no onecopy cache. Pass what onecopy.cache, ImageFolder or "
            "ImageList returned, or a Subset or ConcatDataset of those."
        )
    return [_merge(same) for same in found.values()]


def machine_indices(sampler: object) -> Indices | None:
    """Return every index that a sampler may give this machine in any epoch, or None for all."""
    if isinstance(sampler, BatchSampler):
        return machine_indices(sampler.sampler)
    if hasattr(sampler, "machine_indices"):
        return sampler.machine_indices()  # type: ignore[no-any-return]
    if type(sampler) is SubsetRandomSampler:
        return np.asarray(sampler.indices, np.int64)
    is_listed = isinstance(sampler, list | tuple | range | np.ndarray) and all(map(is_integer, sampler[:1]))
    return np.fromiter(sampler, np.int64) if is_listed else None  # type: ignore[call-overload]


def _merge(same: list[Selection]) -> Selection:
    parts = [selection.slots for selection in same if selection.slots is not None]
    slots = _distinct(np.concatenate(parts), len(same[0].cache.store)) if len(parts) == len(same) else None
    return Selection(same[0].cache, slots, all(selection.substitutes for selection in same))


def _distinct(slots: Indices, length: int) -> Indices:
    """Sort slots and drop repeats. For millions, marking them is many times quicker than sorting."""
    if len(slots) < length // 64:
        return np.unique(slots)
    present = np.zeros(length, bool)
    present[slots] = True
    return np.flatnonzero(present)
