"""Loading a `CachedDataset` that a release pickled with its private objects as they were."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any

from onecopy.datasets import tree
from onecopy.identity.evidence import Evidence
from onecopy.memory.segments import segment
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores import records
from onecopy.migrations.kept_files import older_files
from onecopy.migrations.old_names import Retired
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.pickling import SavedOpener, reopened
from onecopy.results.cached.split.stand_ins import with_attribute


class Segment(Retired):
    """What an old pickle opens. For `cache` it opens nothing yet, since the evidence there is an old one."""

    @classmethod
    def open(cls, identity: Identity, placement: Placement) -> object:
        return (cls if identity.kind == "samples" else segment.Segment.open)(identity, placement)


def record_store(opened: Any) -> object:
    return opened if isinstance(opened, Retired) else records.RecordStore(opened)


def upgraded(inner: object) -> Any:
    return reopened(tree.map_leaves(inner, _describe), _OldOpener)


class _OldOpener(SavedOpener):
    def _is_unchanged(self, evidence: Evidence) -> bool:
        """These pickles hold nothing to tell by, and the releases asked for less than the probes."""
        return True


def _describe(leaf: object) -> object:
    if not isinstance(leaf, Retired):
        return leaf
    state = vars(leaf)
    cache: Any = next(value for value in state.values() if type(value).__name__ == "SourceCache")
    source, (identity, placement) = cache.source, cache.store.arguments
    for name, transform in cache._probed.items():
        if getattr(source, name, None) is not transform and hasattr(source, name):
            source = with_attribute(source, name, transform)
    if hasattr(cache, "options"):
        options, point, own = SourceOptions(**_fields(cache.options)), cache.findings.split, cache.split
        split = point and (point.name, point.cut, point.layout, point.is_random)
    else:  # The first release.
        own, is_random = cache._split, cache._settings is None
        options = SourceOptions(
            identity.name, identity.version, placement, None, is_random, cache.thread_safe
        )
        split = own and ("transform", len(own.before), own.place, True)
    # The file may have been claimed since. If it is gone, this evidence is nobody's.
    kept = [
        held
        for _, held, evidence in older_files(placement.directory, identity.key)
        if held.probes == identity.probes and identity.evidence in ("", evidence)
    ]
    identity = kept[0] if len(kept) == 1 else replace(identity, evidence="f" * 32)
    description = {
        "source": source,
        "arguments": options.arguments(),
        "identity": asdict(identity),
        "split": split,
    }
    if state["split"] is not own:
        description["after"] = state["split"] and state["split"].after
    return description


def _fields(retired: Retired) -> dict[str, Any]:
    return {name: value for name, value in vars(retired).items() if name != "arguments"}
