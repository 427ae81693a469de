"""Whether the result of a miss may be stored: one answer for `cache`, `memoize`, `once` and `loader=`.

A result that is stored wrongly outlives its cause. So one is stored only if the call drew no random number,
left what it reads as its key describes it, and read the files that the key stands for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from onecopy.identity.draws.watching import Watched
from onecopy.identity.files import path_digest
from onecopy.identity.values import WatchedValue
from onecopy.memory.segments.header import State, is_first

Run = Callable[..., Watched[Any]]  # It takes a function and its arguments, as `DrawWatch.call` does.


class Objection(NamedTuple):
    kind: Literal["drew", "may have drawn", "changed", "moved"]
    subject: str = ""  # the generator, the label of the value, or the path


class Guard:
    """Make the call through `run`, and then ask for an `objection`. A recursive call so takes few frames."""

    def __init__(
        self, run: Run | None, values: Iterable[WatchedValue] = (), *, is_strict: bool = True
    ) -> None:
        """Draws are allowed where `run` is None. Unless `is_strict`, so are a call's changes of `values`."""
        self.run: Run = run or _run_unwatched
        self.values = list(values)
        self._is_strict = is_strict

    def objection(
        self, watched: Watched[Any], instance: object = None, places: Mapping[str, bytes] | None = None
    ) -> Objection | None:
        """`places` are the digests of where some paths led when the key was made."""
        changed = self.changed_by_call(instance)
        if watched.drew:
            return Objection("drew", watched.drew)
        if changed:
            return Objection("changed", changed)
        if not watched.repeats:  # Another thread has drawn meanwhile, or hidden a draw.
            return Objection("may have drawn")
        for path, place in (places or {}).items():
            if path_digest(os.path.realpath(path)) != place:
                return Objection("moved", path)
        return None

    def changed_by_call(self, instance: object) -> str | None:
        """After a call, name a value that has changed in a way that could bear on results."""
        for value in self.values:
            if value.is_intact(instance):
                continue
            if not self._is_strict:  # Datasets keep counters, and caches of their own.
                self.values = [each for each in self.values if each is not value]
            elif not value.accept_own_change(instance):
                return value.label
        return None


def _run_unwatched(function: Callable[..., object], /, *args: object, **kwargs: object) -> Watched[object]:
    return Watched(function(*args, **kwargs), repeats=True)


class FirstWarning:
    """Allows one warning that a result is not stored.

    Workers come anew in each epoch, so they warn only if nobody on the machine has.
    """

    def __init__(self) -> None:
        self._owner, self._is_given = os.getpid(), False

    def is_due(self, state: memoryview) -> bool:
        """`state` is that of the cache's segment."""
        is_machines_first = is_first(state, State.UNSTORED)
        was_given, self._is_given = self._is_given, True
        return not was_given and (is_machines_first or os.getpid() == self._owner)
