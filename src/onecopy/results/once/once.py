"""`once`: `functools.cache` for all processes of a job.

1. One process runs the call, and the others wait on its blob's lock. See `memory.blob` for the takeover.
2. Every caller reads the result from the blob, the builder too, so all get the same.
3. The blob of a call that changes its arguments says so, and then each caller makes that call itself.
4. So does the blob of a call with a collective in it. Ranks whose results are equal still hold one copy.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from onecopy.attributes import adopt_state, is_a
from onecopy.errors import RandomSourceError, StorageError, UnsupportedError, warn
from onecopy.identity.arguments import state_of
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.identity.evidence import warn_of_no_sharing
from onecopy.identity.files import links_among
from onecopy.identity.guard import moved_among
from onecopy.identity.hashing import fingerprint
from onecopy.identity.job import is_sent_whole
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.results.once.call_keys import Argument, CallKey, bind, name_of
from onecopy.results.once.collectives import BuilderNeedsOthers, CollectiveWatch, unless_builder_needs_others
from onecopy.results.once.holding import Calls, release
from onecopy.results.once.stored import (
    CHANGES_ARGUMENTS,
    NEEDS_ALL_RANKS,
    changes_arguments,
    local_definitions,
    needs_all_ranks,
    read_result,
    write_result,
)
from onecopy.sharing.freeing import LEAST_FREED_BYTES, trim, trim_after
from onecopy.sharing.survey.private import warn_of_private
from onecopy.system.patches import storing

_building: set[tuple[int, str]] = set()  # thread and key; a forked child inherits it, and needs it too


def once(
    target: Callable[..., Any] | None = None,
    /,
    *,
    version: object = None,
    allow_random: bool = False,
    keep: bool = False,
    directory: str | os.PathLike[str] | None = None,
    **placement: Any,
) -> Any:
    """Make a function or class run in one process of a job per machine. Every caller gets `share(result)`.

    Calls are the same if their arguments are, and the code that they run, the values that it reads and the
    files that those name. Another job, or a cell that runs again, computes afresh.

    Args:
        target: A function or class that builds one large result. For many small ones, use `memoize`.
        version: Any plain value. Shares the result with other jobs that give the same. The insides of
            folders are then not seen, so change it when they change.
        allow_random: Accept a call that draws from a global generator, and give everyone that one draw.
        keep: Leave the result for later runs, until `onecopy rm` or a reboot.
        directory: Hold the result in a file there. With `keep`, it outlives a reboot.
        **placement: `max_bytes`, such as "2GB". A larger result raises an error.

    Example:
        >>> @onecopy.once
        ... def annotations(path):
        ...     return json.loads(Path(path).read_text())["annotations"]
        >>> rows = annotations("instances.json")  # One rank parses the file, and all read its result.
    """
    placement |= {"keep": keep, "directory": directory}
    Placement.of(**placement)  # So that a wrong option is reported where it is written.
    if target is None:
        return functools.partial(once, version=version, allow_random=allow_random, **placement)
    if not callable(target):
        raise UnsupportedError(
            f"once takes a function or a class, not a {type(target).__name__}.",
            remedy="Write once(build)(path), not once(build(path)), or use share for a value that exists.",
        )
    cached = Once(target, version, allow_random, placement)
    return _route_constructor(target, cached) if isinstance(target, type) and _is_new(target) else cached


class Once:
    """A callable whose results the machine holds once."""

    def __init__(self, target: Any, version: object, allow_random: bool, placement: dict[str, Any]) -> None:
        functools.update_wrapper(self, target, updated=())
        self._target = target
        self._version = version
        self._allow_random = allow_random
        self._placement = placement
        self._calls = Calls()
        self._has_warned = False
        self._surveyed: set[str] = set()

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self.obtain(args, kwargs, lambda: self.original(*args, **kwargs))

    @property
    def original(self) -> Any:
        """The function or class as it was written."""
        target = self._target
        is_class = isinstance(target, type)
        if is_class and not target.__qualname__.endswith(".original") and look_up(target) is self:
            # After `Faces = once(Faces)`, a pickle finds the class of an instance only by this route.
            target.__qualname__ += ".original"
        return target

    def obtain(self, args: tuple[object, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        arguments, placement = bind(self.original, args, kwargs), Placement.of(**self._placement)
        key = CallKey(self.original, self._version, arguments)
        identity, definitions = (
            key.identity,
            local_definitions([self._target, *(each.value for each in arguments)]),
        )
        if (mark := (threading.get_ident(), identity.key)) in _building:
            raise UnsupportedError(
                f"{identity.name} calls itself with the same arguments, and would never end."
            )

        given = *args, *kwargs.values()
        own: list[Any] = []  # the result as the call gave it, if this process has made the call

        def build(writer: BlobWriter, *, for_others: bool = True) -> bytes:
            draws, root, before = GeneratorWatch(), b"", state_of(given)
            collectives = CollectiveWatch(writer.segment)
            with nullcontext() if self._allow_random else draws, collectives, storing():
                if not own:
                    own.append(run())
                is_lazy = is_a(own[0], Iterator)  # Then its code has yet to run.
                if state_of(given) != before:
                    root = CHANGES_ARGUMENTS
                elif is_lazy or not (for_others and collectives.has_seen):
                    root = write_result(writer, own[0], identity.name, definitions)
                    root = CHANGES_ARGUMENTS + root if is_lazy and state_of(given) != before else root
            if moved := moved_among(links_among(key.files)):
                raise StorageError(
                    f"{moved!r} led elsewhere by the time that {identity.name} ended, so nothing "
                    "tells which files it read.",
                    remedy="Call it again, or give it the real path.",
                )
            if draws.moved:
                raise RandomSourceError(
                    f"{identity.name} draws random numbers ({' and '.join(draws.moved)} moved), so once "
                    "would give every process and every later call the same draw.",
                    remedy="Use a generator of its own with a seed as an argument, such as "
                    "random.Random(seed), or pass allow_random=True.",
                )
            return NEEDS_ALL_RANKS + root if for_others and (collectives.has_seen or not root) else root

        def open_blob() -> Blob:
            if old := self._kept_by_earlier_release(key, arguments, placement):
                return Blob.obtain(old, placement, build)
            if key.opaque:
                warn_of_no_sharing(identity.name, key.opaque)
                return Blob.obtain(
                    replace(identity, key=os.urandom(16).hex()), replace(placement, keep=False), build
                )
            return self._calls.obtain(key, placement, build)

        def open_any_blob() -> Blob:
            if held := self._calls.own_result(key):
                return held
            blob = None
            with suppress(BuilderNeedsOthers), unless_builder_needs_others():
                if not needs_all_ranks(blob := open_blob()):
                    return blob
            self._warn_once(
                f"{identity.name} has a barrier or another collective in it, so every rank runs it. To have "
                "one rank do the work, move the collective out of the call."
            )
            if blob is None or not own or blob.root == NEEDS_ALL_RANKS:
                alone = functools.partial(build, for_others=False)
                blob = Blob.of_content("once", identity.name, replace(placement, keep=False), alone)
            if not changes_arguments(blob):
                self._calls.hold_own_result(key, blob)
            return blob

        _building.add(mark)
        try:
            blob = open_any_blob()
        finally:
            _building.discard(mark)
        if changes_arguments(blob):
            self._warn_once(
                f"{identity.name} changes its arguments, so every process runs it and keeps a result of its "
                "own. Have it work on a copy."
            )
            if not own or blob.root.removeprefix(NEEDS_ALL_RANKS) == CHANGES_ARGUMENTS:
                return own[0] if own else run()
        if changed := key.changed_files():
            warn(
                f"{changed[0]!r} changed while {identity.name} ran, so a later call builds another copy. "
                "If the function writes that file, give it the folder's name instead."
            )
        if own and blob.nbytes >= LEAST_FREED_BYTES:
            trim_after(own)  # It may be in a cycle.
            own.clear()
            trim()
        result = read_result(blob, definitions)
        if identity.key not in self._surveyed:
            self._surveyed.add(identity.key)
            warn_of_private(result, f"the result of {identity.name}")
        return result

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)

    def _kept_by_earlier_release(
        self, key: CallKey, arguments: list[Argument], placement: Placement
    ) -> Identity | None:
        is_any_older = keeps_older(placement.directory, "once", key.identity.name, up_to_format=2)
        if not is_any_older or Blob.exists(key.identity, placement):
            return None
        from onecopy.migrations import kept_results

        return kept_results.identity_of(self.original, self._version, arguments, key, placement)

    def cache_clear(self) -> None:
        """Let go of this process's hold on the results. Each is freed once nothing else refers to it."""
        release(name_of(self._target))
        self._calls.release_own_results()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._target, types.FunctionType)
        return types.MethodType(self, instance) if is_method else self

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self._target)

    def __reduce__(self) -> Any:
        if look_up(self) is self and not is_sent_whole(self):
            return vars(self)["__qualname__"]
        return Once, (self._target, self._version, self._allow_random, self._placement), self._calls.saved()

    def __setstate__(self, calls: dict[str, tuple[Any, ...]]) -> None:
        self._calls = Calls(calls)

    def __repr__(self) -> str:
        return f"once({self._target!r})"

    def _options_(self) -> object:
        """Return what bears on the results besides the function."""
        return fingerprint(self._version)

    def _fingerprint_(self) -> object:
        return "once", self._target, self._version


def look_up(definition: object) -> object:
    """Return what a pickle would find under a function's or class's name."""
    found: object = sys.modules.get(definition.__module__)
    for name in getattr(definition, "__qualname__", "<unnamed>").split("."):
        found = getattr(found, name, None)
    return found


def _is_new(kind: type) -> bool:
    """Tell whether `once` decorates a class statement: then nothing has a name for the class yet."""
    caller = sys._getframe(2)
    blocks = {code.co_name for code in caller.f_code.co_consts if isinstance(code, types.CodeType)}
    made_here = kind.__name__ in blocks or f"<generic parameters of {kind.__name__}>" in blocks
    return made_here and all(value is not kind for value in [look_up(kind), *caller.f_locals.values()])


def _route_constructor(kind: Any, cached: Once) -> Any:
    """Leave a decorated class a class, which can be pickled, subclassed and named in `super`."""
    initialize = kind.__init__

    @functools.wraps(initialize)
    def __init__(self: Any, /, *args: Any, **kwargs: object) -> None:
        def run() -> Any:
            fresh = kind.__new__(kind)
            initialize(fresh, *args, **kwargs)
            return fresh

        if type(self) is kind:
            adopt_state(self, cached.obtain(args, kwargs, run))
        else:  # A subclass has arguments and attributes of its own, which the key does not cover.
            initialize(self, *args, **kwargs)

    kind.__init__ = __init__
    return kind
