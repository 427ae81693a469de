"""What a release kept for a large value is found, though that value is now hashed in pieces."""

import importlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.large_values import LARGE, columns, floats
from support.stored import KEEP, files_read, no_second_copy, photo_paths

import onecopy


def digests():
    try:
        fingerprint = importlib.import_module("onecopy.identity.hashing").fingerprint
        whole = importlib.import_module("onecopy.identity.large_values").without_limits()(fingerprint)
    except ImportError:
        fingerprint = whole = importlib.import_module("onecopy.serialization.keys").fingerprint
    names = LARGE.keys() - {"polars"}
    values = {name: LARGE[name](34_000_000 if name == "Arrow table" else 2_500_000) for name in names}
    same = {name: value for name, value in values.items() if not hasattr(value, "iloc")} | columns(2001)
    return [
        {name: digest(value) for name, value in each.items()}
        for digest, each in [(fingerprint, same), (whole, values)]
    ]


def test_all_but_long_frames_keep_their_digests_and_those_can_be_made_again(second_release, today):
    assert today(digests) == second_release(digests)


def masked(path):
    return np.ma.masked_array(np.full(33 << 20, len(Path(path).read_bytes()) % 256, np.uint8))


def size_beside(path, value):
    return len(Path(path).read_bytes()) + len(value)


class Sizes:
    def __init__(self, value, length=None):
        self.value, self.paths, self.length = value, photo_paths(), length or len(value)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return size_beside(self.paths[index % len(self.paths)], self.value)


class Masked:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return masked(photo_paths()[index])


def table():
    return np.ma.masked_array(np.ones((24, 1_500_000), np.uint8))


def frame():
    return pd.DataFrame({"name": [f"row {row}" for row in range(20_000)]})


def windows():
    return np.lib.stride_tricks.sliding_window_view(floats(4_400_000).numpy(), 2**20)[:260]


def cached(source, **options):
    dataset = onecopy.cache(source, "train", **options, **KEEP)
    return lambda: dataset[1]


def listed():
    dataset = onecopy.ImageList([(photo_paths()[1], 0)], loader=masked, **KEEP)
    return lambda: dataset[0][0]


CALLS = {
    "cache with a table": lambda: cached(Sizes(table())),
    "cache with a long frame": lambda: cached(Sizes(frame()), version=frame()),
    "cache with a huge view": lambda: cached(Sizes(windows())),
    "cache with a setting": lambda: cached(Sizes(table(), 20)),
    "cache with large samples": lambda: cached(Masked()),
    "memoize with a setting": lambda: lambda: onecopy.memoize(Sizes(table()).__getitem__, **KEEP)(1),
    "memoize with a long frame": lambda: lambda: onecopy.memoize(Sizes(frame()).__getitem__, **KEEP)(1),
    "memoize of bytes": lambda: (
        lambda: onecopy.memoize(size_beside, **KEEP)(photo_paths()[1], bytes(33 << 20))
    ),
    "once": lambda: lambda: onecopy.once(size_beside, **KEEP)(photo_paths()[1], table()),
    "loader with large samples": listed,
}


def call(name):
    read = CALLS[name]()
    with files_read() as loaded:
        return int(np.sum(read())), loaded


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_finds_what_was_kept_for_a_value_that_has_a_new_form(
    name, project, second_release, today
):
    result, _ = second_release(call, name)
    with no_second_copy(project):
        assert today(call, name) == (result, set())
