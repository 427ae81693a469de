"""Reading a cached dataset that release 0.1 pickled, as `torch.save` does."""

from __future__ import annotations

from typing import Any

from onecopy.migrations.old_names import Retired
from onecopy.results.cached.edits import PathWatch, TableWatch
from onecopy.results.cached.leaf import CachedSource
from onecopy.results.cached.probing import Findings
from onecopy.results.cached.source import SourceCache, SourceOptions
from onecopy.results.cached.split.splitting import SplitPoint
from onecopy.results.cached.split.stand_ins import with_attribute


def upgraded(leaf: object) -> Any:
    """Return today's leaf for an old one, over the very cache that it names."""
    if not isinstance(leaf, Retired):
        return leaf
    state = vars(leaf)
    old: Any = next(value for value in state.values() if type(value).__name__ == "SourceCache")
    source, identity = old.source, old.store.segment.identity
    for name, transform in old._probed.items():
        if getattr(source, name, None) is not transform:
            source = with_attribute(source, name, transform)
    is_random = old._settings is None
    findings = Findings(
        list(identity.probes),
        [],
        split=old._split
        and SplitPoint("transform", len(old._split.before), old._split.place, is_random=True),
        randomness="is random" if is_random else None,
        written=set() if is_random else old._settings._written,
    )
    options = SourceOptions(
        identity.name, identity.version, old.store.segment.placement, None, is_random, old.thread_safe
    )
    tables = TableWatch(source, 0)
    vars(tables).update(vars(old._tables))
    new = CachedSource(SourceCache(old.store, source, options, findings, tables, PathWatch({}), old.recipe))
    if state["split"] is None:
        new.split = None
    return new
