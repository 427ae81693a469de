"""Running many loads: in this thread, on threads or in processes.

Worker `i` takes tasks only while the window allows more than `i` loads. The same few workers then do all
large samples, and the others' heaps stay small.
"""

from __future__ import annotations

import math
import multiprocessing
import re
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Generic, NamedTuple, TypeVar

from onecopy.errors import ArgumentError, OnecopyError, SampleError, warn
from onecopy.fill.footprint import peak_of_worker
from onecopy.fill.window import Window
from onecopy.system.cpus import cpus_for_process, cpus_for_rank
from onecopy.system.threads import READS_IN_FLIGHT, ThreadPool
from onecopy.workers.pool import WorkerPool
from onecopy.workers.stuck import DeadlockError
from onecopy.workers.worker import POLL_SECONDS, check_cancelled

T = TypeVar("T")

_LEAST_PROCESSES = 8  # Each has one read in flight, and 8 nearly saturate a network mount.
_LEAST_TASKS_PER_PROCESS = 4
# Quick loads go many to a message, which also keeps a small leaf in one process.
_MOST_TASKS_PER_MESSAGE, _MESSAGE_SECONDS, _MESSAGE_BYTES = 64, 0.25, 4 << 20
_MESSAGES_PER_PROCESS = 2
_IDLE_SECONDS = 0.05
# After so long a wait for a lock, a load is also made here. It must be so many times quicker to count.
_SECOND_TRY_SECONDS, _SECOND_TRY_FACTOR = 8.0, 10
# How torch's devices, CUDA itself and fsspec refuse to work in a fork. None has an error class for it.
_REFUSES_FORK = re.compile(r"\bforked\b|fork-safe|initialization ?error", re.IGNORECASE)
_SPAWN = (
    "For more at once, pass thread_safe=True to cache if the source allows it, or call "
    "multiprocessing.set_start_method('spawn') first."
)


class Outcome(NamedTuple):
    nbytes: int = 0
    error: OnecopyError | None = None
    full: bool = False  # whether the cache has no more room


@dataclass
class Loads(Generic[T]):
    """Work to be run. Only `load` is sent to other processes."""

    count: int  # at most
    take: Callable[[int], list[T]]  # returns up to so many tasks, and none at the end
    load: Callable[[T], Outcome]
    done: Callable[[T, Outcome], None]  # may raise, which ends the run


class _ForkError(SampleError):
    """Loads do not work in a forked process."""


def taking_from(tasks: Iterator[T]) -> Callable[[int], list[T]]:
    """Return a `Loads.take` with which several threads may share an iterator."""
    lock = threading.Lock()

    def take(count: int) -> list[T]:
        with lock:
            return list(islice(tasks, count))

    return take


def check_workers(workers: object) -> None:
    if workers is not None and (not isinstance(workers, int) or workers < 0):
        raise ArgumentError(f"workers is {workers!r}. Give a number of loads to keep in flight, or None.")


def run_here(loads: Loads[T], first: Iterable[T] = ()) -> None:
    with closing(Window(1)) as window:  # It keeps the caches from taking the room that a load needs.
        for task in chain(first, chain.from_iterable(iter(partial(loads.take, 1), []))):
            _run_one(loads, task, window)


def _run_one(loads: Loads[T], task: T, window: Window) -> None:
    with window.loading():
        outcome = loads.load(task)
    window.note(outcome.nbytes)
    loads.done(task, outcome)


def run_on_threads(loads: Loads[T], workers: int | None) -> None:
    wanted = max(READS_IN_FLIGHT, cpus_for_process() + 8) if workers is None else workers
    threads, ended = max(1, min(wanted, loads.count)), threading.Event()

    def work(number: int) -> None:
        while not ended.is_set() and not pool.closed:
            if number >= window.loads_allowed():
                ended.wait(_IDLE_SECONDS)
            elif tasks := loads.take(1):
                _run_one(loads, tasks[0], window)
            else:
                ended.set()

    with closing(Window(threads)) as window, closing(ThreadPool(threads)) as pool:
        running = [pool.submit(work, number) for number in range(threads)]
        for finished in wait(running, return_when=FIRST_EXCEPTION).done:
            finished.result()


def run_in_processes(
    loads: Loads[T],
    workers: int | None,
    *,
    dataset: object = None,
    started: Callable[[], None] = lambda: None,
    background: bool = False,
) -> None:
    """Run loads that may not share a process. `started` is called once nothing more will be forked.

    Loads that turn out not to work in a fork are run here, unless training may be in the same code meanwhile.
    """
    if workers == 0 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        started()
        run_here(loads)
        return
    wanted = min(
        workers or max(_LEAST_PROCESSES, cpus_for_rank()), -(-loads.count // _LEAST_TASKS_PER_PROCESS)
    )
    work, running = partial(_load_in_worker, loads.load), dict[Future[_Reply], _Message[T]]()
    with (
        closing(Window(max(1, wanted))) as window,
        WorkerPool(
            work, min(window.most, window.room_for_surprises()), seed=secrets.randbits(63), dataset=dataset
        ) as pool,
    ):
        started()
        try:
            _keep_busy(pool, loads, window, running, may_load_here=not background)
            return
        except (DeadlockError, _ForkError) as error:
            if not pool.is_forked:
                raise
            pool.close(hurry=True)
            if background:
                raise SampleError(
                    error.problem,
                    remedy=f"Leave out background=True, and warm loads in this process. {_SPAWN}",
                ) from error
            warn(f"{error.problem} So warm goes on in this process, one load at a time. {_SPAWN}")
        finally:
            for reply in running:
                reply.cancel()
    run_here(loads, first=[task for message in running.values() for task in message.tasks])


@dataclass
class _Message(Generic[T]):
    worker: int
    tasks: list[T]


class _Reply(NamedTuple):
    outcomes: list[Outcome]
    warnings: list[Warning]
    seconds: float
    peak_bytes: int


def _keep_busy(
    pool: WorkerPool[list[T], _Reply],
    loads: Loads[T],
    window: Window,
    running: dict[Future[_Reply], _Message[T]],
    *,
    may_load_here: bool,
) -> None:
    """Hand out all tasks. If this raises, `running` has those that were taken and are not done."""
    queued, more, at_once = [0] * pool.num_workers, True, 1
    patience = _SECOND_TRY_SECONDS if may_load_here and pool.is_forked else math.inf
    while more or running:
        worker = min(range(min(window.loads_allowed(), pool.num_workers)), key=queued.__getitem__)
        if more and queued[worker] < _MESSAGES_PER_PROCESS:
            if more := bool(tasks := loads.take(at_once)):
                running[pool.submit(tasks, worker)] = _Message(worker, tasks)
                queued[worker] += 1
            continue
        if not (replies := wait(running, POLL_SECONDS, FIRST_COMPLETED).done):
            pool.warn_if_suspicious()
        for future in replies:
            reply, message = pool.result(future), running[future]
            del running[future]
            queued[message.worker] -= 1
            for note in reply.warnings:
                warnings.warn(note, stacklevel=1)
            window.note_peak(reply.peak_bytes)
            for task, outcome in zip(message.tasks, reply.outcomes, strict=True):
                window.note(outcome.nbytes)
                loads.done(task, outcome)
            quick = len(message.tasks) * _MESSAGE_SECONDS / reply.seconds
            small = _MESSAGE_BYTES / max(window.sample_bytes, 1)
            at_once = max(1, int(min(quick, small, 2 * len(message.tasks), _MOST_TASKS_PER_MESSAGE)))
        for future, message in running.items():
            if pool.locked_seconds(message.worker) > patience:
                patience = _try_here(pool, loads, future, message)
                break


def _try_here(
    pool: WorkerPool[list[T], _Reply], loads: Loads[T], future: Future[_Reply], message: _Message[T]
) -> float:
    """Tell a slow load from a deadlock that a timeout hides, by a race. Return when to try that again."""
    started = time.monotonic()
    for task in message.tasks:
        loads.load(task)
    enough = _SECOND_TRY_FACTOR * (time.monotonic() - started)
    if not future.done() and (waited := pool.locked_seconds(message.worker)) > enough:
        raise _ForkError(
            f"a worker has waited {waited:.0f} s for another thread, in a load that ends at once in this "
            f"process{pool.explain(message.worker)}"
        )
    return max(enough, _SECOND_TRY_SECONDS)


def _load_in_worker(load: Callable[[T], Outcome], tasks: list[T]) -> _Reply:
    outcomes, started = [], time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        for task in tasks:
            check_cancelled()
            try:
                outcomes.append(load(task))
            except SampleError as error:
                _raise_if_of_fork(error)
                raise
            _raise_if_of_fork(outcomes[-1].error)
    notes = [note.category(str(note.message)) for note in caught]
    return _Reply(outcomes, notes, time.perf_counter() - started, peak_of_worker())


def _raise_if_of_fork(error: Exception | None) -> None:
    cause = error and error.__cause__
    # An OSError quotes a path, which may hold any word.
    if cause and not isinstance(cause, OSError) and _REFUSES_FORK.search(str(cause)):
        text = str(cause).strip().partition("\n")[0].rstrip(".")
        raise _ForkError(f"a load does not work in a worker process: {type(cause).__name__}: {text}.")
