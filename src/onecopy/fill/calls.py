"""Filling caches that have no list of their keys, as a memoized function's: by making the calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypeVar

from onecopy.datasets.failures import load_error
from onecopy.datasets.leaf import Indices
from onecopy.datasets.statistics import Stats
from onecopy.errors import SampleError
from onecopy.fill.filler import Signals
from onecopy.fill.progress import showing_count
from onecopy.fill.runners import Loads, Outcome, run_here, run_in_processes, run_on_threads, taking_from
from onecopy.fill.window import bytes_held
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.storage.folder import LocalFolder
from onecopy.system.cpus import ranks_on_machine

T = TypeVar("T")


def call_each(
    function: Callable[[T], object],
    items: Sequence[T],
    *,
    workers: int | None,
    progress: bool | None,
    stop_when: Callable[[], bool],
) -> None:
    """Call a function on each item, on threads. Items that name files go in their order on the disk.

    The function returns `...` where it had nothing to load, which tells nothing of the other items' sizes.
    """
    paths = list(map(_first_text, items))
    are_files = any(map(os.path.isfile, paths[:8]))
    indices = _Indices(LocalFolder("").read_order(paths) if are_files else range(len(items)), stop_when)

    def call(index: int) -> Outcome:
        result = function(items[index])
        return Outcome(0 if result is ... else bytes_held(result))

    loads = indices.loads(call)
    label = getattr(function, "__name__", "calls")
    with showing_count(label, len(items), lambda: indices.finished, progress), GeneratorWatch():
        if workers == 0:
            run_here(loads)
        else:
            run_on_threads(loads, workers)


def read_each(
    dataset: object,
    chosen: Indices | range,
    workers: int | None,
    progress: bool | None,
    signals: Signals,
) -> Stats:
    """Read some samples of a dataset that has no cache of its own, in worker processes."""
    indices = _Indices(chosen, signals.stop.is_set)
    loads = indices.loads(partial(_read, dataset))
    label = type(dataset).__name__
    with (
        showing_count(label, len(chosen), lambda: indices.finished, progress, bar=not signals.background),
        signals.sparing_generators(),
    ):
        run_in_processes(
            loads, workers, dataset=dataset, started=signals.launched.set, background=signals.background
        )
    return Stats(total=len(chosen), cached=indices.finished, failed=0, nbytes=0)


class _Indices:
    """Hands out every index once. Each rank starts at its own place, and so finds the rest cached."""

    def __init__(self, order: Indices | range, stop_when: Callable[[], bool]) -> None:
        self._order, self._stop_when = order, stop_when
        self._lock = threading.Lock()
        self.finished = 0

    def loads(self, load: Callable[[int], Outcome]) -> Loads[int]:
        rank, length = os.environ.get("LOCAL_RANK", ""), len(self._order)
        start = length * int(rank) // ranks_on_machine() % max(length, 1) if rank.isdecimal() else 0
        indices = map(int, chain(self._order[start:], self._order[:start]))
        take = taking_from(takewhile(lambda _: not self._stop_when(), indices))
        return Loads(length, take, load, self._done)

    def _done(self, index: int, outcome: Outcome) -> None:
        if outcome.error is not None:
            raise outcome.error
        with self._lock:
            self.finished += 1


def _first_text(item: object) -> str:
    """Return what may be a path: the item, or the first text in a tuple, list or dict."""
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, tuple | list) else [item]
    return next((os.fsdecode(part) for part in parts if isinstance(part, str | os.PathLike)), "")


def _read(dataset: Any, index: int) -> Outcome:
    try:
        return Outcome(bytes_held(dataset[index]))
    except MemoryError:
        raise
    except Exception as error:
        # Without the usual remedy: this dataset takes no on_error.
        raise SampleError(load_error(f"sample {index} of {type(dataset).__name__}", error).problem) from error
