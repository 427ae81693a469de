"""What a pickle holds of a cached dataset: its sources, and the arguments with which they are cached again.

Only built-in types and public classes may enter it, and a key that is written once stays readable.
"""

from __future__ import annotations

import copy
from dataclasses import asdict, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any

from onecopy.attributes import walk
from onecopy.datasets import tree
from onecopy.identity.checks import Checks
from onecopy.identity.evidence import Evidence
from onecopy.identity.hashing import fingerprint
from onecopy.identity.scope import Scope
from onecopy.identity.values import Inspect
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.results.cached.calls import SourceCall, SourceOptions
from onecopy.results.cached.inputs import Inspector
from onecopy.results.cached.leaf import CachedSource, follow, leaves_from
from onecopy.results.cached.opening import Opener, Trial
from onecopy.results.cached.source import SPENT_FORM
from onecopy.results.cached.split.splitting import SplitPoint
from onecopy.results.cached.tables import table_digests, tables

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
    follow([part], is_thorough=True)
    cache = part._machine_cache
    point, evidence = cache.findings.split, cache.inputs.evidence
    has_its_tables = fingerprint(table_digests(cache.source)) == cache.key_parts.tables
    own_state = evidence.own_state
    description = {
        "source": cache.source,
        "arguments": cache.options.arguments(),
        "identity": asdict(cache.store.segment.identity),
        "beside_tables": _beside_tables(cache.source, evidence, own_state) if has_its_tables else None,
        "own_state": own_state,
        "split": point and (point.name, point.cut, point.layout, point.is_random),
    }
    if part.split is not cache.split:  # `with_transform` has replaced the steps after the cache.
        description["after"] = part.split and part.split.after
    if part.assigned or part.origin is not cache.source:
        description |= {"origin": part.origin, "assigned": part.assigned}
    return description


def _beside_tables(source: object, evidence: Evidence, own_state: list[str]) -> str:
    """Return a digest of the evidence, but for the source's tables and what its loads fill in."""
    labels = {*own_state, *(f"self.{name}" for name in tables(source))}
    return fingerprint([evidence.code, evidence.settings(without=labels)])


class SavedOpener(Opener):
    """Probes a source anew, since its code or files may have changed since it was saved."""

    refuses = False

    def __init__(self, saved: Description, checks: Checks, inspect: Inspect) -> None:
        source, options = saved["source"], SourceOptions.from_arguments(saved["arguments"])
        self.saved = saved
        self.saved_identity = Identity(**saved["identity"])
        scope = Scope.of(options.version, options.placement)
        self._is_ours = scope.resume(self.saved_identity)
        super().__init__(source, options, SourceCall(source, scope), checks, inspect)
        self.call.has_warned = self.saved_identity.form == SPENT_FORM

    def _is_unchanged(self, evidence: Evidence) -> bool:
        """A pickle makes plain lists of shared ones, so today's key may not be the saved one even so."""
        digest = _beside_tables(self.source, evidence, self.saved["own_state"])
        return not evidence.opaque and digest == self.saved["beside_tables"]

    def _find_or_create(self, identity: Identity, trial: Trial, evidence: Evidence) -> tuple[Segment, Trial]:
        if any(identity.probes):
            is_same = self.saved_identity.matches(replace(self.saved_identity, files=identity.files))
            is_same &= identity.probes == self.saved_identity.probes
            is_right = self._is_ours and is_same and self._is_unchanged(evidence)
        else:  # Away from its files, nothing but the cache that it was saved with can give its samples.
            is_right = any(self.saved_identity.probes)
        if not is_right or (segment := Segment.find(self.saved_identity, self.options.placement)) is None:
            return super()._find_or_create(identity, trial, evidence)
        if any(identity.probes):
            return segment, trial
        split = self.saved["split"] and SplitPoint(*self.saved["split"])
        return segment, replace(trial, findings=replace(trial.findings, split=split, may_store=False))


def reopened(parts: object, opener: type[SavedOpener] = SavedOpener) -> Any:
    """Return a tree of datasets with a cached source in the place of each description."""
    described = [each for each in tree.parts_of(parts) if type(each) is dict]
    inspect, checks = Inspector(), [Checks(), Checks(are_on=False)]
    leaves = leaves_from(
        [opener(each, checks[bool(each["arguments"]["allow_random"])], inspect) for each in described]
    )
    for saved, leaf in zip(described, leaves):
        leaf.pin(saved.get("origin", leaf.origin), saved.get("assigned", {}))
        if "after" in saved:
            leaf.replace_after(saved["after"])
    by_id = dict(zip(map(id, described), leaves))
    return tree.map_leaves(parts, lambda part: by_id.get(id(part), part))
