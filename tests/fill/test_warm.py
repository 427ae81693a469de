import os
import random
import shutil
import subprocess
import threading
import time
from contextlib import ExitStack

import pytest
import torch
from support import Logged, Values, run, start
from torch.utils.data import ConcatDataset, DataLoader, Subset

from onecopy import (
    ImageFolder,
    ImageList,
    Loader,
    OnecopyError,
    OnecopyWarning,
    SampleError,
    cache,
    stats,
    warm,
)
from onecopy.storage.folder import LocalFolder, _position
from onecopy.system.mounts import mount_of


@pytest.mark.parametrize(
    ("options", "workers", "in_this_process"),
    [({}, 2, False), ({}, 0, True), ({"thread_safe": True}, None, True)],
)
def test_it_loads_what_is_missing_once(source, name, options, workers, in_this_process):
    dataset = cache(source, name, **options)
    dataset[3]
    source.take_loads()
    before = torch.get_rng_state()
    assert warm(dataset, workers=workers, progress=False) == stats(dataset)
    assert source.take_loads() == dict.fromkeys(set(range(24)) - {3}, 1)
    assert (os.getpid() in source.pids) == in_this_process
    assert [dataset[index][0][0, 0] for index in range(24)] == list(range(24))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("store", ["file", "pixels", "jpeg"])
def test_it_fills_only_what_a_subset_reaches(folder, source, name, store):
    images, other = ImageFolder(folder, store=store), cache(source, name)
    assert warm(Subset(ConcatDataset([images, other]), [0, 5, 5, -1]), progress=False).cached == 3
    assert (stats(images).cached, stats(other).cached) == (2, 1)


def test_reads_are_in_flight_together(name, monkeypatch):
    monkeypatch.setattr("onecopy.fill.window.spare_ram_bytes", lambda share: 64 << 30)
    together = threading.Barrier(16, timeout=60)

    class Meets(Values):
        def __getitem__(self, index):
            if threading.current_thread() is not threading.main_thread():
                together.wait()
            return index

    assert warm(cache(Meets(range(16)), name, thread_safe=True), progress=False).cached == 16


_RANK = """
    import pathlib, sys, threading, onecopy, support
    class Slow(support.Logged):
        def __getitem__(self, index):
            if threading.current_thread().name == "held":  # An attribute would be a changed setting.
                threading.current_thread().name = "free"
                print("loading", flush=True), sys.stdin.readline()
            return super().__getitem__(index)
    dataset = onecopy.cache(Slow(pathlib.Path(sys.argv[1])), sys.argv[2])
    threading.current_thread().name = "held"
    print(onecopy.warm(dataset, workers=0).cached, flush=True)
"""


@pytest.mark.parametrize("killed", [False, True])
def test_ranks_split_the_work_and_cover_for_one_that_dies(source, name, tmp_path, killed, monkeypatch):
    monkeypatch.setenv("ONECOPY_JOB", name)
    with ExitStack() as stack:
        ranks = [stack.enter_context(start(_RANK, tmp_path, name, stderr=subprocess.PIPE)) for _ in range(2)]
        assert [rank.stdout.readline() for rank in ranks] == ["loading\n"] * 2
        source.take_loads()
        if killed:
            ranks.pop().kill()
        for rank in ranks:
            print(file=rank.stdin, flush=True)
        outputs = [rank.communicate() for rank in ranks]
    assert {out for out, _ in outputs} == {"24\n"}
    assert source.take_loads() == dict.fromkeys(range(24), 1)
    if not killed:
        assert len(source.pids) == 2
        assert sorted("24 of 24 samples cached" in errors for _, errors in outputs) == [False, True]


def test_a_background_fill_returns_at_once(name):
    go = threading.Event()

    class Waits(Values):
        def __getitem__(self, index):
            assert threading.current_thread() is threading.main_thread() or go.wait(60)
            return index

    dataset = cache(Waits(range(10)), name, thread_safe=True)
    fill = warm(dataset, background=True, progress=False)
    assert dataset[2] == 2 and fill.wait(0) is None
    go.set()
    assert fill.wait().cached == 10


def test_a_background_fill_reports_its_error(source, name):
    source.fail(4)
    with pytest.warns(OnecopyWarning, match="background fill"), pytest.raises(SampleError, match="sample 4"):
        warm(cache(source, name), workers=1, background=True, progress=False).wait()


@pytest.mark.parametrize("thread_safe", [False, True])
def test_failures_raise_or_are_counted_and_heal(source, name, thread_safe):
    source.fail(4, 9)
    with pytest.raises(SampleError, match="the mount is away"):
        warm(cache(source, name, thread_safe=thread_safe), workers=2, progress=False)
    dataset = cache(source, name, on_error="substitute", thread_safe=thread_safe)
    with pytest.warns(OnecopyWarning, match="the mount is away"):
        result = warm(dataset, workers=2, progress=False)
    assert (result.cached, result.failed) == (22, 2)
    source.fail()
    assert warm(dataset, workers=2, progress=False).cached == 24


@pytest.mark.filterwarnings("ignore")
def test_a_broken_source_stops_the_fill(source, name):
    source.fail(*range(24))
    with pytest.raises(SampleError, match="in a row"):
        warm(cache(source, name, on_error="substitute"), workers=2, progress=False)


@pytest.mark.parametrize("thread_safe", [False, True])
def test_it_stops_when_the_cache_is_full(tmp_path, name, thread_safe):
    source = Logged(tmp_path, 400)
    dataset = cache(source, name, max_bytes=30_000, thread_safe=thread_safe)
    with pytest.warns(OnecopyWarning, match="is full"):
        assert warm(dataset, workers=2, progress=False).cached == 5
    assert len(source.take_loads()) < 60


def test_a_killed_worker_is_an_error(name):
    parent = os.getpid()

    class Dies(Values):
        def __getitem__(self, index):
            return index if os.getpid() == parent else os.kill(os.getpid(), 9)

    with pytest.raises(SampleError, match="killed"):
        warm(cache(Dies(range(10)), name), workers=1, progress=False)


class Seeking:
    """Reads one open file in two steps, between which any other process that shares it would seek."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.file.seek(index)
        time.sleep(0.002)
        return self.file.read(1)[0]


@pytest.mark.parametrize("by", ["warm", "Loader"])
def test_forked_workers_do_not_move_each_others_place_in_an_open_file(tmp_path, name, by):
    (tmp_path / "pack").write_bytes(bytes(range(64)))
    with open(tmp_path / "pack", "rb", buffering=0) as file:
        dataset = cache(Seeking(file), name)
        if by == "warm":
            warm(dataset, workers=4, progress=False)
        assert torch.cat(list(Loader(dataset, 4, num_workers=4))).tolist() == list(range(64))


@pytest.mark.parametrize("bank", ["of the instance", "global"])
def test_a_file_that_a_probe_opened_is_not_shared_by_stock_workers(tmp_path, name, bank):
    (tmp_path / "pack").write_bytes(bytes(range(64)))
    shared = {}

    class Lazy(Seeking):
        def __getitem__(self, index):
            handles = shared if bank == "global" else self.handles
            if not handles:
                handles["pack"] = stack.enter_context(open(tmp_path / "pack", "rb", buffering=0))  # noqa: SIM115
            return Seeking(handles["pack"])[index]

    source = Lazy(None)
    source.handles = {}
    with ExitStack() as stack:
        dataset = cache(source, name)
        assert source.handles == {}
        assert torch.cat(list(DataLoader(dataset, 4, num_workers=2))).tolist() == list(range(64))


def test_a_source_that_cannot_reach_spawned_workers_names_the_way_out(name):
    class Local(Values):
        pass

    with pytest.raises(OnecopyError, match="by spawn.*cannot be pickled.*top of a module"):
        list(Loader(cache(Local(range(9)), name), num_workers=1, multiprocessing_context="spawn"))


def test_what_loads_in_flight_change_is_not_taken_for_an_edit(tmp_path, name):
    class Gauged(Logged):
        def __getitem__(self, index):
            with lock:
                self.in_flight += 1
            time.sleep(0.005)
            with lock:
                self.in_flight -= 1
            return super().__getitem__(index)

    source, lock = Gauged(tmp_path), threading.Lock()
    source.in_flight = 0
    dataset = cache(source, name, thread_safe=True)
    source.take_loads()
    warm(dataset, progress=False)
    assert source.take_loads() == dict.fromkeys(range(24), 1)


def test_a_file_that_vanishes_is_named(folder):
    dataset = ImageFolder(folder)
    os.remove(dataset.samples[3][0])
    with pytest.raises(SampleError, match="009.jpg.*No such file"):
        warm(dataset, progress=False)


def _resident_pages(path):
    output = subprocess.run(["fincore", "-nb", "-o", "PAGES", path], capture_output=True, check=True).stdout
    return int(output)


def test_files_leave_the_page_cache_and_are_read_in_disk_order(folder):
    if mount_of(str(folder)).kind not in ("ext4", "xfs", "btrfs") or not shutil.which("fincore"):
        pytest.skip("needs fincore, and a temporary folder on a disk")
    os.sync()
    dataset = ImageFolder(folder)
    paths = [path for path, _ in dataset.samples]
    blocks = [_position(paths[slot])[1] for slot in LocalFolder("").read_order(paths)]
    assert blocks == sorted(set(blocks))
    assert sum(map(_resident_pages, paths)) > 0
    warm(dataset, progress=False)
    assert sum(map(_resident_pages, paths)) == 0


def test_the_first_call_leaves_pythons_generator_alone(name):
    code = f"""import random, onecopy
dataset = onecopy.cache(list(range(9)), {name!r})
before = random.getstate()
onecopy.warm(dataset, workers=2)
print(random.getstate() == before)"""
    assert run("-c", code) == "True\n"


@pytest.mark.parametrize(("thread_safe", "workers"), [(False, 0), (False, 2), (True, 2)])
def test_a_source_that_may_draw_does_not_move_the_callers_generators(name, thread_safe, workers):
    class Draws(Values):
        def __getitem__(self, index):
            return random.random() + float(torch.rand(()))

    dataset = cache(Draws(range(9)), name, allow_random=True, thread_safe=thread_safe)
    before = random.getstate(), torch.get_rng_state().tolist()
    assert warm(dataset, workers=workers, progress=False).cached == 9
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_many_leaves_share_one_set_of_workers(tmp_path, name):
    sources = [Logged(tmp_path, length) for length in range(10, 30)]
    dataset = cache(ConcatDataset(sources), name)
    sources[0].take_loads()
    assert warm(dataset, workers=2, progress=False).cached == len(dataset)
    assert sum(sources[0].take_loads().values()) == len(dataset) and len(sources[0].pids) <= 2


def test_large_samples_are_loaded_few_at_a_time(name, monkeypatch):
    monkeypatch.setattr("onecopy.fill.window.spare_ram_bytes", lambda share: 600 << 20)
    threads = set()

    class Notes(Values):
        def __getitem__(self, index):
            threads.add(threading.get_ident())
            time.sleep(0.002)
            return index

    dataset = cache(Notes(range(64)), name, thread_safe=True)
    threads.clear()
    assert warm(dataset, progress=False).cached == 64 and len(threads) <= 2


def test_a_long_list_stores_its_first_samples_before_it_orders_the_rest(folder, monkeypatch):
    dataset, ordered = ImageList([("class0/000.jpg", 0)] + [("gone.jpg", 0)] * 100_000, folder), []
    order = LocalFolder.read_order
    monkeypatch.setattr(LocalFolder, "read_order", lambda *a: ordered.append(len(a[1])) or order(*a))
    with pytest.raises(SampleError, match="gone.jpg"):
        warm(dataset, workers=1, progress=False)
    assert ordered == [256]
