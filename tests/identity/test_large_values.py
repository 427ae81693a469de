"""Hashing a value, and noticing that it changes, takes little memory and time, whatever its size."""

import pickle
import re
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support import ROOT, release
from support.large_values import LARGE, columns

import onecopy
from onecopy.identity.arguments import plain
from onecopy.identity.contents import contents_of
from onecopy.identity.hashing import fingerprint
from onecopy.identity.places import Place
from onecopy.identity.values import WatchedValue

NBYTES = 64_000_000


@pytest.fixture(scope="module")
def in_child():
    with release.fork_server(ROOT / "src") as call:
        yield call


def peak_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(use, name):
    use(LARGE[name](NBYTES // 50))  # Imports are not counted.
    value = LARGE[name](NBYTES)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak_bytes()
    use(value)
    return peak_bytes() - before


def hash_in_every_way(value):
    fingerprint(value)
    watched = WatchedValue(Place("self.rows", value, None, (0, None)), contents_of)
    assert watched.is_intact(value) and not watched.contents.opaque
    for read_row in watched.rows:
        with suppress(KeyError, TypeError):
            read_row(0)
    if not hasattr(value, "iloc") and getattr(value, "dtype", None) != "string":  # Their text may name files.
        assert len(pickle.dumps(plain(value, [], []))) < NBYTES // 10 or type(value) is list


@pytest.mark.parametrize("name", LARGE)
def test_hashing_copies_no_value_whole(name, in_child, tmp_path):
    if name == "polars":
        pytest.importorskip("polars")
    assert in_child(tmp_path, growth, hash_in_every_way, name) < NBYTES // 2


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def cache_and_memoize(rows):
    warnings.filterwarnings("ignore", ".*windows that overlap")
    onecopy.cache(Rows(rows), "train")[0]
    onecopy.memoize(Rows(rows).__getitem__)(0)
    assert onecopy.once(len)(rows) == len(rows)


@pytest.mark.parametrize("name", ["unfolded tensor", "Hugging Face"])
def test_cache_memoize_and_once_copy_no_table(name, in_child, tmp_path):
    assert in_child(tmp_path, growth, cache_and_memoize, name) < NBYTES // 2


def numbered_texts(nbytes):
    numbers = pa.array(np.arange(nbytes // 400) + 10**17)
    return pd.Series(pd.arrays.ArrowStringArray(numbers.cast(pa.large_string())))


def growth_in_once():
    LARGE["numbered texts"] = numbered_texts
    return growth(lambda table: onecopy.once(len)(table), "numbered texts")


def test_once_keeps_only_those_texts_of_a_table_that_name_files(in_child, tmp_path):
    assert in_child(tmp_path, growth_in_once) < NBYTES // 2


HUGE = {  # Each would take hours to read element by element.
    "expand": lambda series: torch.from_numpy(series).expand(10**8, -1),
    "unfold": lambda series: torch.from_numpy(series).unfold(0, 10**6, 1),
    "unfold twice": lambda series: (
        torch.from_numpy(series).view(2000, -1).unfold(0, 999, 1).unfold(1, 500, 1)
    ),
    "broadcast": lambda series: np.broadcast_to(series[::-1], (10**8, len(series))),
    "windows": lambda series: sliding_window_view(series, 10**6)[::-1],
    "dilated windows": lambda series: as_strided(series, (400_000, 400_001), (12, 8)),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_huge_view_counts_by_the_elements_that_it_repeats(name):
    series = np.arange(2_000_000, dtype=np.float32)
    view, equal = HUGE[name](series), HUGE[name](series.copy())
    digests = [fingerprint(view)]
    assert digests == [fingerprint(equal)]
    for position in (0, 777_777, 1_999_997):
        series[position] = -1
        digests.append(fingerprint(view))
    assert len({*digests, fingerprint(view[1:]), fingerprint(view.swapaxes(0, 1))}) == 6


def test_a_huge_view_ignores_what_lies_between_its_elements():
    table = torch.zeros(10**6, 3)
    before = fingerprint(windows := table[:, 0].unfold(0, 10**5, 1))
    table[:, 1:] = 1
    assert fingerprint(windows) == before


def test_a_cache_over_a_huge_view_follows_an_edit():
    series = torch.arange(2_000_000.0)
    source = Rows(series.unfold(0, 10_000, 1))
    cached, read = onecopy.cache(source, "train"), onecopy.memoize(source.__getitem__)
    assert cached[5][0] == read(5)[0] == 5
    series[5] = -1
    assert cached[5][0] == read(5)[0] == -1


@pytest.mark.parametrize("name", ["masked array", "record array", "Python's array", "read-only Arrow table"])
def test_a_value_that_is_hashed_in_slices_counts_to_its_end(name):
    value, other = LARGE[name](40_000_000), LARGE[name](40_000_000)
    assert fingerprint(value) == fingerprint(other)
    if name == "masked array":
        other[-1, -1] = np.ma.masked
    elif name == "read-only Arrow table":
        last = other["x"].chunk(0).buffers()[1]
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * last.size).from_address(last.address))[-1] = 1
    else:
        other[-1] = 1
    assert fingerprint(value) != fingerprint(other)


def test_a_column_that_is_hashed_in_pieces_counts_by_each_row(monkeypatch):
    monkeypatch.setattr("onecopy.identity.large_values._MOST_ITEMS", 512)
    equal = columns(1100)
    for name, column in columns(1100).items():
        rows = np.arange(len(column))
        others = [column.take(np.where(rows == row, row - 1, rows)) for row in (511, 512, len(rows) - 1)]
        if "index" not in name and name != "two levels":
            others = [other.set_axis(column.index) for other in others]
        for digest in fingerprint, lambda value: contents_of(value).digest:
            assert digest(column) == digest(equal[name]), name
            assert all(
                digest(other) != digest(column) for other in others if other.to_csv() != column.to_csv()
            ), name


@pytest.mark.parametrize("rows", [10, 40_000])
def test_paths_count_the_same_whether_python_or_arrow_holds_them(rows):
    paths = [f"/data/{'folder/' * 20}{row}.jpg" for row in range(rows)]
    assert len({fingerprint(pd.Series(paths, dtype=kind)) for kind in (object, "string[pyarrow]")}) == 1
