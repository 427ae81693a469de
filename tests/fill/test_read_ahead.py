import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

from onecopy.fill.read_ahead import ReadAhead
from onecopy.fill.runners import taking_from
from onecopy.fill.window import Window, bytes_held


def test_a_slow_read_holds_up_no_later_one():
    go = threading.Event()

    def read(key):
        assert key != 1 or go.wait(60)
        return bytes(key)

    with closing(ReadAhead(read, 4, Window(8))) as ahead:
        results = ahead.as_completed(taking_from(iter(range(50))))
        early = dict(next(results) for _ in range(49))
        go.set()
        assert early == {key: bytes(key) for key in range(50) if key != 1}
        assert list(results) == [(1, bytes(1))]


def test_large_files_after_small_ones_stay_within_the_window():
    held, peaks, lock = set(), [], threading.Lock()

    def read(key):
        with lock:
            held.update([key] * (key >= 40))
            peaks.append(len(held))

    window = Window(32, most_bytes=2_500_000, copies=1)
    with closing(ReadAhead(read, 16, window, lambda key: 1_000_000 if key >= 40 else 10)) as ahead:
        for key, _ in ahead.as_completed(taking_from(iter(range(100)))):
            with lock:
                held.discard(key)
    assert len(peaks) == 100 and max(peaks) <= 3  # Two fit, and one has been taken.


def test_a_read_that_has_not_begun_is_done_by_its_taker():
    go = threading.Event()

    def read(key):
        assert key or go.wait(60)
        return threading.current_thread()

    with closing(ReadAhead(read, 4, Window(1))) as ahead:
        ahead.start(range(3))
        assert ahead.take(2) is threading.current_thread()
        go.set()
        assert ahead.take(0) is not threading.current_thread()


def test_an_error_comes_to_whoever_takes_its_key():
    with closing(ReadAhead(lambda key: 1 / key, 2, Window(4))) as ahead:
        ahead.start([0, 1])
        assert ahead.take(1) == 1
        with pytest.raises(ZeroDivisionError):
            ahead.take(0)


def test_bytes_are_found_in_containers_and_objects_and_count_once():
    class Holder:
        def __init__(self):
            self.me, self.images = self, torch.zeros(100)

    array = np.zeros(10)
    value = ([b"12345", memoryview(b"123")], {"a": array, "b": array}, Holder(), Image.new("RGB", (5, 2)), 7)
    assert bytes_held(value) == 1 + 5 + 3 + 80 + 400 + 40


def test_whole_loads_are_left_room_for_a_surprise_and_forgotten_ones_never_begin(monkeypatch):
    monkeypatch.setattr("onecopy.fill.window.spare_ram_bytes", lambda share: 600 << 20)
    begun, go, two = [], threading.Event(), threading.Barrier(3, timeout=60)

    def read(key):
        if key:
            begun.append(key)
            two.wait()
            assert go.wait(60)
        return b"small"

    with closing(ReadAhead(read, 16, Window(64))) as ahead:
        ahead.take(0)
        ahead.start(range(1, 40))
        two.wait()
        ahead.forget(range(40))
        go.set()
    assert len(begun) == 2
