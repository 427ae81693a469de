"""What loads take on their way, and caches whose room comes and goes."""

import multiprocessing
import threading
from contextlib import closing

import numpy as np
import pytest
from support import Values

from onecopy import cache, warm
from onecopy.fill.window import Window
from onecopy.memory.budget import reserved_bytes
from onecopy.memory.stores.records import RecordStore

HUNGRY_BYTES = 200 << 20


def test_a_load_counts_by_what_it_takes_on_its_way(monkeypatch):
    monkeypatch.setattr("onecopy.fill.window.spare_ram_bytes", lambda share: 450 << 20)
    monkeypatch.setattr("onecopy.fill.window._UNFORESEEN_BYTES", 10 << 20)
    with closing(Window(32)) as window:
        window.note(100)
        assert window.loads_allowed() == 32
        with window.loading():
            held, pause = np.ones(HUNGRY_BYTES, np.uint8), threading.Event()
            while window.loads_allowed() > 2:
                pause.wait(0.01)
            del held
        assert window.loads_allowed() == 2 and reserved_bytes() > HUNGRY_BYTES / 2
        for _ in range(500):
            window.note(100)
        assert window.loads_allowed() == 32


def test_the_first_load_runs_alone_where_ram_is_scarce(monkeypatch):
    monkeypatch.setattr("onecopy.fill.window.spare_ram_bytes", lambda share: 4 << 30)
    monkeypatch.setattr("onecopy.fill.window._ALONE_SECONDS", 600)
    with closing(Window(32)) as window:
        assert window.loads_allowed() == 1
        window.note(100)
        assert window.loads_allowed() == 16


@pytest.mark.skipif(multiprocessing.get_context().get_start_method() != "fork", reason="needs fork")
def test_workers_report_what_their_loads_take(name, monkeypatch):
    class Hungry(Values):
        def __getitem__(self, index):
            return np.ones(HUNGRY_BYTES if index == 11 else 1, np.uint8)[:1].copy()

    dataset, peaks = cache(Hungry(range(100)), name), []
    monkeypatch.setattr(Window, "note_peak", lambda _, nbytes: peaks.append(nbytes))
    warm(dataset, workers=1, progress=False)
    assert sum(peak > HUNGRY_BYTES / 2 for peak in peaks) == 1


def test_warm_ends_although_stored_samples_keep_vanishing(name, monkeypatch):
    dataset = cache(Values(range(50)), name, thread_safe=True)
    put = RecordStore.put

    def put_and_lose_one(store, slot, parts):
        put(store, slot, parts)
        store.mark_failed(0, discard=True)

    monkeypatch.setattr(RecordStore, "put", put_and_lose_one)
    assert warm(dataset, progress=False).cached == 49
