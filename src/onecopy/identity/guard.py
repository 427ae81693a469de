"""Whether the result of a miss may be stored: one answer for `cache`, `memoize` and `loader=`.

A result that is stored wrongly outlives its cause. So one is stored only if the call drew no random number,
hid no failed read, and read the files that its key stands for.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any

from onecopy.errors import SampleError
from onecopy.identity.draws.watching import DrawWatch, Watched, may_draw
from onecopy.identity.failed_reads import FailedReads, FailureWatch
from onecopy.identity.files import path_digest
from onecopy.memory.segments.header import State, is_first
from onecopy.system.patches import storing

_MOST_DRAWS_IN_A_ROW = 16  # After so many, only one call in as many is still watched.


class Guard:
    def __init__(
        self, functions: Sequence[FunctionType], holders: Sequence[object], *, allow_random: bool
    ) -> None:
        """`functions` are the code that calls run, and `holders` are where that may find generators."""
        self._draws = None if allow_random else DrawWatch(*holders, *functions, may_draw=may_draw(functions))
        self._reads = FailedReads(functions)
        self._draws_in_a_row = 0

    def is_worth_watching(self) -> bool:
        """Ask before each miss. It is False for most calls of code that always draws."""
        if self._draws_in_a_row < _MOST_DRAWS_IN_A_ROW:
            return True
        self._draws_in_a_row += 1
        return not self._draws_in_a_row % _MOST_DRAWS_IN_A_ROW

    def run(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Watched[Any]:
        with storing(), FailureWatch(self._reads) as reads:
            if self._draws is None:
                watched = Watched(function(*args, **kwargs), repeats=True)
            else:
                watched = self._draws.call(function, *args, **kwargs)
        self._draws_in_a_row = self._draws_in_a_row + 1 if watched.drew else 0
        if reads.failure:
            watched.failure, watched.repeats = reads.failure, False
        return watched

    def check(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Make a call for the check of a hit. Raises if it hides a failed read."""
        with storing(), FailureWatch(self._reads) as reads:
            result = function(*args, **kwargs)
        if reads.failure:
            raise SampleError(reads.failure)
        return result


def moved_among(places: Mapping[str, bytes]) -> str | None:
    """Name a path that no longer leads to the place whose digest is given."""
    moved = (path for path, place in places.items() if path_digest(os.path.realpath(path)) != place)
    return next(moved, None)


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
