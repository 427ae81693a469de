"""Workers that wait for a thread which the fork has left behind, and workers that are only slow."""

import asyncio
import ctypes
import multiprocessing
import os
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import torch
from support import Values
from support.faults import forked

from onecopy import ImageFolder, Loader, OnecopyError, OnecopyWarning, SampleError, cache, memoize, warm
from onecopy.workers.pool import WorkerPool

pytestmark = [
    pytest.mark.skipif(multiprocessing.get_context().get_start_method() != "fork", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*nothing tells one of those"),
]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("onecopy.system.stalls.DEADLOCK_SECONDS", 0.3)
    monkeypatch.setattr("onecopy.system.forking.DEADLOCK_SECONDS", 0.3)
    monkeypatch.setattr("onecopy.workers.pool.POLL_SECONDS", 0.05)


@pytest.fixture
def threads():
    with ThreadPool(1) as pool:
        yield pool


def through(read, length=8):
    class Reads(Values):
        def __getitem__(self, index):
            return read(index)

    return Reads(range(length))


def thread_pool(stack):
    pool = stack.enter_context(ThreadPool(1))
    return lambda index: pool.apply(abs, [index])


def event_loop(stack):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="the loop")
    thread.start()
    stack.callback(loop.close)
    stack.callback(thread.join)
    stack.callback(loop.call_soon_threadsafe, loop.stop)
    return lambda index: asyncio.run_coroutine_threadsafe(asyncio.sleep(0, index), loop).result()


def native_lock_with_the_gil(stack):
    mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
    libc.pthread_mutex_lock(mutex)
    return lambda index: libc.pthread_mutex_lock(mutex)


def from_a_thread_of_the_worker(stack):
    read = thread_pool(stack)
    return lambda index: _on_new_thread(read, index)


def _on_new_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    thread.join()
    return 0


@pytest.mark.parametrize(
    "make", [thread_pool, event_loop, native_lock_with_the_gil, from_a_thread_of_the_worker]
)
def test_a_loader_says_where_its_worker_waits_for_a_lost_thread(make):
    with ExitStack() as stack, pytest.raises(SampleError, match=r"deadlocked.*test_stuck.py:\d+.*is a fork"):
        list(Loader(through(make(stack)), num_workers=2))


def test_a_worker_init_fn_that_deadlocks_is_an_error():
    with ExitStack() as stack, pytest.raises(SampleError, match="deadlocked.*'the loop'"):
        list(Loader(Values(range(4)), num_workers=1, worker_init_fn=event_loop(stack)))


def test_an_executor_gets_new_threads_in_each_worker(name):
    with ThreadPoolExecutor(2) as executor:
        source = through(lambda index: executor.submit(np.full, 2, index).result())
        source[0]
        assert [batch[0, 0] for batch in Loader(source, num_workers=2)] == list(range(8))
        assert warm(cache(source, name), workers=2, progress=False).cached == 8
        assert source[3][0] == 3


@pytest.mark.parametrize("kind", ["cache", "loader", "memoize"])
def test_warm_goes_on_in_its_own_process(kind, threads, name, folder):
    def read(what):
        return np.full(2, threads.apply(len, [str(what)]))

    if kind == "loader":
        dataset = ImageFolder(folder, loader=read)
    else:
        dataset = cache(through(read, 30), name) if kind == "cache" else through(memoize(read), 30)
    with pytest.warns(OnecopyWarning, match="deadlocked.*goes on in this process"):
        assert warm(dataset, workers=2, progress=False).cached == len(dataset)


def test_the_threads_of_a_worker_that_has_stored_samples_hide_no_deadlock(threads, name):
    dataset = cache(through(lambda index: threads.apply(abs, [index]) if index == 11 else index, 100), name)
    with pytest.raises(SampleError, match="deadlocked"):
        list(Loader(dataset, num_workers=1))


def test_a_background_fill_does_not_share_the_source_with_training(threads, name):
    dataset = cache(through(lambda index: threads.apply(abs, [index])), name)
    with pytest.warns(OnecopyWarning), pytest.raises(SampleError, match="deadlocked.*Leave out background"):
        warm(dataset, background=True, progress=False).wait()


def test_warm_finds_a_deadlock_behind_a_timeout(threads, name, monkeypatch):
    monkeypatch.setattr("onecopy.fill.runners._SECOND_TRY_SECONDS", 0.3)
    dataset = cache(through(lambda index: threads.apply_async(abs, [index]).get(3600)), name)
    with pytest.warns(OnecopyWarning, match="ends at once in this process"):
        assert warm(dataset, workers=2, progress=False).cached == 8


def test_a_loader_warns_of_a_wait_that_may_never_end(threads, monkeypatch):
    monkeypatch.setattr("onecopy.workers.pool._SUSPICIOUS_SECONDS", 0.3)
    monkeypatch.setattr("onecopy.workers.pool._PATIENCE_SECONDS", 0.3)
    source = through(lambda index: threads.apply_async(abs, [index]).get(3600))
    with warnings.catch_warnings(), pytest.raises(OnecopyWarning, match="test_stuck.py.*just slow"):
        warnings.simplefilter("error")
        list(Loader(source, num_workers=1))


def test_no_slow_load_is_given_up():
    other_process, seconds = multiprocessing.Event(), 1.5

    def timer():
        rung = threading.Event()
        threading.Timer(seconds, rung.set).start()
        rung.wait()

    def native_join():
        thread, libc = ctypes.c_ulong(), ctypes.CDLL(None)
        libc.pthread_create(ctypes.byref(thread), None, libc.usleep, ctypes.c_long(int(seconds * 1e6)))
        libc.pthread_join(thread, None)

    def compute():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass

    ways = [
        lambda: time.sleep(seconds),
        lambda: threading.Event().wait(seconds),
        lambda: subprocess.run(["sleep", str(seconds)], check=True),
        lambda: _on_new_thread(time.sleep, seconds),
        lambda: _on_new_thread(compute),
        timer,
        native_join,
        other_process.wait,
    ]
    # The last worker has no task at all.
    with WorkerPool(lambda number: (ways[number](), number)[1], len(ways) + 1, seed=0) as pool:
        *running, last = (pool.submit(number, number) for number in range(len(ways)))
        assert list(map(pool.result, running)) == list(range(len(running)))
        other_process.set()
        assert pool.result(last) == len(running)


def test_results_are_not_awaited_in_a_fork_of_the_trainer():
    def wait():
        with pytest.raises(OnecopyError, match="new iterator"):
            pool.result(future)

    go = multiprocessing.Event()
    with WorkerPool(lambda _: go.wait(), 1, seed=0) as pool:
        future = pool.submit(0, 0)
        forked(wait)
        go.set()


def test_warm_forks_although_cuda_has_started(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert warm(cache(through(lambda index: index), name), progress=False).cached == 8


@pytest.mark.parametrize("on_error", ["raise", "substitute"])
def test_warm_goes_on_with_a_source_that_needs_the_gpu(name, on_error):
    parent = os.getpid()

    def read(index):
        if os.getpid() != parent:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess. Use the 'spawn' start method")
        return index

    with pytest.warns(OnecopyWarning, match="CUDA.*goes on in this process"):
        result = warm(cache(through(read, 40), name, on_error=on_error), workers=2, progress=False)
    assert (result.cached, result.failed) == (40, 0)
