"""Loading what some caches lack, together with whoever else on the machine does."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import partial
from itertools import chain

from onecopy.datasets.failures import FAILURES_IN_A_ROW, broken_source_error, warn_of_failure
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.statistics import stats_of
from onecopy.datasets.tree import Selection
from onecopy.errors import OnecopyError, SampleError, warn
from onecopy.fill.plan import FillPlan, FillTask, Samples, Stopped, count_quickly
from onecopy.fill.read_ahead import ReadAhead, size_of_miss
from onecopy.fill.runners import Loads, Outcome, run_here, run_in_processes, run_on_threads, taking_from
from onecopy.fill.window import Window
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.memory.libc import Buffer
from onecopy.storage.base import Storage
from onecopy.system.cpus import cpus_for_process
from onecopy.system.processes import is_stopped

PATIENCE_SECONDS = 10.0  # with a process that is running, but stores nothing
_POLL_SECONDS = 0.02
_CHECK_SECONDS = 1.0

Take = Callable[[int], list[FillTask]]


class Signals:
    """Between a fill and the thread that started it."""

    def __init__(self, *, background: bool = False) -> None:
        self.background = background
        self.stop = threading.Event()
        self.launched = threading.Event()  # The first workers have been forked, or none will be.

    def sparing_generators(self) -> AbstractContextManager[object]:
        """Undo what the user's code draws in this process, unless training draws at the same time."""
        return nullcontext() if self.background else GeneratorWatch()


def fill(parts: list[Selection], workers: int | None, signals: Signals) -> bool:
    """Fill the selections, and tell whether a cache was found full. Like caches share one set of workers."""
    groups: dict[Hashable, list[Selection]] = {}
    # Those that need processes go first, so that a background fill forks before its caller starts CUDA.
    for part in sorted(parts, key=lambda part: part.cache.thread_safe):
        storage = part.cache.storage
        kind = None if storage is None else "files" if storage.random_access else id(part)
        groups.setdefault((part.cache.thread_safe, kind), []).append(part)
    fillers = [_Filler(group, workers, signals) for group in groups.values()]
    for filler in fillers:
        filler.run()
    return any(filler.full for filler in fillers)


class _Filler:
    """Fills caches that all load in the same way."""

    def __init__(self, parts: list[Selection], workers: int | None, signals: Signals) -> None:
        self._parts = parts
        self._caches = [part.cache for part in parts]
        self._workers = workers
        self._signals = signals
        self._ended = False
        self._failed: set[FillTask] = set()
        self.full = {number for number, cache in enumerate(self._caches) if cache.full}

    def run(self) -> None:
        try:
            with suppress(Stopped):
                self._run(Samples(self._parts, self._is_over))
        finally:
            self._ended = True

    def _run(self, samples: Samples) -> None:
        if not (count := self._count_missing(skip_substituted=False)):
            return
        if self._caches[0].thread_safe or self._workers == 0:
            self._signals.launched.set()
        for part in self._parts:
            part.cache.fill_in_bulk(part.slots, self._workers, self._is_over)
        with closing(FillPlan(samples)) as plan:
            with plan.working():
                self._load(plan.take, count)
            self._wait_for_others(plan)
        # What a rank took and never stored. Failures are tried again where they raise, so every rank does.
        if count := self._count_missing(skip_substituted=True):
            runs = (run for block in samples.blocks for run in samples.missing(block, skip_substituted=True))
            self._load(taking_from(map(samples.task, map(int, chain.from_iterable(runs)))), count)

    def _is_over(self) -> bool:
        return self._ended or self._signals.stop.is_set() or len(self.full) == len(self._parts)

    def _count_missing(self, *, skip_substituted: bool) -> int:
        missing = 0
        for number, part in enumerate(() if self._is_over() else self._parts):
            if number not in self.full and not part.cache.full:
                cached, failed = count_quickly(part)
                missing += part.total - cached - (failed if skip_substituted and part.substitutes else 0)
        return missing

    def _wait_for_others(self, plan: FillPlan) -> None:
        """Wait for the samples that other processes have in flight, unless those have come to a halt."""
        checked = moved = time.monotonic()
        before = stats_of(self._parts)
        while plan.others_are_working() and not self._is_over():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - checked < _CHECK_SECONDS:
                continue
            checked, now = time.monotonic(), stats_of(self._parts)
            if now.cached == now.total:
                return
            if now != before:
                before, moved = now, checked
                continue
            pids = plan.working_pids()
            stopped = bool(pids) and all(map(is_stopped, pids))
            if stopped or checked - moved > PATIENCE_SECONDS:
                who = f"PID {', '.join(map(str, pids))}" if pids else "a process in another container"
                state = "is stopped" if stopped else f"has stored nothing for {checked - moved:.0f} s"
                warn(
                    f"warm was waiting for {who}, which {state}. It goes on, and loads those samples itself."
                )
                return

    def _load(self, take_any: Take, count: int) -> None:
        def take(count: int) -> list[FillTask]:
            while not self._is_over() and (tasks := take_any(count)):
                if wanted := [task for task in tasks if self._is_wanted(task)]:
                    return wanted
            return []

        loads, first = Loads(count, take, partial(_fill, self._caches), self._done), self._caches[0]
        if first.thread_safe and first.storage is not None:
            self._read_files(loads, first.storage)
            return
        with self._signals.sparing_generators():
            if first.thread_safe:
                run_on_threads(loads, self._workers)
            elif first.storage is not None and not first.storage.random_access:
                self._signals.launched.set()
                with first.storage.sequential_access():
                    run_here(loads)
            else:
                signals = self._signals
                run_in_processes(
                    loads, self._workers, started=signals.launched.set, background=signals.background
                )

    def _is_wanted(self, task: FillTask) -> bool:
        return task.part not in self.full and not self._caches[task.part].store.has(task.slot)

    def _read_files(self, loads: Loads[FillTask], storage: Storage) -> None:
        """Keep many reads in flight, while only as many threads decode as there are cores for."""

        def size_of(task: FillTask) -> int | None:
            return size_of_miss((self._caches[task.part], task.slot))

        def fetch(task: FillTask) -> object:
            try:
                with storage.sequential_access():
                    return self._caches[task.part].fetch(task.slot)
            except SampleError as error:
                return error

        def store(item: tuple[FillTask, object]) -> Outcome:
            (part, slot), fetched = item
            if isinstance(fetched, SampleError):
                return Outcome(error=fetched)
            return _outcome(self._caches[part], partial(self._caches[part].put_fetched, slot, fetched))

        readers = storage.reads_in_flight if self._workers is None else max(1, self._workers)
        readers = min(readers, loads.count) if storage.random_access else 1
        # Twice the cores, so that none idles while a thread waits for the GIL or the write lock.
        decoders = min(2 * cpus_for_process(), readers if self._workers is not None else loads.count)
        with closing(ReadAhead(fetch, readers, Window(2 * readers), size_of)) as ahead:
            take = taking_from(ahead.as_completed(loads.take))
            stores = Loads(loads.count, take, store, lambda item, outcome: self._done(item[0], outcome))
            run_on_threads(stores, decoders)

    def _done(self, task: FillTask, outcome: Outcome) -> None:
        if outcome.full:
            self.full.add(task.part)
        if (error := outcome.error) is None:
            return
        if not isinstance(error, SampleError) or not self._parts[task.part].substitutes:
            raise error
        self._failed.add(task)
        warn_of_failure(error, "It is left out, and tried again when it is read.")
        for start in range(task.slot + 1 - FAILURES_IN_A_ROW, task.slot + 1):
            if all((task.part, start + step) in self._failed for step in range(FAILURES_IN_A_ROW)):
                raise broken_source_error(FAILURES_IN_A_ROW, start, error) from error


def _fill(caches: list[SampleCache], task: FillTask) -> Outcome:
    cache = caches[task.part]
    return _outcome(cache, partial(cache.fill, task.slot))


def _outcome(cache: SampleCache, store: Callable[[], list[Buffer]]) -> Outcome:
    try:
        return Outcome(0 if cache.full else sum(map(len, store())), None, cache.full)
    except OnecopyError as error:
        return Outcome(error=error)
