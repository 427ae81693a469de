"""Leaving a pass early is harmless, and what a pass keeps under way is bounded."""

import multiprocessing
import os
import time
from itertools import islice

import numpy as np
import pytest
import torch
from support import Values, start
from torch.utils import data

from onecopy import Loader, SampleError, cache


class Locked(data.Dataset):
    """Reads under one lock, as around a shared archive."""

    def __init__(self):
        self.lock = multiprocessing.Lock()

    def __len__(self):
        return 200

    def __getitem__(self, index):
        with self.lock:
            time.sleep(0.002)
        return index


class Pids(data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return index, os.getpid()


@pytest.mark.parametrize("persistent", [False, True])
def test_leaving_early_takes_no_lock_along(persistent):
    loader = Loader(Locked(), 4, num_workers=2, timeout=60, persistent_workers=persistent)
    for steps in (1, 4, 9):
        assert len(list(islice(loader, steps))) == steps
    assert torch.cat(list(loader)).tolist() == list(range(200))


def test_persistent_workers_outlast_a_pass_that_is_left():
    loader = Loader(Pids(), 4, num_workers=2, persistent_workers=True)
    passes = [list(islice(loader, 4)) for _ in range(3)]
    assert len({int(pids[0]) for batches in passes for _, pids in batches}) == 2
    assert all(batches[0][0].tolist() == [0, 1, 2, 3] for batches in passes)


@pytest.mark.parametrize("persistent", [False, True])
def test_an_old_iterator_never_ends_or_feeds_a_new_pass(persistent):
    loader = Loader(range(400), 4, num_workers=2, persistent_workers=persistent)
    old, seen = [iter(loader)], []
    next(old[0])
    for step, batch in enumerate(loader):
        seen += batch.tolist()
        if step == 2:
            assert next(old[0]).tolist() == [4, 5, 6, 7]
        if step == 5:
            old.clear()
    assert seen == list(range(400))


def test_workers_leave_no_file_and_need_none(tmp_path):
    script = """
        import os, sys, itertools, tempfile, torch, onecopy

        tempfile.tempdir = os.environ["TMPDIR"] = sys.argv[2]
        dataset = torch.ones(64, 100_000).numpy()
        loader = onecopy.Loader(dataset, 2, num_workers=1, multiprocessing_context=sys.argv[1])
        batches = list(itertools.islice(loader, 3))
        print(len(batches), os.listdir(sys.argv[2]), "/dev/shm/torch" in open("/proc/self/maps").read())
    """
    assert start(script, "fork", tmp_path).communicate()[0] == "3 [] False\n"


@pytest.mark.parametrize("length", [1, 100_000])
def test_kept_batches_hold_no_descriptor_and_never_change(length):
    dataset = Values([(np.full(length, index, np.float32), index) for index in range(80)])
    before = len(os.listdir("/proc/self/fd"))
    kept = list(Loader(dataset, 1, num_workers=1))
    assert len(os.listdir("/proc/self/fd")) - before < 10
    assert all((values == index).all() and label == index for index, (values, label) in enumerate(kept))


def test_a_stuck_worker_times_out():
    class Stuck(Pids):
        def __getitem__(self, index):
            time.sleep(600)

    with pytest.raises(SampleError, match="timed out after 0.2 s"):
        list(Loader(Stuck(), num_workers=1, timeout=0.2))


class Counting:
    """A sampler that knows how far the loader has read it."""

    def __init__(self, length, among):
        self.length, self.among, self.taken = length, among, 0

    def __iter__(self):
        for number in range(1, self.length + 1):
            self.taken = number
            yield number % self.among


def most_ahead(dataset, **options):
    sampler = Counting(40, len(dataset))
    loader = Loader(dataset, sampler=sampler, **options)
    return max(sampler.taken - step for step, _ in enumerate(iter(loader), 1))


@pytest.fixture(params=["threads", "processes"])
def volumes(request, name):
    source = Values([np.full(16_000_000, index, np.uint8) for index in range(2)])
    return cache(source, name, thread_safe=True) if request.param == "threads" else source


def test_few_large_samples_are_under_way(volumes):
    assert 2 <= most_ahead(volumes, num_workers=2, prefetch_factor=2) <= 4


def test_fewer_are_under_way_where_memory_is_short(volumes, monkeypatch):
    assert most_ahead(volumes, num_workers=2, prefetch_factor=8) >= 8
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000000")  # Each rank's share of the RAM is then tiny.
    assert most_ahead(volumes, num_workers=2, prefetch_factor=8) <= 1


def test_many_small_samples_are_under_way_to_keep_the_storage_busy(name):
    dataset = cache(Values([np.zeros(10)] * 2), name, thread_safe=True)
    assert most_ahead(dataset, num_workers=2) >= 32


def read_with_default_workers():
    return [int(batch) for batch in Loader(range(4))]


def test_the_default_number_of_workers_serves_in_a_daemon():
    with multiprocessing.Pool(1) as pool:
        assert pool.apply(read_with_default_workers) == [0, 1, 2, 3]
