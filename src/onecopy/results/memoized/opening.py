"""From a function to its cache."""

from __future__ import annotations

from collections.abc import Callable

from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import FORMAT_VERSION, Identity
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.results.memoized.call_cache import CallCache
from onecopy.results.memoized.file_stamps import FileStamps
from onecopy.results.memoized.options import MemoizeOptions
from onecopy.results.memoized.stores import open_store


def identity_of(function: Callable[..., object], options: MemoizeOptions) -> Identity:
    identity, placement = options.identity(function), options.placement
    is_any_older = keeps_older(placement.directory, identity.kind, identity.name, up_to_format=2)
    if is_any_older and KeyedStore.find(identity, placement) is None:
        from onecopy.migrations import kept_calls

        return kept_calls.identity_of(function, options) or identity
    return identity


def open_cache(
    function: Callable[..., object], options: MemoizeOptions, identity: Identity, job_start_ns: int | None
) -> CallCache:
    store = open_store(identity, options.placement)
    stamps = FileStamps(identity, options.placement, job_start_ns)
    if store.segment.identity.format_version < FORMAT_VERSION:
        from onecopy.migrations import kept_calls

        return kept_calls.TakenOverCalls(function, options, store, stamps)
    return CallCache(function, options, store, stamps)
