"""The second release's keys missed some settings. What it kept goes to the first call, and to no other."""

import os

import pytest
from support.stored import KEEP, files_read, photo_paths

import onecopy


class Sizes:
    """The setting bears on the second file alone, which is no probe."""

    def __init__(self):
        self.paths = photo_paths()

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return size_of(self.paths[index])


def size_of(path):
    with open(path, "rb") as file:
        size = len(file.read())
    return int(os.environ["SETTING"]) if path.endswith("003.jpg") else size


def with_cache():
    dataset = onecopy.cache(Sizes(), "train", **KEEP)
    return lambda: dataset[1]


def with_memoize():
    return lambda: onecopy.memoize(size_of, **KEEP)(photo_paths()[1])


def with_once():
    return lambda: onecopy.once(size_of, **KEEP)(photo_paths()[1])


def with_loader():
    dataset = onecopy.ImageFolder("data/photos", loader=size_of, **KEEP)
    return lambda: dataset[1][0]


def read_with(make, setting):
    """Return the result, and whether a file was read for it."""
    os.environ["SETTING"] = str(setting)
    read = make()
    with files_read() as loaded:
        result = read()
    return result, bool(loaded)


@pytest.mark.parametrize("make", [with_cache, with_memoize, with_once, with_loader])
def test_a_setting_that_the_old_key_missed_counts_from_the_first_use_on(make, second_release, today):
    assert [second_release(read_with, make, setting) for setting in (1, 2)] == [(1, True), (1, False)]
    found = [today(read_with, make, setting) for setting in (1, 2, 1, 2)]
    assert found == [(1, False), (2, True), (1, False), (2, False)]
