"""`warm`: filling a dataset's caches ahead of training, at the storage's full speed."""

from __future__ import annotations

import atexit
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from onecopy.datasets.agreement import agree
from onecopy.datasets.exchange import Exchange
from onecopy.datasets.filling import Filler, Signals
from onecopy.datasets.machines import machine_id, number_machines
from onecopy.datasets.meeting import meet
from onecopy.datasets.progress import showing_progress
from onecopy.datasets.statistics import Stats, stats_of
from onecopy.datasets.tree import Reach, machine_indices, reaches
from onecopy.errors import ArgumentError, warn
from onecopy.sharing.keys import fingerprint


def warm(
    dataset: object,
    *,
    workers: int | None = None,
    background: bool = False,
    progress: bool | None = None,
    sampler: Any = None,
    group: Any = None,
) -> Stats | BackgroundFill:
    """Load every sample that is not cached yet, and return the dataset's `stats`.

    Ranks that call it together split the work. `workers` is the number of loads in flight. With
    `background` it returns at once, with a handle. `sampler` limits it to the samples that this machine
    will read. With a process `group`, each machine reads a part and gets the rest from its peers.
    """
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ArgumentError(f"workers is {workers!r}. Give a number of loads to keep in flight, or None.")
    if group is not None:
        if background:
            raise ArgumentError(
                "background=True and group= exclude each other: the machines must stay in step until the "
                "exchange ends. Leave one out."
            )
        return _warm_together(dataset, sampler, group, workers, progress)
    parts = _parts(dataset, sampler)
    if background:
        return BackgroundFill(parts, workers, progress)
    fill(parts, workers, progress, Signals(), bar=True)
    return stats_of(parts)


def _warm_together(
    dataset: object, sampler: Any, group: Any, workers: int | None, progress: bool | None
) -> Stats:
    signals = Signals()
    with meet(group, "warm(group=)", signals.stop) as meeting:

        def fill_part(part: Reach) -> bool:
            filler = Filler(part, workers, signals)
            filler.run()
            meeting.check()
            return filler.full

        parts = _parts(dataset, sampler)
        chosen = fingerprint([(part.total, part.slots) for part in parts])
        ids, choices = zip(*meeting.gather((machine_id(dataset), chosen)))
        machines = number_machines(ids)
        if max(machines):
            agree(meeting, dataset, machines)
        with _progress(parts, progress, bar=True):
            if max(machines) and len(set(choices)) == 1:
                Exchange(meeting, machines, fill_part).run(parts)
            else:  # One machine, or a sampler that gives each its own samples.
                for part in parts:
                    fill_part(part)
    return stats_of(parts)


def _parts(dataset: Any, sampler: Any) -> list[Reach]:
    if hasattr(sampler, "machine_indices") and len(sampler.dataset) != len(dataset):
        raise ArgumentError(
            f"the sampler is over {len(sampler.dataset):,} samples, and the dataset has {len(dataset):,}. "
            "Pass the dataset that the sampler was made for."
        )
    return reaches(dataset, machine_indices(sampler))


def fill(
    parts: list[Reach], workers: int | None, progress: bool | None, signals: Signals, *, bar: bool
) -> None:
    with _progress(parts, progress, bar=bar):
        for part in parts:
            Filler(part, workers, signals).run()


def _progress(parts: list[Reach], progress: bool | None, *, bar: bool) -> AbstractContextManager[None]:
    return showing_progress(parts, bar=bar) if parts and progress is not False else nullcontext()


class BackgroundFill(threading.Thread):
    """A fill that runs while training starts. It ends with the process at the latest."""

    def __init__(self, parts: list[Reach], workers: int | None, progress: bool | None) -> None:
        super().__init__(name="onecopy-warm", daemon=True)
        # Handles of its own, so that closing the dataset cannot pull the cache from under it.
        self._parts = [Reach(part.cache.duplicate(), part.slots, part.substitutes) for part in parts]
        self._options = workers, progress
        self._signals = Signals()
        self._outcome: Stats | Exception | None = None
        atexit.register(self.stop)
        self.start()
        self._signals.launched.wait()  # So that the fork comes before the caller starts CUDA.

    def run(self) -> None:
        try:
            # Plain lines: a bar would fight with the training loop's own.
            fill(self._parts, *self._options, self._signals, bar=False)
            self._outcome = stats_of(self._parts)
        except Exception as error:
            self._outcome = error
            if not self._signals.stop.is_set():
                warn(f"the background fill has stopped: {error}")
        finally:
            self._signals.launched.set()
            atexit.unregister(self.stop)
            for part in self._parts:
                part.cache.store.close()

    def wait(self, timeout: float | None = None) -> Stats | None:
        """Return the stats once the fill has ended, or raise its error. None means that time ran out."""
        self.join(timeout)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def stop(self) -> None:
        """End the fill early. What it has cached stays."""
        self._signals.stop.set()
        self.join(1.0)
