"""A saved `cache` holds its source and its arguments, and opens its cache again as the call would."""

import pickle
import pickletools
import shutil
import types

import numpy as np
import pytest
from support import Photos
from torch.utils.data import ConcatDataset, Subset
from torchvision import transforms as T

import onecopy

SCALE = 1


class Numbers:
    def __init__(self, rows):
        self.rows, self.offset = rows, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] * SCALE + self.offset if index == 1 else index


class Texts:
    def __init__(self, folder):
        self.paths = sorted(folder.iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.paths[index].read_text()


def filled(dataset):
    onecopy.warm(dataset, workers=0, progress=False)
    return dataset


def test_a_pickle_names_nothing_private(name):
    source = Photos(T.Compose([T.Resize(16), T.RandomCrop(8)]))
    dataset = onecopy.cache(ConcatDataset([Subset(source, [1, 2]), source]), name, size=32, store="jpeg")
    data = pickle.dumps([dataset, dataset.with_transform(T.CenterCrop(4))], protocol=2)
    names = {text for op, text, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {text for text in names if text.startswith("onecopy")} == {"onecopy CachedDataset"}
    assert [each[0][0].size for each in pickle.loads(data)] == [(8, 8), (4, 4)]


@pytest.mark.parametrize("table", [list, np.array, onecopy.share])
def test_it_finds_the_cache_that_it_was_saved_with(table, name):
    dataset = filled(onecopy.cache(Numbers(table(list(range(40)))), name))
    assert onecopy.stats(pickle.loads(pickle.dumps(dataset))).cached == 40


@pytest.mark.parametrize(
    "edit",
    [
        lambda source, _: setattr(source, "offset", 6),
        lambda source, _: source.rows.__setitem__(1, 7),
        lambda _, monkeypatch: monkeypatch.setitem(globals(), "SCALE", 7),
    ],
    ids=["setting", "row", "global"],
)
def test_it_gives_the_samples_of_the_source_as_it_loads(edit, name, monkeypatch):
    dataset = filled(onecopy.cache(source := Numbers(list(range(40))), name))
    edit(source, monkeypatch)
    assert pickle.loads(pickle.dumps(dataset))[1] == 7


class Lazy(Numbers):
    def __getitem__(self, index):
        if self.offset is None:
            self.offset = 2
        return super().__getitem__(index)


def test_what_loads_have_filled_in_is_no_edit(name):
    source = Lazy(list(range(40)))
    source.offset = None
    dataset = filled(onecopy.cache(source, name))
    assert (source.offset, onecopy.stats(pickle.loads(pickle.dumps(dataset))).cached) == (2, 40)


def test_a_source_may_hold_its_cached_dataset(name):
    source = Numbers(list(range(40)))
    source.module = types.SimpleNamespace()
    source.module.train = filled(onecopy.cache(source, name))
    for saved in (
        pickle.loads(pickle.dumps(source)).module.train,
        pickle.loads(pickle.dumps(source.module.train)),
    ):
        assert (onecopy.stats(saved).cached, saved[1]) == (40, 1)
    source.cached = source.module.train
    assert pickle.loads(pickle.dumps(source)).cached[1] == 1


def test_away_from_its_files_it_reads_the_cache_that_it_was_saved_with(tmp_path, name):
    (folder := tmp_path / "texts").mkdir()
    for number in range(10):
        (folder / str(number)).write_text(f"text {number}")
    dataset = filled(onecopy.cache(Texts(folder), name))
    data = pickle.dumps(dataset)
    shutil.rmtree(folder)
    assert [pickle.loads(data)[index] for index in (0, 4)] == ["text 0", "text 4"]
