"""What happens inside a worker process.

Its main thread runs the tasks. A second thread listens to the pool, so that it never has to wait for a task
to end before the worker hears of a cancellation or of the trainer's death.
"""

from __future__ import annotations

import gc
import math
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from onecopy.memory.pages import WorkerHeap
from onecopy.system.open_files import unshare_positions
from onecopy.system.processes import WORKER_NAME
from onecopy.system.recycling import batch_memory
from onecopy.system.stalls import stand_aside
from onecopy.system.torch_internals import set_worker_info
from onecopy.workers.channel import Channel
from onecopy.workers.results import LEAST_SHARED_BYTES, Packed, Returned, Sender
from onecopy.workers.stacking import stack_in_our_worker, stack_with
from onecopy.workers.stuck import ForkNotes

POLL_SECONDS = 0.5  # How soon either side notices a death that closed no descriptor.

_this_worker: _Worker | None = None


@dataclass
class Setup:
    """What all the workers of a pool start from."""

    work: Callable[[Any], object]
    num_workers: int
    seed: int
    dataset: object
    worker_init_fn: Callable[[int], None] | None


@dataclass
class Request:
    number: int
    task: bytes  # Pickled apart, so that a task that cannot be read fails alone.
    results_at_once: int


@dataclass
class Cancel:
    number: int


@dataclass
class Reply:
    number: int
    packed: Packed
    traceback: str | None = None  # With it, what is packed is an error.


class _Cancelled(BaseException):
    """Nobody wants the result of the running task any more."""


def result_sender() -> Sender | None:
    """Return None outside a worker."""
    return _this_worker.sender if _this_worker is not None and _this_worker.pid == os.getpid() else None


def result_array(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """Return an empty array that a task can put anywhere in its result, whole or in views, at no copy.

    Outside a worker it is `np.empty`.
    """
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if (sender := result_sender()) is None or nbytes < LEAST_SHARED_BYTES:
        return np.empty(shape, dtype)
    return sender.take(nbytes).view(dtype).reshape(shape)


def is_our_worker() -> bool:
    return _this_worker is not None


def check_cancelled() -> None:
    """Leave the running task if its result is no longer wanted. Call it between samples, in any process."""
    if _this_worker is not None and _this_worker.running not in _this_worker.wanted:
        raise _Cancelled


def run_worker(setup: Setup, worker_id: int, channel: Channel, fork: ForkNotes | None) -> None:
    global _this_worker
    if fork is not None:
        fork.enter_worker()
    _this_worker = _Worker(channel)
    _this_worker.serve(setup, worker_id)


class _Worker:
    def __init__(self, channel: Channel) -> None:
        self.pid = os.getpid()
        self.sender = Sender(channel)
        self.wanted: set[int] = set()
        self.running: int | None = None
        self._channel = channel
        self._requests: SimpleQueue[Request | None] = SimpleQueue()
        self._interrupted = False

    def serve(self, setup: Setup, worker_id: int) -> None:
        signal.set_wakeup_fd(-1)  # Or a forked worker's signals would reach the trainer's event loop.
        signal.signal(signal.SIGINT, self._note_ctrl_c)
        signal.signal(signal.SIGTERM, _unwind)
        _prepare_process(setup, worker_id)
        threading.Thread(target=self._listen, name="onecopy-listener", daemon=True).start()
        work = _initialized(setup, worker_id)
        batch_memory.for_result = self.sender.take
        heap = WorkerHeap()
        while request := self._requests.get():
            self.running = request.number
            with suppress(_Cancelled):
                self._channel.send(self._answer(work, request))
            self.running = None
            self.wanted.discard(request.number)
            if self._requests.empty():  # The budget counts only the samples of batches under way.
                heap.trim()
            else:
                heap.limit(self.sender.most_result_bytes)
        signal.signal(signal.SIGTERM, _ignore)

    def _answer(self, work: Callable[[Any], object], request: Request) -> Reply:
        check_cancelled()
        self.sender.begin(request.results_at_once)
        try:
            return Reply(request.number, self.sender.pack(work(pickle.loads(request.task))))
        except Exception as error:
            return Reply(request.number, self.sender.pack(_portable(error)), traceback.format_exc())

    def _note_ctrl_c(self, *_: object) -> None:
        """The trainer decides what Ctrl-C means. It may catch it, and go on with these workers."""
        self._interrupted = True

    def _listen(self) -> None:
        stand_aside()
        trainer, parent_pid = multiprocessing.parent_process(), os.getppid()
        assert trainer is not None
        is_connected = True
        while os.getppid() == parent_pid and trainer.is_alive():
            if wait([self._channel.fileno()] if is_connected else [], POLL_SECONDS):
                is_connected = self._receive()
        os._exit(1)

    def _receive(self) -> bool:
        received = self._channel.receive()
        if received is None:
            self.wanted.clear()
            self._requests.put(None)
            if self._interrupted and self.running is not None:  # After Ctrl-C, nobody wants to wait.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        elif isinstance(message := received.message, Request):
            self._interrupted = False
            self.wanted.add(message.number)
            self._requests.put(message)
        elif isinstance(message, Cancel):
            self.wanted.discard(message.number)
        elif isinstance(message, Returned):
            self.sender.take_back(message)
        return received is not None


def _unwind(number: int, _: object) -> NoReturn:
    """End through an exception, so that the dataset's `with` blocks release their locks and files."""
    signal.signal(number, _ignore)
    raise SystemExit(128 + number)


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, this also takes a signal that has just arrived."""


def _prepare_process(setup: Setup, worker_id: int) -> None:
    """Do what `DataLoader` does for a worker, and a little more."""
    gc.freeze()  # Collecting what was inherited would copy its pages, and run the trainer's destructors.
    unshare_positions()
    with suppress(OSError):
        Path("/proc/self/comm").write_text(WORKER_NAME)
    torch.set_num_threads(1)
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"  # for an OpenCV that is imported later
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(0)  # With 1, it would wait for ever for threads that the fork has left behind.
    seed = setup.seed + worker_id
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(np.random.SeedSequence(seed).generate_state(4))
    set_worker_info(worker_id, setup.num_workers, seed, setup.dataset)
    stack_with(stack_in_our_worker)


def _initialized(setup: Setup, worker_id: int) -> Callable[[Any], object]:
    """Call `worker_init_fn`, and return the function that does a task. If the call fails, so do all tasks."""
    try:
        if setup.worker_init_fn is not None:
            setup.worker_init_fn(worker_id)
    except Exception as error:
        failure = error

        def fail(task: object) -> NoReturn:
            raise failure

        return fail
    return setup.work


def _portable(error: Exception) -> Exception:
    """Return the error, or the nearest one that survives being pickled."""
    makers: list[Callable[[], Exception]] = [lambda: error, lambda: type(error)(str(error))]
    for make in makers:
        with suppress(Exception):
            pickle.loads(pickle.dumps(candidate := make()))
            return candidate
    return RuntimeError(f"{type(error).__name__}: {error}")
