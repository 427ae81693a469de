"""From a function to its cache."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from onecopy.identity.checks import Checks
from onecopy.identity.file_stamps import FileStamps
from onecopy.identity.scope import Scope
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import FORMAT_VERSION, Identity
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers.libraries import is_reader
from onecopy.results.memoized.call_cache import CallCache
from onecopy.results.memoized.options import MemoizeOptions


def identity_of(function: Callable[..., object], options: MemoizeOptions) -> Identity:
    identity, placement = options.identity(function), options.placement
    is_any_older = keeps_older(placement.directory, identity.kind, identity.name, up_to_format=2)
    if is_any_older and KeyedStore.find(identity, placement) is None:
        from onecopy.migrations import kept_calls

        return kept_calls.identity_of(function, options) or identity
    return identity


def open_cache(function: Callable[..., object], options: MemoizeOptions, identity: Identity) -> CallCache:
    """`identity` names a call of a job only if it comes from a pickle."""
    placement, only_reads = options.placement, is_reader(function)
    scope = Scope(is_shared=True) if only_reads else Scope.of(options.version, placement)
    scope.resume(identity)
    wanted = KeyedStore.identity(replace(identity, call="", job="", format_version=FORMAT_VERSION))
    if (segment := scope.open(wanted, placement)).identity.call:
        store = KeyedStore(segment)
    else:
        with closing(segment):  # The first user of a kept file may replace it with a compact one.
            store = KeyedStore.open(segment.identity, placement)
    kind: type[CallCache] = CallCache
    if store.segment.identity.format_version < FORMAT_VERSION:
        from onecopy.migrations import kept_calls

        kind = kept_calls.TakenOverCalls
    checks = Checks(are_on=not (only_reads or options.allow_random))
    return kind(function, options, store, FileStamps(identity, placement.directory), checks)
