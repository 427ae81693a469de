"""What a pickle holds of a cached dataset: its sources, and the arguments with which they are cached again.

Only built-in types and public classes may enter it, and a key that is written once stays readable.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import asdict, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from onecopy.attributes import walk
from onecopy.datasets import tree
from onecopy.identity.evidence import Evidence
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.results.cached.leaf import CachedSource
from onecopy.results.cached.opening import Inspected, Opener, Trial, open_all
from onecopy.results.cached.source import SourceOptions
from onecopy.results.cached.split.splitting import SplitPoint
from onecopy.results.cached.tables import tables, tables_digest

Description = dict[str, Any]  # of one cached source

_MOST_SEARCHED_ITEMS = 256


class OpenParts:
    """Takes open caches to a worker process or a deep copy. Any other pickle gets what opens them again."""

    def __init__(self, inner: Any, owner: object = None) -> None:
        self.inner, self._owner = inner, owner

    def __reduce__(self) -> tuple[object, ...]:
        described = tree.map_leaves(self.inner, _describe)
        is_cyclic = any(each is self._owner for _, each in walk(described, max_items=_MOST_SEARCHED_ITEMS))
        return dict, ({"parts": described, "is_cyclic": is_cyclic},)

    def __deepcopy__(self, memo: dict[int, object]) -> OpenParts:
        return OpenParts(copy.deepcopy(self.inner, memo))


ForkingPickler.register(OpenParts, lambda handle: (OpenParts, (handle.inner,)))


def _describe(part: object) -> object:
    if not isinstance(part, CachedSource):  # It has a pickle of its own.
        return part
    cache = part._machine_cache
    point, has_its_tables = cache.findings.split, tables_digest(cache.source) == cache.digests.tables
    own_state = cache.evidence.own_state
    description = {
        "source": cache.source_as_probed(),
        "arguments": cache.options.arguments(),
        "identity": asdict(cache.store.segment.identity),
        "beside_tables": _beside_tables(cache.source, cache.evidence, own_state) if has_its_tables else None,
        "own_state": own_state,
        "split": point and (point.name, point.cut, point.layout, point.is_random),
    }
    if part.split is not cache.split:  # `with_transform` has replaced the steps after the cache.
        description["after"] = part.split and part.split.after
    return description


def _beside_tables(source: object, evidence: Evidence, own_state: list[str]) -> str:
    """Return a digest of the evidence, but for the source's tables and what its loads fill in."""
    labels = {*own_state, *(f"self.{name}" for name in tables(source))}
    return fingerprint([evidence.code, evidence.settings(without=labels)])


class SavedOpener(Opener):
    """Probes a source anew, since its code or files may have changed since it was saved."""

    def __init__(self, saved: Description, inspected: Inspected) -> None:
        super().__init__(saved["source"], SourceOptions.from_arguments(saved["arguments"]), inspected)
        self.saved = saved
        self.saved_identity = Identity(**saved["identity"])

    def _is_unchanged(self, evidence: Evidence) -> bool:
        """A pickle makes plain lists of shared ones, so today's key may not be the saved one even so."""
        digest = _beside_tables(self.source, evidence, self.saved["own_state"])
        return not evidence.opaque and digest == self.saved["beside_tables"]

    def _find_or_create(self, identity: Identity, trial: Trial, evidence: Evidence) -> tuple[Segment, Trial]:
        if any(identity.probes):
            is_right = identity.probes == self.saved_identity.probes and self._is_unchanged(evidence)
        else:  # Away from its files, nothing but the cache that it was saved with can give its samples.
            is_right = any(self.saved_identity.probes)
        if not is_right or (segment := Segment.find(self.saved_identity, self.options.placement)) is None:
            return super()._find_or_create(identity, trial, evidence)
        if any(identity.probes):
            return segment, trial
        split = self.saved["split"] and SplitPoint(*self.saved["split"])
        return segment, replace(trial, findings=replace(trial.findings, split=split, may_store=False))


def reopened(parts: object, opener: Callable[[Description, Inspected], SavedOpener] = SavedOpener) -> Any:
    """Return a tree of datasets with a cached source in the place of each description."""
    found: list[Any] = []
    tree.map_leaves(parts, found.append)
    inspected: Inspected = {}
    described = [each for each in found if type(each) is dict]
    leaves = open_all([opener(each, inspected) for each in described])
    for saved, leaf in zip(described, leaves):
        if "after" in saved and leaf.random_split:
            leaf.split = None if saved["after"] is None else leaf.random_split.followed_by(saved["after"])
    by_id = dict(zip(map(id, described), leaves))
    return tree.map_leaves(parts, lambda part: by_id.get(id(part), part))
