"""Loaders, samplers and their states that the second release saved go on as they would have."""

from itertools import islice

import numpy as np
import pytest
import torch
from support import user_code as user
from support.cached_datasets import CACHES, IMAGES
from support.drawing import Draws
from support.stored import KEEP, described, files_read, load, save
from torch.utils import data

import onecopy

ROWS = range(30)
WEIGHTS = [number % 4 for number in ROWS]

SAMPLERS = {
    "distributed": lambda: onecopy.DistributedSampler(ROWS, 2, 1, seed=4),
    "in order": lambda: onecopy.DistributedSampler(ROWS, 4, 3, shuffle=False, pad=False),
    "torch's order": lambda: onecopy.DistributedSampler(ROWS, 4, 1, drop_last=True, order="torch"),
    "large": lambda: onecopy.DistributedSampler(range(9000), 300, 7),
    "weights": lambda: onecopy.DistributedSampler(ROWS, 2, 0, weights=WEIGHTS),
    "weights in a tensor": lambda: onecopy.DistributedSampler(
        ROWS, 2, 1, weights=torch.tensor(WEIGHTS) / 3, num_samples=44
    ),
    "machine": lambda: onecopy.MachineSampler(ROWS, 4, 3, ranks_per_machine=2, seed=1),
}


class Tagged(onecopy.Loader):
    def __init__(self, tag):
        super().__init__(ROWS, 4, shuffle=True, num_workers=0)
        self.tag = tag


def loader(dataset=lambda: ROWS, **options):
    return lambda: onecopy.Loader(dataset(), **{"batch_size": 2, "num_workers": 0, **options})


def sampled_by(make):
    return lambda: loader(sampler=make())()


def warmed(make):
    dataset = make(**KEEP)
    onecopy.warm(dataset, progress=False, workers=1)
    return dataset


LOADERS = {
    "in order": loader(),
    "shuffled": loader(shuffle=True, drop_last=True, batch_size=4),
    "seed": loader(shuffle=True, seed=5),
    "no batches": loader(batch_size=None, shuffle=True),
    "collate_fn and workers": loader(
        shuffle=True, collate_fn=list, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
    "subclass": lambda: Tagged("train"),
    "torch's sampler": sampled_by(lambda: data.DistributedSampler(ROWS, 2, 0)),
    "batch sampler": lambda: onecopy.Loader(
        ROWS, batch_sampler=data.BatchSampler(SAMPLERS["distributed"](), 2, True), num_workers=0
    ),
    "images": loader(
        lambda: warmed(IMAGES["transforms"]), shuffle=True, device="cpu", memory_format=torch.channels_last
    ),
    "jpegs": loader(lambda: warmed(IMAGES["jpeg"]).with_transform(user.crop()), shuffle=True),
    "split cache": loader(lambda: warmed(CACHES["split at the first element"]), shuffle=True),
    "masks": loader(lambda: warmed(CACHES["split with a mask"]), shuffle=True),
    **{name: sampled_by(SAMPLERS[name]) for name in ("distributed", "torch's order", "weights", "machine")},
}

OBJECTS = {**{f"loader: {name}": make for name, make in LOADERS.items()}, **SAMPLERS}


def two_epochs(iterable):
    torch.manual_seed(1)  # A loader that has not run draws its seed.
    with files_read() as loaded:
        epochs = [described(list(iterable)) for _ in range(2)]
    assert all(epochs) and not loaded
    return epochs, len(iterable), getattr(iterable, "tag", None)


def in_its_second_epoch(name):
    iterable = OBJECTS[name]()
    list(iterable)
    if name in SAMPLERS:
        iterable.set_epoch(1)
    items = iter(iterable)
    list(islice(items, 2))
    return iterable, items


def save_at_each_moment(name):
    """Save a new object, one after an epoch, one within an epoch, and one that is about to resume."""
    new, used, resuming = (OBJECTS[name]() for _ in range(3))
    list(used)
    within, _items = in_its_second_epoch(name)
    resuming.load_state_dict(within.state_dict())
    save([new, used, within, resuming])
    return [two_epochs(each) for each in torch.load("saved.pt", weights_only=False)]


def load_and_run():
    return [two_epochs(each) for each in load()]


@pytest.mark.parametrize("name", OBJECTS)
def test_a_saved_loader_or_sampler_goes_on_as_in_the_release(name, second_release, today):
    expected = second_release(save_at_each_moment, name)
    assert today(load_and_run) == today(load_and_run) == expected


def save_state(name):
    iterable, items = in_its_second_epoch(name)
    save(iterable.state_dict())
    return [described(list(items)), described(list(iterable))]


def resume(name):
    iterable = OBJECTS[name]()
    iterable.load_state_dict(torch.load("saved.pt", weights_only=True))
    return two_epochs(iterable)[0]


@pytest.mark.parametrize("name", OBJECTS)
def test_a_saved_state_resumes_within_its_epoch(name, second_release, today):
    expected = second_release(save_state, name)
    assert today(resume, name) == expected


def with_fixed_noise():
    dataset = Draws(np.random.RandomState(42), "numpy")
    return onecopy.Loader(dataset, 2, shuffle=True, num_workers=1, worker_init_fn=np.random.seed)


def save_state_with_fixed_noise():
    next(batches := iter(loader := with_fixed_noise()))
    save(loader.state_dict())
    return [described(list(batches)), described(list(loader))]


def resume_with_fixed_noise():
    (loader := with_fixed_noise()).load_state_dict(load())
    return two_epochs(loader)[0]


def test_the_seed_of_an_older_state_still_decides_generators_that_the_user_has_seeded(second_release, today):
    expected = second_release(save_state_with_fixed_noise)
    assert today(resume_with_fixed_noise) == expected


def save_stock_loader():
    dataset = warmed(CACHES["split at the first element"])
    save(stock := data.DataLoader(dataset, 4, sampler=onecopy.DistributedSampler(dataset, 2, 1)))
    return two_epochs(stock)


def load_stock_loader():
    return two_epochs(load())


def test_a_saved_stock_loader_keeps_our_dataset_and_sampler(second_release, today):
    expected = second_release(save_stock_loader)
    assert today(load_stock_loader) == expected
