"""A pool of worker processes that behave as `DataLoader`'s do.

1. A task that is cancelled, or left when the pool closes, may finish first. So a worker never takes one of
   the dataset's locks along. Only one that stays busy is interrupted, by an exception, and then killed.
2. One thread receives all results. It does not refer to the `WorkerPool`, so dropping that ends the workers.
3. A forked copy of a pool does nothing to its workers.
4. A worker that is proven to be deadlocked fails the pool. One that may only be slow is waited for.
"""

from __future__ import annotations

import math
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.connection import wait
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize
from typing import Any, Generic, TypeVar

from onecopy.errors import SampleError, UnsupportedError, warn
from onecopy.system.stalls import StallWatch
from onecopy.workers.channel import Channel
from onecopy.workers.results import NewBuffer, Receiver
from onecopy.workers.stuck import DeadlockError, ForkNotes
from onecopy.workers.worker import POLL_SECONDS, Cancel, Reply, Request, Setup, run_worker

T = TypeVar("T")
R = TypeVar("R")
V = TypeVar("V")

_PATIENCE_SECONDS = 5.0  # for a running task, as in DataLoader
_HURRIED_SECONDS = 0.4  # after Ctrl-C, a timeout or a death
_SUSPICIOUS_SECONDS = 20.0  # for which a forked worker waits for a lock before a warning says where
_AFTER_FORK = (
    "Start that pool or thread inside each worker, have workers spawned with "
    "multiprocessing.set_start_method('spawn'), or use 0 workers."
)
_RESULTS_WITH_CALLER = 3  # the one in use, the one before it, and one on its way to a device


class WorkerTraceback(Exception):
    """The cause of an error that a worker raised, which shows where it did."""


class WorkerPool(Generic[T, R]):
    """Starts processes that call `work` on tasks.

    Args:
        work: The function from a task to its result.
        num_workers: How many processes to start.
        seed: Worker `i` seeds Python's, NumPy's and torch's generators from `seed + i`.
        dataset: What `get_worker_info().dataset` gives in a worker.
        worker_init_fn: Called in each worker with its number, before the first task.
        multiprocessing_context: A start method or a context. The default is that of `multiprocessing`.
        timeout: The most seconds that `result` waits, or 0 for no limit.
    """

    def __init__(
        self,
        work: Callable[[T], R],
        num_workers: int,
        *,
        seed: int,
        dataset: object = None,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
        timeout: float = 0,
    ) -> None:
        context = multiprocessing_context
        if not isinstance(context, BaseContext):
            context = multiprocessing.get_context(context)
        self.num_workers = num_workers
        self._timeout = timeout or math.inf
        self._has_warned = False
        self._workers = workers = _Workers(context)
        # Unlike `atexit`, this also runs in a process that `multiprocessing` has started.
        self._finalize = Finalize(self, workers.stop, exitpriority=0)
        try:
            workers.start(Setup(work, num_workers, seed, dataset, worker_init_fn))
        except BaseException:
            self.close(hurry=True)
            raise

    def __enter__(self) -> WorkerPool[T, R]:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(hurry=kind is KeyboardInterrupt)

    @property
    def is_usable(self) -> bool:
        """False once the pool is closed, or a worker has died or timed out."""
        return self._workers.pid == os.getpid() and self._workers.failure is None

    @property
    def is_forked(self) -> bool:
        return self._workers.fork is not None

    def locked_seconds(self, worker: int) -> float:
        """Return for how long a worker's task has done nothing but wait for a lock. See `StallWatch`."""
        return self._workers.all[worker].watch.locked_seconds

    def explain(self, worker: int) -> str:
        """Return the rest of a sentence that says that a worker waits: where, and perhaps why."""
        return self._workers.explain(self._workers.all[worker])

    def warn_if_suspicious(self) -> None:
        """Call it while you wait for a result other than through `result`."""
        for worker in range(self.num_workers if self.is_forked else 0):
            if not self._has_warned and self.locked_seconds(worker) > _SUSPICIOUS_SECONDS:
                self._has_warned = True
                warn(
                    f"a worker has waited {_SUSPICIOUS_SECONDS:.0f} s for another thread"
                    f"{self.explain(worker)} Unless that load is just slow, it will never end. {_AFTER_FORK}"
                )

    def submit(self, task: T, worker: int) -> Future[R]:
        """Give a task to one worker, which does its tasks in order. Cancel the future to take it back."""
        return self._workers.submit(task, worker)

    def result(self, future: Future[V]) -> V:
        """Wait for a task's result, or for what is made of it. If that times out, the pool has failed."""
        deadline = time.monotonic() + self._timeout
        while not _ends_within(future, min(POLL_SECONDS, deadline - time.monotonic())):
            if self._workers.pid != os.getpid():
                raise UnsupportedError(
                    "this pass began in the process from which this one was forked, and its workers answer "
                    "only there.",
                    remedy="Take a new iterator after the fork.",
                )
            if time.monotonic() >= deadline:
                error = partial(
                    SampleError,
                    f"a worker has timed out after {self._timeout} s.",
                    remedy="Check the storage, or raise timeout.",
                )
                self._workers.fail(error)
                break
            self.warn_if_suspicious()
        try:
            return future.result()
        finally:
            del future  # It holds the error, whose traceback holds this frame.

    def close(self, *, hurry: bool = False) -> None:
        """End the workers, and wait until they have. With `hurry`, running tasks get only a moment."""
        self._workers.hurry |= hurry
        self._finalize()


def _ends_within(future: Future[Any], seconds: float) -> bool:
    with suppress(futures.TimeoutError):
        future.exception(seconds)
    return future.done()


@dataclass
class _Worker:
    """What the pool holds of one worker."""

    process: BaseProcess
    channel: Channel
    watch: StallWatch
    receiver: Receiver = field(default_factory=Receiver)
    pending: dict[int, Future[Any]] = field(default_factory=dict)
    has_answered: bool = False  # since the pool last looked for deadlocks


class _Workers:
    """The processes of a pool, and the thread that receives from them."""

    def __init__(self, context: BaseContext) -> None:
        self.pid = os.getpid()
        self.hurry = False
        self.failure: Callable[[], Exception] | None = None  # makes the error that every task now gets
        self.fork = ForkNotes() if context.get_start_method() == "fork" else None
        self._context = context
        self.all: list[_Worker] = []
        self._numbers = count()
        self._thread = threading.Thread(target=self._receive_all, name="onecopy-workers", daemon=True)

    def start(self, setup: Setup) -> None:
        method = self._context.get_start_method()
        with _holding_back_ctrl_c() if method == "fork" else nullcontext():
            for worker_id in range(setup.num_workers):
                ours, theirs = Channel.pair()
                process = self._context.Process(  # type: ignore[attr-defined]
                    target=run_worker, args=(setup, worker_id, theirs, self.fork), daemon=True
                )
                try:
                    process.start()
                except (pickle.PicklingError, AttributeError, TypeError) as error:
                    ours.close()
                    raise UnsupportedError(
                        f"workers start by {method} here, and the dataset cannot be pickled for them: "
                        f"{error}.",
                        remedy="Define its class and functions at the top of a module, or use 0 workers.",
                    ) from error
                finally:
                    theirs.close()
                self.all.append(_Worker(process, ours, StallWatch(process.pid)))
        self._thread.start()

    def submit(self, task: object, worker_id: int) -> Future[Any]:
        pickled, worker = bytes(ForkingPickler.dumps(task)), self.all[worker_id]
        number, future = next(self._numbers), Future[Any]()
        future.add_done_callback(partial(self._withdraw_if_cancelled, worker, number))
        try:
            worker.pending[number] = future
            if self.failure is not None:
                self.fail(self.failure)
                return future
            for each in self.all:
                if (returned := each.receiver.returned()).loans:
                    each.channel.send(returned)
            worker.channel.send(Request(number, pickled, len(worker.pending) + _RESULTS_WITH_CALLER))
        except BaseException:  # A worker that never got its task would seem to be stuck in it.
            future.cancel()
            raise
        return future

    def _withdraw_if_cancelled(self, worker: _Worker, number: int, future: Future[Any]) -> None:
        if future.cancelled() and self.pid == os.getpid():
            worker.pending.pop(number, None)
            with suppress(OSError):  # The pool has just been closed.
                worker.channel.send(Cancel(number))

    def fail(self, make_error: Callable[[], Exception]) -> None:
        """Give every task from now on an error. The first cause stays."""
        if self.failure is None:
            self.failure = make_error
        for worker in self.all:
            for number in list(worker.pending):
                if (future := worker.pending.pop(number, None)) and future.set_running_or_notify_cancel():
                    future.set_exception(self.failure())

    def explain(self, worker: _Worker) -> str:
        return self.fork.explain(worker.process.pid or 0) if self.fork else "."

    def stop(self) -> None:
        patience = _HURRIED_SECONDS if self.hurry or self.failure else _PATIENCE_SECONDS
        try:
            self.fail(partial(SampleError, "the workers have been ended."))
            for worker in self.all:
                worker.channel.hang_up()
            for process in self._alive_after(patience):
                process.terminate()
            self._alive_after(_HURRIED_SECONDS)
        finally:  # also after another Ctrl-C
            for process in self._alive_after(0):
                process.kill()
            self._alive_after(_HURRIED_SECONDS)
            if self._thread.is_alive() and self._thread is not threading.current_thread():
                self._thread.join(_PATIENCE_SECONDS)
            for worker in self.all:
                worker.channel.close()
                worker.receiver.clear()
            if self.fork is not None:
                self.fork.close()

    def _alive_after(self, seconds: float) -> list[BaseProcess]:
        deadline = time.monotonic() + seconds
        while True:
            alive = [worker.process for worker in self.all if worker.process.is_alive()]
            if not alive or time.monotonic() >= deadline:
                return alive
            alive[0].join(0.05)  # It would miss the end of a worker whose own child lives on.

    def _receive_all(self) -> None:
        by_fd = {worker.channel.fileno(): worker for worker in self.all}
        next_look = time.monotonic() + POLL_SECONDS
        try:
            while self.failure is None:
                if time.monotonic() >= next_look:
                    self._look_for_deadlocks()
                    next_look = time.monotonic() + POLL_SECONDS
                ready = wait(list(by_fd), POLL_SECONDS)
                for fd, worker in by_fd.items():
                    is_alive = self._receive(worker) if fd in ready else ready or worker.process.is_alive()
                    if not is_alive and self.failure is None:
                        worker.process.join(_HURRIED_SECONDS)
                        self.fail(partial(_death, worker.process, self._context.get_start_method()))
        except Exception as error:
            self.fail(partial(SampleError, f"cannot receive the results of workers: {error}."))

    def _look_for_deadlocks(self) -> None:
        for worker in self.all:
            if not worker.pending:
                worker.watch.reset()
            elif not worker.has_answered:  # So a pool that is at work costs no look.
                worker.watch.look()
            worker.has_answered = False
            if worker.watch.is_deadlocked:
                problem = "a worker is deadlocked, waiting for a thread that will never answer"
                remedy = _AFTER_FORK if self.fork else "Use no workers (0) to see where."
                self.fail(partial(DeadlockError, problem + self.explain(worker), remedy=remedy))
                return

    def _receive(self, worker: _Worker) -> bool:
        if (received := worker.channel.receive()) is None:
            return False
        message, fd = received
        if isinstance(message, NewBuffer) and fd is not None:
            worker.receiver.add(message, fd)
        elif isinstance(message, Reply):
            worker.has_answered = True
            worker.watch.reset()
            _settle(worker, message)
        return True


def _settle(worker: _Worker, reply: Reply) -> None:
    """Unpack a reply even if it is no longer wanted, so that its buffers go back to the worker."""
    result = error = None
    try:
        result = worker.receiver.unpack(reply.packed)
        if reply.traceback is not None:
            error = result
            error.__cause__ = WorkerTraceback(f"in worker process {worker.process.pid}:\n{reply.traceback}")
    except Exception as unreadable:
        error = unreadable
    if (future := worker.pending.pop(reply.number, None)) and future.set_running_or_notify_cancel():
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)


def _death(process: BaseProcess, method: str) -> SampleError:
    status = process.exitcode
    if status is not None and status < 0:
        hint = "Most often that is for lack of memory. " if status == -signal.SIGKILL else ""
        return SampleError(
            f"a worker (PID {process.pid}) was killed by signal {-status} ({signal.strsignal(-status)}).",
            remedy=f"{hint}Use fewer workers, or run `onecopy doctor`.",
        )
    cannot_start = (
        f" If none starts at all: {method} imports the script again, which needs `if __name__ == '__main__':`"
        " around its work, and its classes in a file rather than a notebook."
    )
    return SampleError(
        f"a worker (PID {process.pid}) exited unexpectedly, with status {status}.",
        remedy=f"Use no workers (0) to see why.{'' if method == 'fork' else cannot_start}",
    )


@contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Python swallows a KeyboardInterrupt that arrives during a fork, so deliver it afterwards."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived.pop())
