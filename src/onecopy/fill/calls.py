"""Filling caches that have no list of their keys, as a memoized function's: by making the calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, takewhile
from typing import Any, TypeVar

import numpy as np

from onecopy.datasets.failures import load_error
from onecopy.datasets.leaf import Indices
from onecopy.datasets.statistics import Stats
from onecopy.errors import SampleError
from onecopy.fill.filler import Signals
from onecopy.fill.progress import showing_count
from onecopy.fill.runners import (
    Loads,
    Outcome,
    check_workers,
    run_here,
    run_in_processes,
    run_on_threads,
    taking_from,
)
from onecopy.fill.window import bytes_held
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.storage.folder import LocalFolder
from onecopy.system.cpus import ranks_on_machine

T = TypeVar("T")


def call_each(
    function: Callable[[T], object],
    items: Sequence[T],
    *,
    workers: int | None = None,
    progress: bool | None = None,
    stop_when: Callable[[], bool] = lambda: False,
) -> None:
    """Call a function on each item, on threads. Items that name files go in their order on the disk."""
    check_workers(workers)
    paths = list(map(_first_text, items))
    order = (
        LocalFolder("").read_order(paths) if any(map(os.path.isfile, paths[:8])) else np.arange(len(items))
    )
    indices = _Indices(len(items), stop_when)
    loads = Loads(
        len(items),
        indices.take,
        lambda index: Outcome(bytes_held(function(items[order.item(index)]))),
        indices.done,
    )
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
    indices = _Indices(len(chosen), signals.stop.is_set)
    loads = Loads(
        len(chosen),
        lambda count: [int(chosen[index]) for index in indices.take(count)],
        partial(_read, dataset),
        indices.done,
    )
    label = type(dataset).__name__
    with (
        showing_count(label, len(chosen), lambda: indices.finished, progress, bar=not signals.background),
        signals.sparing_generators(),
    ):
        run_in_processes(loads, workers, dataset=dataset, started=signals.launched.set)
    return Stats(total=len(chosen), cached=indices.finished, failed=0, nbytes=0)


class _Indices:
    """Hands out every index once. Each rank starts at its own place, and so finds the rest cached."""

    def __init__(self, length: int, stop_when: Callable[[], bool]) -> None:
        rank = os.environ.get("LOCAL_RANK", "")
        start = length * int(rank) // ranks_on_machine() % max(length, 1) if rank.isdecimal() else 0
        self.take = taking_from(
            takewhile(lambda _: not stop_when(), chain(range(start, length), range(start)))
        )
        self._lock = threading.Lock()
        self.finished = 0

    def done(self, index: int, outcome: Outcome) -> None:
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
