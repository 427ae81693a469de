import threading

import numpy as np
import pytest
import torch
from PIL import Image
from support import Photos, Values, make_folder, photo
from support.batches import assert_like_stock, assert_same
from torch.utils import data
from torchvision import transforms as v1

from onecopy import ImageFolder, Loader, SampleError, cache, warm

CENTER = v1.Compose([v1.CenterCrop(32), v1.ToTensor()])
UNKNOWN = v1.Compose([lambda image: image, CENTER])


def test_planning_a_pass_calls_none_of_the_users_functions(folder, name):
    def never(_):
        raise AssertionError

    images = ImageFolder(folder, v1.Compose([never]), never)
    dataset = cache(images + cache(Photos(None), name), name, transform=never, sample_transform=never)
    warm(dataset, workers=0, progress=False)
    assert Loader(dataset).explain().count("never  runs as written") == 3


@pytest.mark.filterwarnings("ignore:cannot load")
@pytest.mark.parametrize("transform", [CENTER, UNKNOWN])
@pytest.mark.parametrize("where", ["leaf", "wrapper", "both"])
def test_substitutes_and_their_labels_are_those_of_the_dataset(tmp_path, name, transform, where):
    folder = make_folder(tmp_path / "photos", 6, 4)
    inner, outer = ("raise" if where == other else "substitute" for other in ("wrapper", "leaf"))
    images = ImageFolder(folder, transform, lambda label: label + 10, on_error=inner)
    for index in (3, 10, 11, 23):
        with open(images.samples[index][0], "wb") as file:
            file.write(b"no image")
    plain = ImageFolder(make_folder(tmp_path / "other", 2, 2), transform)
    shuffled = data.Subset(images + plain, [3, 25, 10, 11, 23, 0, 7, 3, 24, -5])
    assert_like_stock(plain + cache(shuffled, name, on_error=outer), 4)


@pytest.mark.filterwarnings("ignore:cannot load")
def test_a_lone_failure_is_loaded_once_and_substituted_on_the_threads(name):
    loads = []

    class Broken(Values):
        def __getitem__(self, index):
            loads.append((index, threading.current_thread()))
            return 1 // (index != 50) * index

    dataset = cache(Broken(range(200)), name, thread_safe=True, on_error="substitute")
    loads.clear()
    assert torch.cat(list(Loader(dataset, 20, num_workers=2)))[49:52].tolist() == [49, 51, 51]
    assert [index for index, _ in loads].count(50) == 1
    assert threading.main_thread() not in dict(loads).values()


@pytest.mark.parametrize("transform", [CENTER, UNKNOWN])
def test_a_row_outside_the_cache_and_another_loader_are_read_as_written(folder, tmp_path, transform):
    photo(99).save(tmp_path / "extra.png")
    dataset = ImageFolder(folder, transform, lambda label: -label)
    warm(dataset, progress=False)
    dataset.samples.insert(2, (str(tmp_path / "extra.png"), 7))
    assert_like_stock(dataset, 13)
    dataset.loader = lambda path: Image.open(path).convert("RGB").rotate(180)
    assert "loader= is the user's own function" in assert_like_stock(dataset)


def test_a_subclass_that_is_only_shorter_keeps_its_samples(folder):
    class Short(ImageFolder):
        def __len__(self):
            return 7

    assert "Every step is fused" in assert_like_stock(Short(folder, CENTER), sampler=[6, 0, 3])


def test_the_users_dataset_gets_its_indices_as_they_are(name):
    by_name = data.Subset({"a": 10, "b": 11}, ["b", "a"])
    assert_like_stock(data.ConcatDataset([cache(Values(range(4)), name), by_name]), 4, workers=0)


@pytest.mark.parametrize("thread_safe", [False, True])
@pytest.mark.parametrize("bad", [4, -5])
def test_a_bad_index_below_subsets_fails_at_its_own_batch(name, thread_safe, bad):
    inner = data.Subset(cache(Values(range(9)), name, thread_safe=thread_safe), np.arange(4))
    batches = iter(Loader(inner, 2, sampler=[-1, 0, bad, 1, 2, 3], num_workers=0))
    assert next(batches).tolist() == [3, 0]
    with pytest.raises(IndexError):
        next(batches)
    assert next(batches).tolist() == [2, 3]


def test_a_label_that_fails_does_so_at_its_own_batch(folder):
    def check(label):
        if label == 2:
            raise SampleError("no such class")
        return label

    dataset = ImageFolder(folder, CENTER, check)
    batches = iter(Loader(dataset, 4, num_workers=2))
    assert_same([next(batches), next(batches)], list(data.DataLoader(data.Subset(dataset, range(8)), 4)))
    with pytest.raises(SampleError, match="no such class"):
        next(batches)
