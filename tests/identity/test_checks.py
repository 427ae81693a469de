"""Hits that are loaded again: how often, what a difference does, and that a check leaves no trace."""

import os
import random
import sqlite3
import threading
import time
import warnings
from contextlib import closing, contextmanager

import cv2
import numpy as np
import pytest
import torch
from support.faults import forked, own_files
from support.stores import new_identity
from torch.utils.data import DataLoader

from onecopy import OnecopyWarning
from onecopy.identity import checks, passes
from onecopy.identity.checks import Checks
from onecopy.memory import codec
from onecopy.memory.segments.header import State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning", "ignore:.*starts afresh")


class Cached:
    """The least that a cache does with its checks. Each load, in any process, adds a byte to a file."""

    def __init__(self, load, folder, **options):
        self.load, self.log, self.checks = load, folder / "loads", Checks(**options)
        self.store = RecordStore.open(new_identity(slots=8), Placement())
        self.log.touch()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        store, read, load = self.store, lambda: self.read(index), lambda: self.logged(index)
        if store.has(index) and (
            not self.checks.is_due(0)
            or self.checks.confirm("it", read, load, store.state, store.drop, store.segment.identity)
        ):
            return read()
        with self.checks.loading(store.state):
            sample = load()
        store.put(index, codec.encode(sample))
        return sample

    def read(self, index):
        return codec.decode(self.store.read(index))

    def logged(self, index):
        with self.log.open("ab") as log:
            log.write(b".")
        return self.load(index)

    def take_loads(self):
        loads = self.log.stat().st_size
        self.log.write_bytes(b"")
        return loads

    def next_pass(self):
        with passes.starting(self):
            return [self[index] for index in range(8)]


@contextmanager
def one_warning(text):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OnecopyWarning)
        yield
    assert [text in str(each.message) for each in caught] == [True], [each.message for each in caught]


@pytest.fixture(params=["on a thread", "in a child"])
def filled(request, tmp_path):
    def make(load):
        cached = Cached(load, tmp_path)
        cached.next_pass(), cached.take_loads()
        cached.store.state[State.UNTIDY] = request.param == "in a child"
        return cached

    return make


@pytest.mark.parametrize("workers, persistent", [(0, False), (2, False), (2, True)])
def test_the_first_hit_of_each_process_and_pass_is_loaded_again(workers, persistent, tmp_path):
    cached = Cached(abs, tmp_path)
    loader = DataLoader(cached, batch_size=None, num_workers=workers, persistent_workers=persistent)
    for loads in 8, max(1, workers), max(1, workers):
        assert list(loader) == list(range(8)) and cached.take_loads() == loads


@pytest.mark.parametrize("load_seconds, hit_seconds", [(0.0, 0.001), (0.5, 0.001)])
def test_later_checks_take_a_thousandth_of_the_hits_and_a_hundredth_of_the_time(
    load_seconds, hit_seconds, tmp_path, monkeypatch
):
    clock = [0.0]

    def load(index):
        clock[0] += load_seconds
        return index

    monkeypatch.setattr(checks, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    cached = Cached(load, tmp_path)
    cached.next_pass(), cached[0], cached.take_loads()
    for _ in range(60_000):
        clock[0] += hit_seconds
        cached[0]
    assert cached.take_loads() == (1 if load_seconds else 60)


def test_checks_that_are_off_load_nothing(tmp_path):
    cached = Cached(lambda index: random.random(), tmp_path, are_on=False)
    assert cached.next_pass() == cached.next_pass() and cached.take_loads() == 8


def test_a_difference_drops_the_samples_and_a_second_ends_the_storing(filled):
    hidden = [0]
    cached = filled(lambda index: index + hidden[0])
    for hidden[0], text, stored in (10, "are dropped", 8), (20, "second time", 0):
        with one_warning(text):
            assert cached.next_pass() == cached.next_pass() == [index + hidden[0] for index in range(8)]
        assert cached.store.count() == (stored, 0)
    hidden[0] = 30
    assert cached[3] == 33


def test_workers_that_meet_one_difference_count_it_once(filled):
    hidden = [0]
    cached = filled(lambda index: index + hidden[0])
    hidden[0] = 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert list(DataLoader(cached, batch_size=None, num_workers=4)) == list(range(10, 18))
    assert cached.store.state[State.DROPS] == 1


def test_a_draw_of_opencv_is_noticed_although_each_thread_starts_alike(filled):
    cv2.setRNGSeed(0)  # the state of a new thread
    cached = filled(lambda index: cv2.randu(np.zeros(4), 0, 1))
    with one_warning("differs"):
        cached.next_pass()


@pytest.mark.parametrize("fault, text", [("raise", "mount is away"), ("exit", "Exit"), ("hang", "hung")])
def test_a_check_that_cannot_load_serves_the_sample_and_says_why_once(fault, text, filled, monkeypatch):
    is_broken, over = [], threading.Event()

    def load(index):
        if is_broken and fault == "hang":
            time.sleep(30) if threading.current_thread() is threading.main_thread() else over.wait(30)
        elif is_broken:
            raise OSError("the mount is away") if fault == "raise" else SystemExit
        return index

    cached = filled(load)
    is_broken.append(True)
    monkeypatch.setattr(checks, "PATIENCE_SECONDS", 0.2 if fault == "hang" else 60)
    with one_warning(text):
        assert cached.next_pass() == cached.next_pass() == list(range(8))
    over.set()


def test_a_check_moves_no_global_generator(filled):
    def seed(number):
        random.seed(number), np.random.seed(number), torch.manual_seed(number)

    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    cached = filled(lambda index: seed(index) or draw())
    seed(99), cached.next_pass()
    after_check = draw()
    assert cached.take_loads() == 1 and after_check == (seed(99) or draw())


def test_a_load_that_needs_its_callers_mode_is_no_difference(filled):
    weight = torch.ones(1, requires_grad=True)
    with torch.no_grad():
        cached = filled(lambda index: (weight * index).requires_grad)
        assert cached.next_pass() == [False] * 8


def open_h5py(path, write):
    file = pytest.importorskip("h5py").File(path, "w" if write else "r")
    if write:
        file["x"] = np.arange(8)
    return file, lambda index: int(file["x"][index])


def open_lmdb(path, write):
    database = pytest.importorskip("lmdb").open(str(path))
    with database.begin(write=write) as change:
        for index in range(8 * write):
            change.put(b"%d" % index, b"%d" % index)
    return database, lambda index: int(database.begin().get(b"%d" % index))


def open_sqlite(path, write):
    database = sqlite3.connect(path)
    if write:
        database.executescript("create table t(x); insert into t values (0)")
    return database, lambda index: database.execute("select x + ? from t", [index]).fetchone()[0]


def open_av(path, write):
    av = pytest.importorskip("av")
    video = av.open(str(path), "w" if write else "r", format="avi")
    if write:
        stream = video.add_stream("mpeg4", rate=1, width=16, height=16)
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
        video.mux([*stream.encode(frame), *stream.encode()])
    else:
        video.streams.video[0].thread_type = "AUTO"
    return video, lambda index: video.seek(0) or next(video.decode(video=0)).width - 16 + index


@pytest.mark.parametrize("opener", [open_h5py, open_lmdb, open_sqlite, open_av])
@pytest.mark.parametrize("is_from_earlier_run", [False, True])
def test_a_check_leaves_nothing_open_for_later_workers(opener, is_from_earlier_run, tmp_path):
    handle = []

    def load(index):
        if not handle:
            handle.extend(opener(tmp_path / "data", False))
        return handle[1](index)

    def traces():
        files = [link for link, file in own_files().items() if file.startswith(str(tmp_path))]
        return files, os.listdir("/proc/self/task")

    def run():
        with closing(opener(tmp_path / "data", True)[0]):
            cached = Cached(load, tmp_path)
        loader = DataLoader(cached, batch_size=None, num_workers=1)
        assert forked(cached.next_pass) == list(range(8))
        if is_from_earlier_run:
            cached.store.state[State.UNTIDY] = cached.store.state[State.LOAD_MS] = 0
        before = traces()
        assert cached.next_pass() == cached.next_pass() == list(range(8)) and cached.take_loads() == 10
        assert not handle and traces() == before
        assert list(loader) == list(range(8))

    forked(run)
