"""Loaders and samplers in files."""

import copy
import io
import pickletools
from itertools import islice

import pytest
import torch
from torch.utils import data

from onecopy import DistributedSampler, Loader, MachineSampler


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def lists(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]


class Tagged(Loader):
    def __init__(self, tag, **options):
        super().__init__(range(12), **options)
        self.tag = tag


@pytest.mark.parametrize("duplicate", [saved_and_loaded, copy.deepcopy])
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"batch_size": 5, "shuffle": True, "memory_format": torch.channels_last},
        lambda: {"batch_size": None},
        lambda: {"batch_size": 2, "sampler": DistributedSampler(range(12), 2, 1, weights=range(12))},
        lambda: {"batch_size": 2, "sampler": MachineSampler(range(12), 4, 3, ranks_per_machine=2)},
        lambda: {"batch_sampler": data.BatchSampler(data.DistributedSampler(range(12), 2, 0), 4, True)},
        lambda: {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"},
    ],
)
def test_a_used_loader_is_saved_and_goes_on_with_the_next_epoch(options, duplicate):
    loader = Tagged("train", **{"num_workers": 0, **options()})
    list(loader)
    other = duplicate(loader)
    assert (type(other), other.tag, other.memory_format) == (Tagged, "train", loader.memory_format)
    assert [lists(other), lists(other)] == [lists(loader), lists(loader)]


def test_pickles_name_no_private_module():
    loader = Loader(range(4), sampler=DistributedSampler(range(4), weights=[1, 2, 3, 4]))
    torch.save(loader, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    names = {text for _ in range(4) for code, text, _ in pickletools.genops(file) if code.name == "GLOBAL"}
    assert {name for name in names if "onecopy" in name} == {"onecopy Loader", "onecopy DistributedSampler"}


def test_a_loaded_position_is_saved_with_the_loader():
    loader, resumed = (Loader(range(20), 2, shuffle=True, num_workers=0) for _ in range(2))
    batches = iter(loader)
    list(islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    assert lists(saved_and_loaded(resumed)) == lists(batches)
