"""A cached twin for each part of a source, inside `Subset`s and `ConcatDataset`s that follow the user's."""

from __future__ import annotations

import os
from collections.abc import Callable
from operator import is_
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from onecopy.datasets import tree
from onecopy.datasets.images.base import ImageDataset
from onecopy.datasets.leaf import StagedDataset
from onecopy.errors import ArgumentError, UnsupportedError, warn
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.leaf import CachedSource, open_sources
from onecopy.samples import Source

_MOST_COMPARED = 16  # attributes, or parts of a list, at each read. All are compared when a pass begins.


class Mirror:
    """`inner` is the tree of `source` around other leaves. The two share their lists of indices."""

    def __init__(self, source: Any, inner: Any) -> None:
        self._nodes: list[tuple[Any, str, object]] = []  # with the name and value of an attribute
        self._lists: list[tuple[list[Any], list[Any]]] = []  # the parts of each `ConcatDataset`, and a copy
        self._leaves: dict[int, tuple[Any, Any]] = {}  # each part with its twin
        self._reused: dict[int, list[object]] = {}  # the transforms of the parts that were cached already
        pending, seen = [(source, inner)], set()
        while pending:
            node, twin = pending.pop()
            if id(node) in seen:
                continue
            seen.add(id(node))
            if tree.is_plain(node, Subset):
                self._nodes += [(node, name, getattr(node, name)) for name in ("dataset", "indices")]
                pending.append((node.dataset, twin.dataset))
            elif tree.is_plain(node, ConcatDataset):
                self._nodes += [
                    (node, name, getattr(node, name)) for name in ("datasets", "cumulative_sizes")
                ]
                self._lists.append((node.datasets, list(node.datasets)))
                pending += zip(node.datasets, twin.datasets)
            else:
                self._leaves[id(node)] = node, twin
                if type(twin) is not CachedSource and twin is not node:
                    self._reused[id(node)] = _settings(node)
        self._first_nodes = self._nodes[:_MOST_COMPARED]

    def is_intact(self, is_thorough: bool) -> bool:
        for node, name, held in self._nodes if is_thorough else self._first_nodes:
            if getattr(node, name) is not held:
                return False
        if not (self._lists or self._reused):
            return True
        end = None if is_thorough else _MOST_COMPARED
        for parts, held in self._lists[:end]:
            if len(parts) != len(held) or not all(map(is_, parts[:end], held)):
                return False
        return not self._reused or all(map(self._has_its_settings, list(self._reused)[:end]))

    def rebuilt(self, source: Any, cache: Callable[[list[Any]], list[Any]]) -> Any:
        """Return the tree of `source` as it is now. `cache` gives the twins of the parts that are new."""
        twins = {key: twin for key, (_, twin) in self._leaves.items() if self._has_its_settings(key)}
        new = [part for part in tree.parts_of(source) if id(part) not in twins]
        twins |= zip(map(id, new), cache(new))
        return tree.map_leaves(source, lambda part: twins[id(part)])

    def _has_its_settings(self, key: int) -> bool:
        return key not in self._reused or self._reused[key] == _settings(self._leaves[key][0])


def _settings(part: Any) -> list[object]:
    return [
        len(part),
        *(getattr(part, name, None) for name in ("transform", "target_transform", "sample_transform")),
    ]


def twins_of(parts: list[Any], options: SourceOptions, given: list[str]) -> list[Any]:
    """Return a cached dataset for each part of a source. `given` names the options that the user passed."""
    sources = [_checked(part) for part in parts if not isinstance(part, StagedDataset)]
    opened = dict(zip(map(id, sources), open_sources(sources, options)))
    return [opened[id(part)] if id(part) in opened else _reused(part, options, given) for part in parts]


def _reused(part: Any, options: SourceOptions, given: list[str]) -> Source:
    """Return a duplicate of a dataset that has a cache of its own. Say which arguments cannot act on it."""
    problem, home = f"this {type(part).__name__} is cached already, so", "where you construct it"
    if options.images is not None:
        raise ArgumentError(f"{problem} size= and store= cannot act on it.", remedy=f"Pass them {home}.")
    twin: Source
    if given and isinstance(part, ImageDataset):
        twin, placements = part._placed(options.placement), {options.placement}
    else:
        twin = part._duplicate()
        placements = {leaf._machine_cache.store.segment.placement for leaf in tree.leaves(twin)}
    for name in given:
        if any(getattr(own, name, ...) != getattr(options.placement, name, None) for own in placements):
            warn(f"{problem} cache() ignores {name}= for it. Pass that {home}.")
    return twin


def _checked(source: Any) -> Source:
    if isinstance(source, str | os.PathLike | type):
        raise UnsupportedError(
            f"cache takes a dataset, not {source!r:.200}.",
            remedy="Construct one, or give a folder to onecopy.ImageFolder.",
        )
    if isinstance(source, IterableDataset) or not all(
        hasattr(type(source), method) for method in ("__len__", "__getitem__")
    ):
        raise UnsupportedError(
            f"{type(source).__name__} is an iterable dataset or no dataset at all, and a cache needs to know "
            "which sample is which.",
            remedy="Give it __len__ and __getitem__, or cache its reads with onecopy.memoize.",
        )
    return source  # type: ignore[no-any-return]
