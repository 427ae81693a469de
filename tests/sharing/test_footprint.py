"""Sharing makes no private copy of a large value, and stores the memory under a view once."""

import copy
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import onecopy
from onecopy import share

SERIES = np.arange(20_000.0)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sliding_window_view(SERIES, 50),
        lambda: sliding_window_view(SERIES[::-1], 50)[5:, :-1],
        lambda: np.broadcast_to(SERIES[::2], (30, 10_000)),
        lambda: np.broadcast_to(SERIES.astype("M8[s]"), (30, 20_000)).T,
        lambda: torch.tensor(SERIES).unfold(0, 50, 1)[7:, :-1],
        lambda: torch.tensor(SERIES).bfloat16().expand(30, -1).T,
        lambda: torch.tensor(SERIES * 1j).cfloat().conj().unfold(0, 50, 2),
        lambda: torch.tensor(SERIES).view(10, 20, 100).permute(2, 0, 1),
    ],
)
@pytest.mark.parametrize(
    "route",
    [
        lambda make: share(make()),
        lambda make: share([make(), "text"])[0],
        lambda make: onecopy.once(make)(),
    ],
    ids=["alone", "in a list", "once"],
)
def test_a_view_takes_no_more_than_its_base(make, route):
    view, shared = make(), route(make)
    if view.nbytes > SERIES.nbytes:
        assert shared._blob.nbytes < SERIES.nbytes + 2000
    for equal in (shared, pickle.loads(ForkingPickler.dumps(shared)), copy.deepcopy(shared)):
        assert equal.shape == view.shape and (equal == view).all()


def test_views_of_one_memory_are_told_apart():
    narrow, wide = (share(sliding_window_view(SERIES, width)) for width in (2, 3))
    assert (narrow[1].tolist(), wide[1].tolist()) == ([1, 2], [1, 2, 3])


def test_a_saved_view_is_as_small_as_its_base():
    assert len(pickle.dumps(share(torch.tensor(SERIES).unfold(0, 50, 1)))) < SERIES.nbytes + 2000


@pytest.mark.parametrize("series", [SERIES, torch.tensor(SERIES)])
def test_a_list_of_overlapping_windows_is_left_alone(series):
    windows = [(series[i : i + 4000], i) for i in range(1000)]
    assert share(SimpleNamespace(windows=windows)).windows is windows


PEAK = """
import numpy as np, onecopy, pandas as pd, pyarrow as pa, torch

def private_kb(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(name))

def peak_kb(wrap, value):
    open("/proc/self/clear_refs", "w").write("5")
    before = private_kb("VmHWM")
    shared = wrap(value)
    return private_kb("VmHWM") - before

def once(value):
    holder = iter([value])
    return onecopy.once(lambda: next(holder))()

grid = np.ones((2, 4000, 2000))
onecopy.share(pd.DataFrame({"a": ["b"]})), onecopy.share(torch.ones(2)), once(1)
for name, wrap, value in [
    ("permuted", onecopy.share, torch.from_numpy(grid).permute(0, 2, 1)),
    ("cut", onecopy.share, grid[:, :, :-1]),
    ("windows", onecopy.share, torch.ones(100_000).unfold(0, 512, 1)),
    ("rows", onecopy.share, [grid, "text"]),
    ("frame", onecopy.share, pd.DataFrame(grid.reshape(-1, 4)[:, :3], copy=False)),
    ("dates", onecopy.share, pd.Series(grid.reshape(-1).view("M8[ns]"), copy=False)),
    ("table", once, pa.table({"x": grid.reshape(-1)})),
]:
    assert (kb := peak_kb(wrap, value)) < grid.nbytes / 2 / 1024, (name, kb)
"""


def test_sharing_makes_no_whole_private_copy():
    subprocess.run([sys.executable, "-W", "ignore", "-c", PEAK], check=True)


def test_once_gives_an_arrow_table_from_shared_memory():
    import pyarrow as pa

    def build():
        return pa.table({"x": np.arange(9000), "path": list(map(str, range(9000)))})

    wanted, before = build(), pa.total_allocated_bytes()
    table = onecopy.once(build)()
    assert table.equals(wanted) and pa.total_allocated_bytes() == before
