"""Which sources share a cache, and what probing them leaves behind."""

import argparse
import os
import signal
import threading
import tracemalloc
from functools import partial

import h5py
import lmdb
import numpy as np
import pandas as pd
import pytest
from support import Photos, Values, run
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info
from torchvision import transforms

from onecopy import OnecopyWarning, cache, share, stats
from onecopy.results.cached.probing import Prober

shared = partial(cache, version=1)  # Only the key then keeps two calls apart.


class Patient:
    """It loads only where `open_files` has run, so every probe fails."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.file["scan"][index]


def open_files(_):
    for patient in get_worker_info().dataset.datasets:
        patient.file = h5py.File(patient.path)


def test_sources_that_no_probe_can_load_are_told_apart_by_their_files(tmp_path, name):
    for number in range(4):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["scan"] = np.full(4, number)
    splits = [(0, 1), (2, 3), (3, 0)]
    folds = [shared(ConcatDataset([Patient(tmp_path / f"{n}.h5") for n in each]), name) for each in splits]
    for fold, numbers in zip(folds[:2], splits):
        batches = DataLoader(fold, 4, num_workers=1, worker_init_fn=open_files)
        assert tuple(batch[0].item() for batch in batches) == numbers
    with pytest.warns(OnecopyWarning, match="unchecked"):
        assert stats(folds[2]).cached == 8 and (folds[2][0], folds[2][4]) == (3, 0)


ROWS = """
LIMIT = {limit}
def helper(index):
    return -1 if index == {helper} else index
class Rows:
    def __init__(self): self.special = {attribute}
    def __len__(self): return 320
    def __getitem__(self, index):
        return -1 if index in ({constant}, LIMIT, self.special) else helper(index)
"""


@pytest.mark.parametrize("edit", ["limit", "helper", "attribute", "constant"])
def test_an_edit_that_no_probe_meets_gets_a_cache_of_its_own(edit, name):
    def define(**edits):
        names = {"__name__": "notebook"}
        exec(ROWS.format(**dict.fromkeys(["limit", "helper", "attribute", "constant"], 999) | edits), names)
        return shared(names["Rows"](), name)

    first = define()
    assert first[3] == 3 and stats(define()).cached == 1
    assert define(**{edit: 3})[3] == -1


class Annotated:
    """Its annotations have another length than it has, as a table of boxes does."""

    def __init__(self, annotations):
        self.annotations = annotations

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return int(getattr(self.annotations, "values", self.annotations)[index])


@pytest.mark.parametrize("length", [50, 6000])
@pytest.mark.parametrize(
    "kind", [list, np.array, pd.Series, lambda rows: np.array(rows, str), lambda rows: share(list(rows))]
)
def test_a_table_of_any_length_counts_in_full(kind, length, name):
    first, same, other = (shared(Annotated(kind([0, 0, label] + [0] * length)), name) for label in (1, 1, 2))
    assert (first[2], stats(same).cached, other[2]) == (1, 1, 2)


class Options:
    def __init__(self, **options):
        vars(self).update(options)


def special_of(options):
    return options.special


@pytest.mark.parametrize("kind", [Options, argparse.Namespace])
def test_settings_count_that_are_read_under_another_name(kind, name):
    class Rows(Values):
        def __getitem__(self, index):
            return index in (special_of(self.options), getattr(self, "extra", None))

    def cached(special, extra, gpu):
        source = Rows(range(40))
        source.options, source.extra = kind(special=special, gpu=gpu), extra
        return shared(source, name)

    first = cached(1, 1, gpu=0)
    assert not first[2] and stats(cached(1, 1, gpu=1)).cached == 1
    assert cached(2, 1, gpu=0)[2] and cached(1, 2, gpu=0)[2]


class Files:
    def __init__(self, root):
        self.root, self.reads = root, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        with open(f"{self.root}/{index}") as file:
            return file.read()


@pytest.fixture
def versions(tmp_path, monkeypatch):
    """Two folders that differ in one file, which no probe meets."""
    for version in ("v1", "v2"):
        (tmp_path / version / "data").mkdir(parents=True)
        for index in range(40):
            (tmp_path / version / "data" / str(index)).write_text(version if index == 2 else "same")
    monkeypatch.chdir(tmp_path)


def test_folders_count_and_ranks_logs_and_counters_do_not(versions, tmp_path, name):
    sources = [Files("v1/data"), Files(tmp_path / "v1" / "data"), Files("v2/data")]
    for rank, source in enumerate(sources):
        source.rank, source.reads, source.log_file = rank, rank, tmp_path / f"{rank}.txt"
        source.log_file.write_text("x" * rank)
    first, same, other = (shared(source, name) for source in sources)
    assert (first[2], stats(same).cached, other[2]) == ("v1", 1, "v2")


@pytest.mark.parametrize("change", ["link", "directory"])
def test_a_path_that_leads_elsewhere_stores_nothing_under_the_old_key(change, versions, tmp_path, name):
    os.symlink("v1", "current")
    os.chdir("." if change == "link" else "v1")
    dataset = shared(Files("current/data" if change == "link" else "data"), name)
    dataset[1]
    os.remove(tmp_path / "current")
    os.symlink("v2", tmp_path / "current")
    os.chdir(tmp_path if change == "link" else tmp_path / "v2")
    later = shared(Files(tmp_path / "v1" / "data"), name)
    assert dataset[2] == dataset[2] == "v2"
    assert (stats(later).cached, later[2]) == (1, "v1")


def test_another_working_directory_is_harmless_to_absolute_paths(versions, tmp_path, name):
    dataset = shared(Files(tmp_path / "v1" / "data"), name)
    os.chdir("v2")
    assert (dataset[2], dataset[2], stats(dataset).cached) == ("v1", "v1", 1)


def test_probes_leave_no_thread_and_no_open_database(tmp_path, name):
    class Records(Photos):
        database = None

        def __getitem__(self, index):
            if self.database is None:
                self.database = lmdb.open(str(tmp_path), readonly=True, lock=False)
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            return super().__getitem__(index)

    lmdb.open(str(tmp_path)).close()
    threads = threading.active_count()
    dataset = cache(source := Records(transforms.RandomCrop(8)), name)
    assert source.database is None and threading.active_count() == threads
    assert dataset[1][0].size == (8, 8) and stats(dataset).cached == 1


def test_a_source_that_works_only_in_this_process_is_probed_here(name):
    class Local(Values):
        def __getitem__(self, index):
            assert os.getpid() == self.pid
            return np.random.rand()

    source = Local(range(3))
    source.pid = os.getpid()
    with pytest.raises(ValueError, match="draws from numpy"):
        cache(source, name)


def test_a_probe_that_crashes_is_reported(name):
    class Crashes(Values):
        def __getitem__(self, index):
            return index or os.kill(os.getpid(), signal.SIGKILL)

    with pytest.warns(OnecopyWarning, match="SIGKILL"):
        assert cache(Crashes(range(3)), name)[1] == 1


def test_video_decodes_in_forked_workers(tmp_path):
    program = """if True:
        import multiprocessing, av, numpy as np, onecopy, torch
        def write():
            with av.open("a.mp4", "w") as file:
                stream = file.add_stream("mpeg4", 10, width=320, height=240)
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((240, 320, 3), "u1"))))
                file.mux(stream.encode())
        class Clips:
            def __len__(self): return 8
            def __getitem__(self, index):
                with av.open("a.mp4") as file:
                    return next(file.decode(video=0)).to_ndarray(format="rgb24")
        multiprocessing.set_start_method("fork")
        writer = multiprocessing.Process(target=write); writer.start(); writer.join()
        print(len(list(torch.utils.data.DataLoader(onecopy.cache(Clips(), "v"), num_workers=1, timeout=60))))
    """
    assert run("-c", program, cwd=tmp_path) == "8\n"


@pytest.mark.parametrize("transform", [None, lambda array: array[np.random.randint(9) :]])
def test_probing_holds_few_samples_at_a_time(transform):
    class Large(Photos):
        def __getitem__(self, index):
            array = np.full(4_000_000, index, np.uint8)
            return self.transform(array) if self.transform else array

    tracemalloc.start()
    try:
        assert all(Prober(Large(transform), 12, None, allow_random=False).run().digests)
        assert tracemalloc.get_traced_memory()[1] < 7 * 4_000_000
    finally:
        tracemalloc.stop()
