"""Under the hooks, every kind of loader is served, and behaves as it does alone."""

import copy
import gc
import pickle
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import run
from support.hooked import FIRST_EPOCH, LATER_EPOCH, UNSERVED, Endless, Files, States, Stream, state, states
from torch.utils.data import DataLoader, Dataset, TensorDataset, dataloader
from torchvision import transforms

import onecopy
from onecopy import OnecopyWarning
from onecopy.hooks import feed, fetchers, session
from onecopy.readers import reading

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
CROPS = transforms.Compose(
    [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
)


def stateful(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*args, **kwargs)


def sharded(*args, **kwargs):
    from accelerate.data_loader import DataLoaderShard

    return DataLoaderShard(args[0], batch_size=args[1], **kwargs)


def epochs(loader):
    torch.manual_seed(0)
    return [[each.tolist() for each in batch] for _ in range(2) for batch in loader], torch.rand(1)


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("kind", [DataLoader, Endless, stateful, sharded, onecopy.Loader])
def test_each_kind_of_loader_is_served_and_knows_its_first_epoch(kind, workers, install):
    install()
    loader = kind(States(), 4, **{"num_workers": 0, **workers})
    assert states(loader) == [FIRST_EPOCH] * 10
    assert states(loader) == [LATER_EPOCH] * 10
    assert state() == UNSERVED


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("kind", [DataLoader, stateful])
def test_an_iterable_dataset_is_served_from_its_start(kind, workers, install):
    install()
    loader = kind(Stream(), None, **workers)
    assert [set(states(loader)) for _ in range(2)] == [{FIRST_EPOCH}, {LATER_EPOCH}]


@pytest.mark.parametrize("method", [None, "fork", "spawn", "forkserver"])
def test_batches_and_draws_are_those_of_the_script_alone(method, install, folder, capsys):
    def loader(method):
        workers = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": method}
        return DataLoader(Files(folder, CROPS), 5, shuffle=True, **workers if method else {})

    alone, hooks = (
        epochs(loader(method and "fork")),
        install(),
    )  # Each method gives the same, and fork quickly.
    assert epochs(loader(method)) == alone
    hooks.uninstall()
    report = capsys.readouterr().err
    assert "24 reads by Image.open, 50% hits" in report and "Fused: RandomResizedCrop" in report


def test_the_second_epoch_opens_no_file(folder, tmp_path):
    code = f"""
import os, sys, onecopy
from support.hooked import DataLoader, Files
from torchvision.transforms import Compose, PILToTensor, RandomCrop
onecopy.install(directory="{tmp_path}/cache")
sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".jpg") and os.write(1, b"."))
loader = DataLoader(Files("{folder}", Compose([RandomCrop(32), PILToTensor()])), 4, num_workers=2)
for _ in range(2):
    print(len(list(loader)), flush=True)
"""
    first, second = run("-c", code).split()
    assert first.count(".") >= 12 and second == "3"


@pytest.mark.parametrize("kind", [DataLoader, onecopy.Loader])
@pytest.mark.parametrize("store", ["file", "pixels", "jpeg", "cache"])
def test_our_own_datasets_give_the_same_and_are_not_held_twice(kind, store, install, folder, name):
    def batches():
        steps = transforms.Compose([transforms.Lambda(lambda image: image), CROPS])
        if store == "cache":
            return epochs(kind(onecopy.cache(Files(folder, lambda image: image), name, transform=steps), 4))
        size = None if store == "file" else 48
        return epochs(kind(onecopy.ImageFolder(folder, steps, size=size, store=store), 4, num_workers=1))

    alone = batches()
    install()
    assert batches() == alone and session.current.files().count() == 0


def test_the_loader_and_the_generators_are_left_as_they_are(install):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    loader = DataLoader(States(), 4, generator=torch.Generator())
    before = dict(vars(loader)), generators()
    install()
    states(loader)
    assert (vars(loader), generators()) == before
    assert b"onecopy" not in pickle.dumps(loader) and len(states(copy.deepcopy(loader))) == 10


def test_a_dropped_iterator_is_freed_at_once(install):
    install()
    dataset = Stream()
    running, held = iter(DataLoader(dataset)), weakref.ref(dataset)
    next(running)
    gc.disable()
    try:
        del running, dataset
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_error_is_its_own_and_the_pass_goes_on(workers, install, source):
    install()
    source.fail(1)
    running = iter(DataLoader(source, num_workers=workers))
    next(running)
    with pytest.raises(OSError, match="the mount is away"):
        next(running)
    assert next(running)[1] == 2 and state() == UNSERVED


def test_torchs_warnings_name_the_same_lines(install):
    def places():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(DataLoader(States(), pin_memory=True))
        return [(each.filename, each.lineno) for each in caught]

    alone = places()
    install()
    assert places() == alone != []


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_inside_a_dataset_gets_real_batches(workers, install):
    class Nested(States):
        def __getitem__(self, index):
            return next(iter(DataLoader(States(), 2))).sum()

    install()
    assert states(DataLoader(Nested(), num_workers=workers)) == [2 * FIRST_EPOCH] * 10


def test_workers_send_through_the_transport(install, monkeypatch, tmp_path):
    send = fetchers.Transport.send
    monkeypatch.setattr(fetchers.Transport, "send", lambda *args: (tmp_path / "sent").touch() or send(*args))
    install()
    data = torch.rand(8, 100_000)
    assert torch.equal(
        torch.cat([each for (each,) in DataLoader(TensorDataset(data), 2, num_workers=2)]), data
    )
    assert (tmp_path / "sent").exists()


def test_quick_batches_with_nothing_to_serve_are_left_alone_until_a_slow_one(install, monkeypatch):
    monkeypatch.setattr(fetchers, "_QUICK_SECONDS", 0.5)

    class Mixed(Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            if index < 100:
                return int(reading.current.get() is not None)
            monkeypatch.setattr(fetchers, "_QUICK_SECONDS", 0)  # Now each batch is a slow one.
            return state()

    install()
    seen = states(DataLoader(Mixed()))
    assert all(seen[:16]) and not any(seen[16:100]) and all(seen[116:])


def fail(*args, **kwargs):
    raise RuntimeError("a fault of ours")


def rename_argument(monkeypatch):
    create = dataloader._DatasetKind.create_fetcher
    monkeypatch.setattr(dataloader._DatasetKind, "create_fetcher", staticmethod(lambda *args: create(*args)))


FAULTS = {
    "an unknown release": lambda patch: patch.setattr(torch, "__version__", "3.0.0"),
    "unknown internals": rename_argument,
    "a fault in the loop's process": lambda patch: patch.setattr(feed.libraries, "prepare", fail),
    "a fault where batches are made": lambda patch: patch.setattr(feed, "Reading", fail),
    "a cache that cannot open": {"directory": "/dev/null/cache"},
    "a full cache": {"max_bytes": 1},
}


@pytest.mark.parametrize("action", ["always", "error"])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_trouble_leaves_the_script_as_it_is_with_one_warning(
    fault, workers, action, install, folder, monkeypatch, capfd
):
    make = lambda: DataLoader(Files(folder, CROPS), 2, num_workers=workers)  # noqa: E731
    alone = epochs(make())
    with warnings.catch_warnings():
        warnings.simplefilter(action, OnecopyWarning)
        # Pytest would keep a worker's warnings in the worker.
        warnings.showwarning = lambda message, kind, *_: print(kind.__name__, message, flush=True)
        if callable(fault):
            fault(monkeypatch)
        install(quiet=True, **{} if callable(fault) else fault)
        assert epochs(make()) == epochs(make()) == alone
    assert "".join(capfd.readouterr()).count("OnecopyWarning") == 1
