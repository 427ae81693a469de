"""Threads that never hold up an exit.

`ThreadPoolExecutor` finishes its whole queue when the interpreter ends, which after Ctrl-C on slow
storage takes many seconds, and on a hung mount for ever.
"""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_Call = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]

READS_IN_FLIGHT = 32  # What saturates a network mount.
_JOIN_SECONDS = 1.0
_PATIENCE_SECONDS = 0.01

_open_pools: set["ThreadPool"] = set()


class ThreadPool:
    """Runs calls in the order given, on up to `size` threads that start as they are needed."""

    def __init__(self, size: int) -> None:
        self.closed = False
        self._size = size
        self._starting = threading.Lock()
        self._idle = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[_Call | None] = SimpleQueue()

    def submit(self, function: Callable[..., R], *arguments: object) -> Future[R]:
        future: Future[R] = Future()
        self._queue.put((future, function, arguments))
        if self.closed:  # No thread may be left to take it.
            future.cancel()
        # An idle thread comes first, since malloc keeps the freed memory of each thread apart.
        if len(self._threads) < self._size and not self._idle.acquire(blocking=False):
            self.grow(len(self._threads) + 1)
        return future

    def grow(self, size: int) -> None:
        """Have at least `size` threads from now on. Any thread may call it."""
        if len(self._threads) >= size:
            return
        with self._starting:
            while len(self._threads) < size and not self.closed:
                _open_pools.add(self)
                thread = threading.Thread(target=self._work, name="onecopy", daemon=True)
                thread.start()
                self._threads.append(thread)

    def stop(self) -> None:
        """Cancel what has not started."""
        self.closed = True
        _open_pools.discard(self)
        self._queue.put(None)

    def close(self) -> None:
        """Stop, and give running calls a moment to end."""
        self.stop()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def _work(self) -> None:
        while task := self._queue.get():
            self._run(*task)
            del task  # An idle thread must not keep a batch's memory from being used again.
            if len(self._threads) < self._size:
                self._idle.release()
        self._queue.put(None)

    def _run(self, future: Future[Any], function: Callable[..., Any], arguments: tuple[object, ...]) -> None:
        if self.closed:
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)


@atexit.register
def _close_pools() -> None:
    # A thread that is inside a C++ library when the interpreter ends aborts the process.
    pools = list(_open_pools)
    for pool in pools:
        pool.stop()
    for pool in pools:
        pool.close()


def ahead(items: Iterator[T], depth: Callable[[], int]) -> Iterator[T]:
    """Take up to `depth()` items early. An error is raised where it belongs, after the items before it."""
    waiting: deque[T] = deque()
    try:
        for item in items:
            waiting.append(item)
            del item  # Or this frame would keep a batch that the loop has dropped.
            while len(waiting) > depth():
                yield waiting.popleft()
    except Exception:
        while waiting:
            yield waiting.popleft()
        raise
    while waiting:
        yield waiting.popleft()


def map_io(function: Callable[[T], R], items: Iterable[T], threads: int = READS_IN_FLIGHT) -> Iterator[R]:
    """Map in order. Threads join in once calls wait for storage; before that they would only contend."""
    items = iter(items)
    waited = 0.0
    for item in items:
        wall, cpu = time.perf_counter(), time.thread_time()
        result = function(item)
        waited = max(0.0, waited + time.perf_counter() - wall - 2 * (time.thread_time() - cpu))
        yield result
        if waited > _PATIENCE_SECONDS:
            break
    with closing(ThreadPool(threads)) as pool:
        running = (pool.submit(function, item) for item in items)
        yield from map(Future.result, ahead(running, lambda: 2 * threads))
