"""Looking through `Subset`, `ConcatDataset` and `CachedDataset`, down to the caches at the leaves."""

from __future__ import annotations

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, ConcatDataset, Subset, SubsetRandomSampler

from onecopy.attributes import package_of
from onecopy.datasets.leaf import CachedLeaf, Indices, Readable
from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import ArgumentError, UnsupportedError

MAX_DEPTH = 200  # Python's own limit on recursion would strike soon after.


class Wrapper(Readable):
    """A dataset whose samples are those of `_inner`, one for one."""

    _inner: Any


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


def read_as(dataset: object) -> type | None:
    """Return `Subset`, `ConcatDataset` or `Readable` if a dataset reads as that does, and None if not."""
    for kind in (Subset, ConcatDataset):
        if is_plain(dataset, kind):
            return kind
    if isinstance(dataset, Readable) and not hasattr(type(dataset), "__getitems__"):
        return Readable if package_of(type(dataset).__getitem__) == "onecopy" else None
    return None


def check_depth(dataset: object) -> None:
    level = [dataset]
    for _ in range(MAX_DEPTH + 1):
        level = list({id(part): part for node in level for part in _parts(node)}.values())
        if not level:
            return
    raise ArgumentError(
        f"Subset and ConcatDataset are nested more than {MAX_DEPTH} deep, as adding datasets in a loop does. "
        "Join the parts in one ConcatDataset([...])."
    )


def _parts(dataset: Any) -> list[Any]:
    if is_plain(dataset, Subset):
        return [dataset.dataset]
    if is_plain(dataset, ConcatDataset):
        return dataset.datasets  # type: ignore[no-any-return]
    return _parts(dataset._inner) if isinstance(dataset, Wrapper) else []


def map_leaves(dataset: object, function: Callable[[Any], Any]) -> Any:
    """Rebuild a tree of `Subset` and `ConcatDataset` around other leaves, once for each distinct leaf."""
    return _map_leaves(dataset, function, {})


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
    found: dict[int, CachedLeaf] = {}
    pending = [dataset]
    while pending:
        node = pending.pop()
        if isinstance(node, CachedLeaf):
            found[id(node)] = node
        elif isinstance(node, Wrapper):
            pending.append(node._inner)
        elif isinstance(node, Subset):
            pending.append(node.dataset)
        elif isinstance(node, ConcatDataset):
            pending += reversed(node.datasets)
    return list(found.values())


def walk(
    dataset: object, indices: Indices | None = None, substitutes: bool = False
) -> Iterator[tuple[CachedLeaf, Indices | None, bool]]:
    """Yield each cached leaf, its indices behind `indices`, and whether its failures are substituted."""
    if isinstance(dataset, CachedLeaf):
        yield dataset, indices, substitutes or dataset._on_error == "substitute"
    elif isinstance(dataset, Wrapper):
        yield from walk(dataset._inner, indices, substitutes or dataset._on_error == "substitute")
    elif isinstance(dataset, Subset):
        yield from walk(dataset.dataset, indices_behind(dataset, indices), substitutes)
    elif isinstance(dataset, ConcatDataset) and indices is None:
        for part in dataset.datasets:
            yield from walk(part, None, substitutes)
    elif isinstance(dataset, ConcatDataset) and indices is not None:
        for part, _, inside in parts_behind(dataset, indices):
            yield from walk(part, inside, substitutes)


def indices_behind(subset: Subset[Any], indices: Indices | None) -> Indices:
    """Return what some indices of a `Subset`, or all, are in its dataset."""
    chosen: Any = subset.indices
    if indices is None and isinstance(chosen, range):
        chosen = np.arange(chosen.start, chosen.stop, chosen.step)
    elif indices is not None:
        is_array = isinstance(chosen, np.ndarray | torch.Tensor)
        chosen = np.asarray(chosen)[indices] if is_array else [chosen[i] for i in indices.tolist()]
    inner = np.array(chosen if isinstance(chosen, list) else np.asarray(chosen), np.int64)
    inner[inner < 0] += len(subset.dataset)  # type: ignore[arg-type]
    return inner


def parts_behind(whole: ConcatDataset[Any], indices: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
    """Yield each part that some indices fall into, their positions in `indices`, and what they are in it."""
    ends = whole.cumulative_sizes
    if len(indices) < len(ends):  # A batch over thousands of parts must not pay for all of them.
        numbers = np.array([bisect_right(ends, index) for index in indices.tolist()], np.int64)
    else:
        numbers = np.searchsorted(ends, indices, "right")
    order = numbers.argsort(kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else ():
        if (number := int(numbers[positions[0]])) < len(ends):
            yield whole.datasets[number], positions, indices[positions] - (ends[number - 1] if number else 0)


def selections(dataset: object, indices: Indices | None = None) -> list[Selection]:
    """Return what a dataset, or some of its samples, can reach of each distinct cache."""
    check_depth(dataset)
    found: dict[tuple[int, int], list[Selection]] = {}
    for leaf, inner, substitutes in walk(dataset, indices):
        selection = Selection(leaf._machine_cache, leaf._slots(inner), substitutes)
        found.setdefault(leaf._machine_cache.store.segment.inode(), []).append(selection)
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
    return np.fromiter(sampler, np.int64) if isinstance(sampler, list | tuple | range | np.ndarray) else None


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
