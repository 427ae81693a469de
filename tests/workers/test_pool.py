import gc
import multiprocessing
import os
import random
import signal
import threading
import time
from contextlib import closing

import cv2
import numpy as np
import psutil
import pytest
import torch
from support.faults import Bell, forked, in_new_interpreter, own_files
from support.pools import results_of
from torch.utils.data import get_worker_info

from onecopy import OnecopyError, SampleError
from onecopy.workers.pool import WorkerPool
from onecopy.workers.worker import check_cancelled


def describe(task):
    info = get_worker_info()
    return task, info.id, info.num_workers, info.seed, info.dataset, torch.get_num_threads()


def tag(worker_id):
    get_worker_info().dataset.append(worker_id)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_workers_take_turns_and_know_who_they_are(method):
    count = 2 if method == "fork" else 1
    options = {"dataset": ["mine"], "worker_init_fn": tag, "multiprocessing_context": method}
    with WorkerPool(describe, count, seed=40, **options) as pool:
        results = list(results_of(pool, range(5), ahead=3))
    assert results == [(n, n % count, count, 40 + n % count, ["mine", n % count], 1) for n in range(5)]


def test_each_worker_has_its_own_repeatable_draws():
    def draws(seed):
        with WorkerPool(
            lambda _: (random.random(), np.random.rand(), torch.rand(()).item()), 2, seed=seed
        ) as pool:
            return list(results_of(pool, range(2), ahead=2))

    assert draws(1) == draws(1)
    assert len({number for drawn in draws(1) + draws(7) for number in drawn}) == 12


def test_large_tasks_and_many_of_them_get_through():
    with WorkerPool(lambda task: task, 1, seed=0) as pool:
        tasks = [list(range(n, n + size)) for n in range(20) for size in (3000, 100_000)]
        assert list(results_of(pool, tasks, ahead=40)) == tasks


class Detailed(Exception):
    def __init__(self, path, *, code):
        super().__init__(f"{path} has code {code}")


def test_an_error_arrives_as_itself_with_its_traceback_and_the_worker_goes_on():
    class Local(Exception):
        pass

    errors = [FileNotFoundError(2, "gone", "a.jpg"), Detailed("b.jpg", code=3), Local("c.jpg")]

    def read_sample(task):
        if task < len(errors):
            raise errors[task]
        return threading.Lock() if task == 3 else task

    with WorkerPool(read_sample, 1, seed=0) as pool:
        missing, detailed, local, unpicklable = (pool.submit(task, 0).exception() for task in range(4))
        assert pool.result(pool.submit(4, 0)) == 4
    assert type(missing) is FileNotFoundError and missing.filename == "a.jpg"
    assert "in read_sample" in str(missing.__cause__)
    assert str(detailed) == "Detailed: b.jpg has code 3" and str(local) == "Local: c.jpg"
    assert "cannot pickle" in str(unpicklable)


def test_a_failed_worker_init_fn_fails_the_tasks():
    with WorkerPool(abs, 1, seed=0, worker_init_fn=lambda _: 1 / 0) as pool, pytest.raises(ZeroDivisionError):
        next(results_of(pool, [1], ahead=1))


def test_what_cannot_be_pickled_for_a_spawned_worker_is_named():
    with pytest.raises(OnecopyError, match="start by spawn.*lambda.*top of a module"):
        WorkerPool(lambda task: task, 1, seed=0, multiprocessing_context="spawn")


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), "killed by signal 9.*lack of memory"),
        (lambda _: os._exit(3), "exited unexpectedly, with status 3"),
        (lambda _: time.sleep(600), "timed out after 0.2 s"),
    ],
)
def test_a_worker_that_dies_or_hangs_is_an_error(work, message):
    with WorkerPool(work, 1, seed=0, timeout=0.2 if "timed" in message else 60) as pool:
        for _ in range(2):
            with pytest.raises(SampleError, match=message):
                pool.result(pool.submit(0, 0))
        assert not pool.is_usable


def test_a_death_is_noticed_though_the_workers_own_child_lives_on():
    done = Bell()

    def die(_):
        if os.fork() == 0:
            done.wait()
        os._exit(3)

    with WorkerPool(die, 1, seed=0, timeout=60) as pool, pytest.raises(SampleError, match="status 3"):
        pool.result(pool.submit(0, 0))
    done.ring()


def test_leaving_early_lets_the_running_task_finish_and_drops_the_rest(tmp_path):
    started = Bell()

    def work(task):
        started.ring()
        time.sleep(0.3 * task)
        (tmp_path / str(task)).touch()

    with WorkerPool(work, 1, seed=0) as pool, closing(results_of(pool, range(9), ahead=5)) as results:
        next(results)
        started.wait()
        started.wait()
    assert {"0", "1"} <= set(os.listdir(tmp_path)) <= {"0", "1", "2"}


def test_a_long_task_can_notice_that_it_is_cancelled():
    started = Bell()

    def work(task):
        started.ring()
        while task == "endless":
            check_cancelled()
            time.sleep(0.01)
        return task

    with WorkerPool(work, 1, seed=0, timeout=60) as pool:
        endless = pool.submit("endless", 0)
        started.wait()
        endless.cancel()
        assert pool.result(pool.submit("next", 0)) == "next"


def test_a_worker_that_stays_busy_releases_its_lock_as_it_is_ended():
    lock, started = multiprocessing.Lock(), Bell()

    def work(_):
        with lock:
            started.ring()
            time.sleep(600)

    pool = WorkerPool(work, 1, seed=0)
    pool.submit(0, 0)
    started.wait()
    pool.close(hurry=True)
    assert lock.acquire(block=False)


def test_ctrl_c_is_left_to_the_trainer():
    with WorkerPool(lambda _: os.getpid(), 1, seed=0) as pool:
        os.kill(pid := pool.result(pool.submit(0, 0)), signal.SIGINT)
        assert pool.result(pool.submit(0, 0)) == pid


def test_a_dropped_pool_leaves_nothing_and_a_forked_copy_does_no_harm():
    gc.collect()
    before = set(threading.enumerate()), len(own_files())
    pool = WorkerPool(lambda _: os.getpid(), 2, seed=0)
    pid = pool.result(pool.submit(0, 1))
    forked(pool.close)
    assert pool.result(pool.submit(0, 1)) == pid
    del pool
    assert not psutil.pid_exists(pid)
    assert (set(threading.enumerate()), len(own_files())) == before


def blur_in_a_worker():
    def threads_after_blurring(_=None):
        cv2.GaussianBlur(np.zeros((2000, 2000, 3), np.uint8), (5, 5), 1)
        return cv2.getNumThreads(), psutil.Process().num_threads()

    cv2.setNumThreads(6)
    assert threads_after_blurring()[1] >= 6
    with WorkerPool(threads_after_blurring, 1, seed=0, timeout=60) as pool:
        assert pool.result(pool.submit(0, 0)) == (1, 2)
    assert cv2.getNumThreads() == 6


def test_opencv_starts_no_threads_in_a_worker_and_keeps_the_trainers():
    in_new_interpreter(blur_in_a_worker)
