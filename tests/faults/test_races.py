"""Jobs that start, end and fork at the worst moment."""

import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from support.faults import Bell, Child, Numbered, count, forked, held, in_new_interpreter, wait_until

import onecopy
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore
from onecopy.memory.stores.views import Views


def job(name, directory, seed, go, opened, leave):
    source = Numbered(16, seed)
    go.wait()
    dataset = onecopy.cache(source, name, directory=directory, version=1)
    source.check(dataset)
    inode = dataset._inner._machine_cache.store.segment.inode()
    opened.ring()
    leave.wait()
    dataset.close()
    return inode


def test_jobs_that_start_while_the_last_holder_exits_share_exactly_what_is_equal(name, tmp_path):
    rng = random.Random(0)
    onecopy.cache(Numbered(), name).close()  # Imports, once for all the forks.
    for number in range(count(quick=6, full=200)):
        directory = tmp_path if number % 2 else None
        first, go, opened, leave, end = (Bell() for _ in range(5))
        holder = Child(job, name, directory, 0, first, opened, end)
        first.ring()
        opened.wait()
        jobs = [Child(job, name, directory, seed, go, opened, leave) for seed in (0, 0, 0, 1, 1)]
        go.ring(len(jobs))
        time.sleep(rng.uniform(0, 0.04))
        if rng.random() < 0.5:
            holder.kill()
        else:
            end.ring()
            holder.result()
        for _ in jobs:
            opened.wait()
        leave.ring(len(jobs))
        inodes = [job.result() for job in jobs]
        assert len(set(inodes[:3])) == len(set(inodes[3:])) == 1 and inodes[0] != inodes[3]
        assert not list(tmp_path.glob("*/*"))
    wait_until(lambda: not held(name))


@contextmanager
def repeating(*functions):
    """Call each function again and again, on a thread of its own."""
    done = threading.Event()

    def repeat(function):
        while not done.is_set():
            function()

    with ThreadPoolExecutor(len(functions)) as pool:
        running = [pool.submit(repeat, function) for function in functions]
        try:
            yield
        finally:
            done.set()
        for future in running:
            future.result()


def fork_among_threads(name, directory, forks):
    source, turns = Numbered(50_000, nbytes=200), itertools.count()

    def open_store(key, directory=None):
        return RecordStore.open(
            Identity("samples", name, f"{name}{key}", 50_000), Placement(directory=directory)
        )

    def use(store, indices):
        for index in indices:
            expected = source.expected(index).tobytes()
            store.mark_failed(index)
            assert store.put(index, [expected])
            assert store.read(index).tobytes() == store.view(index, Views()).tobytes() == expected

    def write():
        use(store, [next(turns) % len(source)])

    def open_and_close(directory=None):
        other = open_store("other", directory)
        use(other, range(3))
        other.close()

    def in_child(seed):
        use(store, random.Random(seed).sample(range(len(source)), 10))
        open_and_close(directory if seed % 2 else None)
        with ThreadPoolExecutor(1) as pool:  # A lock that stayed with the forking thread shows only here.
            pool.submit(open_and_close).result()

    store = open_store("main")
    with repeating(write, write, open_and_close, lambda: open_and_close(directory)):
        for seed in range(forks):
            forked(in_child, seed)
    use(store, range(0, len(source), 7))


def test_a_fork_among_threads_that_hold_locks_neither_hangs_nor_corrupts(name, tmp_path):
    in_new_interpreter(fork_among_threads, name, str(tmp_path), count(quick=30, full=1000))
    assert not held(name)


def blurred(image):
    import cv2
    import numpy as np

    return cv2.GaussianBlur(cv2.resize(np.asarray(image), (700, 700)), (9, 9), 2)[:8, :8].copy()


def fork_workers_beside_opencv(folder, rounds):
    import torch
    from torch.utils.data import DataLoader
    from torchvision import transforms as T

    steps = T.Compose([T.RandomResizedCrop(640), T.ColorJitter(0.3, 0.3, 0.3), T.ToTensor()])
    fused = onecopy.ImageFolder(folder, steps)
    plain = fused.with_transform(blurred)
    expected = torch.stack([torch.from_numpy(plain[index][0]) for index in range(len(plain))])

    def epoch_on_threads():
        assert sum(len(labels) for _, labels in onecopy.Loader(fused, 4)) == len(fused)

    def epoch_in_workers():
        loader = DataLoader(plain, 4, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert torch.equal(torch.cat([images for images, _ in loader]), expected)

    epoch_on_threads()
    epoch_in_workers()
    with repeating(epoch_on_threads):
        for _ in range(rounds):
            epoch_in_workers()


def test_workers_fork_after_and_while_loader_threads_use_opencv(folder):
    forked(fork_workers_beside_opencv, os.fspath(folder), count(quick=4, full=60))
