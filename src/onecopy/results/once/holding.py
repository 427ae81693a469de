"""Which results of `once` a process holds on to, and which call of its job each belongs to.

1. A process holds its latest results, so that a rank that comes late does not build one again.
2. It lets go of one that has been superseded, which is then freed once the program has let go too.
3. A spawned child that wraps a function again, as it imports, stands for its parent's wrapper.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from onecopy.identity import job
from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob
from onecopy.results.once.call_keys import CallKey

_MOST_HELD = 16
_FOR_CHILDREN = "onecopy.once"


class _Call(NamedTuple):
    call: str  # see `Identity`
    job: str
    surroundings: str | None  # as they were after the call; None until it has ended


class _Held(NamedTuple):
    blob: Blob
    calls: weakref.ref[Calls]


_held: dict[tuple[str, str, Placement], _Held] = {}  # by the key and the call, the latest last
_locks: dict[int, threading.Lock] = {}  # by PID, since a fork may copy one that is taken


class Calls:
    """Those of one wrapper."""

    def __init__(self, saved: dict[str, tuple[Any, ...]] | None = None) -> None:
        self._calls = {key: _Call(*call) for key, call in (saved or {}).items()}
        self._own: dict[str, tuple[str, Blob]] = {}  # with the surroundings after the call
        self._is_imported = job.is_importing_parent()

    def saved(self) -> dict[str, tuple[Any, ...]]:
        return {key: tuple(call) for key, call in self._calls.items()}

    def own_result(self, key: CallKey) -> Blob | None:
        """Return the result of a call that every rank has made for itself."""
        held = self._own.get(key.identity.key)
        return held[1] if held and not key.opaque and held[0] == key.surroundings() else None

    def hold_own_result(self, key: CallKey, blob: Blob) -> None:
        latest = list(self._own.items())[1 - _MOST_HELD :]
        self._own = {**dict(latest), key.identity.key: (key.surroundings(), blob)}

    def release_own_results(self) -> None:
        self._own = {}

    def obtain(self, key: CallKey, placement: Placement, build: Callable[..., bytes]) -> Blob:
        identity = key.identity
        scope = Scope.of(identity.version, placement)
        with _locks.setdefault(os.getpid(), threading.Lock()):  # Threads that call together make one call.
            known = self._calls.get(identity.key)
            if known is None and self._is_imported:
                known = _for_children().get(identity.key)
            if known and known.surroundings in (None, key.surroundings()):
                scope.resume(replace(identity, call=known.call, job=known.job))
            held = _held.get((identity.key, scope.call, placement))
            self._release_superseded(identity, scope, placement)
            if held is None:
                segment = scope.open(Blob.identity(identity), placement, or_in_ram=True)
                self._calls[identity.key] = _Call(scope.call, scope.job, None)
        blob = held.blob if held else Blob.in_segment(segment, build)
        place = identity.key, scope.call, placement
        _held.pop(place, None)
        _held[place] = _Held(blob, weakref.ref(self))
        for oldest in list(_held)[:-_MOST_HELD]:
            _held.pop(oldest, None)
        if scope.call and (held is None or identity.key not in self._calls):
            call = self._calls[identity.key] = _Call(scope.call, scope.job, key.surroundings())
            latest = list(_for_children().items())[-_MOST_HELD:]
            _config()[_FOR_CHILDREN] = {**dict(latest), identity.key: call}
        return blob

    def _release_superseded(self, identity: Identity, scope: Scope, placement: Placement) -> None:
        for (key, call, placed), held in list(_held.items()):
            older = held.blob.segment.identity
            if key == identity.key:
                is_superseded = bool(call) and call != scope.call and held.calls() in (None, self)
            else:
                is_replaced = placement.keep or older.version == identity.version
                is_superseded = is_replaced and identity.outdates(older)
            if is_superseded:
                _held.pop((key, call, placed), None)


def release(name: str) -> None:
    for place, held in list(_held.items()):
        if held.blob.segment.identity.name == name:
            _held.pop(place, None)


def _config() -> dict[str, Any]:
    """Return the table of which each child of multiprocessing gets a copy."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined, no-any-return]


def _for_children() -> dict[str, _Call]:
    return _config().get(_FOR_CHILDREN, {})  # type: ignore[no-any-return]
