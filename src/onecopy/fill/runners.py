"""Running many loads: in this thread, on threads or in processes.

Worker `i` takes tasks only while the window allows more than `i` loads. The same few workers then do all
large samples, and the others' heaps stay small.
"""

from __future__ import annotations

import multiprocessing
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import torch

from onecopy.errors import ArgumentError, OnecopyError
from onecopy.fill.window import LoadWindow
from onecopy.system.cpus import cpus_for_process, cpus_for_rank
from onecopy.system.threads import READS_IN_FLIGHT, ThreadPool
from onecopy.workers.pool import WorkerPool
from onecopy.workers.worker import check_cancelled

T = TypeVar("T")

_LEAST_PROCESSES = 8  # Each has one read in flight, and 8 nearly saturate a network mount.
_LEAST_TASKS_PER_PROCESS = 4
# Quick loads go many to a message, which also keeps a small leaf in one process.
_MOST_TASKS_PER_MESSAGE, _MESSAGE_SECONDS, _MESSAGE_BYTES = 64, 0.25, 4 << 20
_MESSAGES_PER_PROCESS = 2
_IDLE_SECONDS = 0.05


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


def run_here(loads: Loads[T]) -> None:
    while tasks := loads.take(1):
        loads.done(tasks[0], loads.load(tasks[0]))


def run_on_threads(loads: Loads[T], workers: int | None) -> None:
    wanted = max(READS_IN_FLIGHT, cpus_for_process() + 8) if workers is None else workers
    threads, ended = max(1, min(wanted, loads.count)), threading.Event()

    def work(number: int) -> None:
        while not ended.is_set() and not pool.closed:
            if number >= window.allowed():
                ended.wait(_IDLE_SECONDS)
            elif tasks := loads.take(1):
                outcome = loads.load(tasks[0])
                window.note(outcome.nbytes)
                loads.done(tasks[0], outcome)
            else:
                ended.set()

    with closing(LoadWindow(threads)) as window, closing(ThreadPool(threads)) as pool:
        running = [pool.submit(work, number) for number in range(threads)]
        for finished in wait(running, return_when=FIRST_EXCEPTION).done:
            finished.result()


def run_in_processes(
    loads: Loads[T],
    workers: int | None,
    *,
    dataset: object = None,
    started: Callable[[], None] = lambda: None,
) -> None:
    """Run loads that may not share a process. `started` is called once nothing more will be forked."""
    if workers == 0 or multiprocessing.current_process().daemon:  # A daemon may have no children.
        started()
        run_here(loads)
        return
    wanted = min(
        workers or max(_LEAST_PROCESSES, cpus_for_rank()), -(-loads.count // _LEAST_TASKS_PER_PROCESS)
    )
    with (
        closing(LoadWindow(max(1, wanted))) as window,
        WorkerPool(
            partial(_load_in_worker, loads.load),
            window.allowed(),
            seed=secrets.randbits(63),
            dataset=dataset,
            multiprocessing_context="spawn" if torch.cuda.is_initialized() else None,
        ) as pool,
    ):
        started()
        _keep_busy(pool, loads, window)


_Reply = tuple[list[Outcome], list[Warning], float]  # and the seconds that it took


def _keep_busy(pool: WorkerPool[list[T], _Reply], loads: Loads[T], window: LoadWindow) -> None:
    running: dict[Future[_Reply], tuple[int, list[T]]] = {}
    queued, more, at_once = [0] * pool.num_workers, True, 1
    try:
        while more or running:
            worker = min(range(min(window.allowed(), pool.num_workers)), key=queued.__getitem__)
            if more and queued[worker] < _MESSAGES_PER_PROCESS:
                if more := bool(tasks := loads.take(at_once)):
                    running[pool.submit(tasks, worker)] = worker, tasks
                    queued[worker] += 1
                continue
            for reply in wait(running, return_when=FIRST_COMPLETED).done:
                worker, tasks = running.pop(reply)
                queued[worker] -= 1
                outcomes, notes, seconds = pool.result(reply)
                for note in notes:
                    warnings.warn(note, stacklevel=1)
                for task, outcome in zip(tasks, outcomes, strict=True):
                    window.note(outcome.nbytes)
                    loads.done(task, outcome)
                quick = len(tasks) * _MESSAGE_SECONDS / seconds
                small = _MESSAGE_BYTES / max(window.sample_bytes, 1)
                at_once = max(1, int(min(quick, small, 2 * len(tasks), _MOST_TASKS_PER_MESSAGE)))
    finally:
        for reply in running:
            reply.cancel()


def _load_in_worker(load: Callable[[T], Outcome], tasks: list[T]) -> _Reply:
    outcomes, started = [], time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        for task in tasks:
            check_cancelled()
            outcomes.append(load(task))
    return outcomes, [note.category(str(note.message)) for note in caught], time.perf_counter() - started
