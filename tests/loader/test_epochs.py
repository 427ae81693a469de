"""Each pass is a new epoch, for any sampler, and the loop's own `set_epoch` wins."""

import copy
import pickle
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils import data

from onecopy import DistributedSampler, Loader


class Named:
    """Keeps its epoch under a name of its own, as those of timm, DINOv2 and MMEngine do."""

    def __init__(self):
        self._round = 0

    def set_epoch(self, epoch):
        self._round = epoch

    def __iter__(self):
        return iter([self._round])

    def __len__(self):
        return 1


class Slotted:
    __slots__ = ("order",)

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, number):
        self.order = [number]

    def __iter__(self):
        return iter(self.order)


class Inherited(Named):
    pass


class Forwarding:
    def __init__(self):
        self.inner = Named()

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)

    def __iter__(self):
        return iter(self.inner)


class Batches:
    """Tells the sampler inside it, like the batch samplers that group by length."""

    def __init__(self, sampler):
        self.sampler = sampler

    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)

    def __iter__(self):
        return ([index] for index in self.sampler)


def epoch_of_a_pass(loader):
    (batch,) = iter(loader)
    return int(batch)


PLACES = {
    "sampler": lambda sampler: {"sampler": sampler},
    "in torch's batches": lambda sampler: {"batch_sampler": data.BatchSampler(sampler, 1, False)},
    "in own batches": lambda sampler: {"batch_sampler": Batches(sampler)},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [Named, Slotted, Inherited, Forwarding])
def test_any_sampler_gets_each_epoch_and_the_loops_call_wins(kind, place):
    loader = Loader(range(99), num_workers=0, **PLACES[place](sampler := kind()))
    assert [epoch_of_a_pass(loader) for _ in range(3)] == [0, 1, 2]
    for epoch in (2, 2, 40, 0):
        sampler.set_epoch(epoch)
        assert epoch_of_a_pass(loader) == epoch
    assert epoch_of_a_pass(loader) == 1
    sampler.set_epoch(5)
    loader.set_epoch(9)
    assert epoch_of_a_pass(loader) == 9


def test_an_epoch_that_was_named_before_the_loader_existed_holds():
    (sampler := Named()).set_epoch(7)
    assert epoch_of_a_pass(Loader(range(99), sampler=sampler, num_workers=0)) == 7
    (shown := data.DistributedSampler(range(8), 1, 0)).set_epoch(7)
    loader = Loader(range(8), sampler=shown, num_workers=0)
    assert [(list(loader), shown.epoch)[1] for _ in range(2)] == [7, 8]


def test_assigning_a_samplers_epoch_names_it():
    loader = Loader(range(40), 40, sampler=DistributedSampler(range(40)), num_workers=0)
    passes = [torch.cat(list(loader)) for _ in range(3)]
    loader.sampler.epoch = 1
    assert torch.cat(list(loader)).equal(passes[1])


def test_a_users_sampler_is_left_as_it_was():
    used, unused = data.DistributedSampler(range(8), 1, 0), data.DistributedSampler(range(8), 1, 0)
    list(Loader(range(8), sampler=used, num_workers=0))
    assert pickle.dumps(used) == pickle.dumps(unused)


def test_a_copy_of_a_sampler_names_no_epoch():
    loader = Loader(range(99), sampler=Named(), num_workers=0)
    epoch_of_a_pass(loader)
    copy.deepcopy(loader.sampler).set_epoch(50)
    assert epoch_of_a_pass(loader) == 1


def test_the_default_sampler_gives_the_loaders_order():
    loader = Loader(range(30), 7, shuffle=True, seed=3, num_workers=0)
    loader.set_epoch(4)
    assert isinstance(loader.sampler, data.RandomSampler)
    assert [batch.tolist() for batch in loader] == list(loader.batch_sampler)


class Repeat:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_may_put_in_an_endless_batch_sampler(workers):
    class Infinite(Loader):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            object.__setattr__(self, "batch_sampler", Repeat(self.batch_sampler))
            self.iterator = super().__iter__()

        def __iter__(self):
            return islice(self.iterator, len(self.batch_sampler.sampler))

    loader = Infinite(range(22), 4, shuffle=True, num_workers=workers)
    epochs = [[batch.tolist() for batch in iter(loader)] for _ in range(3)]
    for batches in epochs:
        assert [len(batch) for batch in batches] == [4, 4, 4, 4, 4, 2]
        assert sorted(index for batch in batches for index in batch) == list(range(22))
    assert epochs[0] != epochs[1] != epochs[2]


class Pairs(data.BatchSampler):
    def __iter__(self):
        return ([index, index] for index in self.sampler)


class Grid:
    """Takes a size with each index, as datasets for training at several scales do."""

    def __len__(self):
        return 4

    def __getitem__(self, key):
        return torch.full((key[1],), key[0])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (range(9), {"batch_sampler": Pairs(DistributedSampler(range(9), shuffle=False), 3, False)}),
        (range(9), {"batch_sampler": [np.array([3, 1]), torch.tensor([2]), (5, 5, 0), range(4)]}),
        (Grid(), {"batch_sampler": [[(0, 2), (3, 2)], [(1, 5)]]}),
        ({"a": 1, "b": 2}, {"sampler": ["b", "a", "b"], "batch_size": 2}),
        (torch.arange(9), {"sampler": data.BatchSampler(range(9), 4, False), "batch_size": None}),
    ],
)
def test_any_sampler_gives_dataloaders_batches(dataset, options, workers):
    expected = [batch.tolist() for batch in data.DataLoader(dataset, **options)]
    assert [batch.tolist() for batch in Loader(dataset, num_workers=workers, **options)] == expected


def test_torchs_sampler_keeps_its_length_when_its_dataset_shrinks():
    sampler = data.DistributedSampler(rows := list(range(24)), 2, 0)
    del rows[18:]
    assert list(Loader(rows, None, sampler=sampler, num_workers=0)) == list(sampler)
