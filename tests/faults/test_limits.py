"""Too little memory, room or descriptors, and a run that goes on for long."""

import gc
import os
import resource
import warnings
from contextlib import suppress

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support.faults import LIMIT_BYTES, Numbered, count, forked, own_files, private_tmpfs
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms as T

import onecopy


def train_beyond_the_limit(group, name, leaves, filler):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    gc.freeze()  # A collection would copy the parent's heap into the group.
    sources = [Numbered(2048 // leaves, seed, 2 * LIMIT_BYTES // 2048) for seed in range(leaves)]
    dataset = onecopy.cache(ConcatDataset(sources), name, thread_safe=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if filler == "warm":
            onecopy.warm(dataset, progress=False)
        elif filler == "workers":
            assert sum(1 for _ in DataLoader(dataset, None, num_workers=2)) == len(dataset)
        for _ in range(2):
            before, cached = sum(source.loads for source in sources), onecopy.stats(dataset).cached
            for index in torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist():
                source = sources[index // len(sources[0])]
                array, label = dataset[index]
                assert label == index % len(source) and (array == source.expected(label)).all()
    stats = onecopy.stats(dataset)
    hits = len(dataset) - (sum(source.loads for source in sources) - before)
    assert cached - stats.given_back_bytes // sources[0].nbytes - leaves <= hits <= cached
    assert LIMIT_BYTES / 4 < stats.nbytes < LIMIT_BYTES
    assert sum("is full" in str(warning.message) for warning in caught) == (
        0 if filler == "workers" else leaves
    )


@pytest.mark.parametrize(("leaves", "filler"), [(1, "warm"), (1, "workers"), (128, "reads")])
def test_twice_the_memory_limit_trains_and_hits_its_cached_share(limited_group, name, leaves, filler):
    forked(train_beyond_the_limit, limited_group, name, leaves, filler)


def load_large_samples(group, name, thread_safe):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    gc.freeze()
    source = Numbered(32, nbytes=10**7)
    source.expected = lambda index: np.full(source.nbytes, index, np.uint8)
    loader = onecopy.Loader(onecopy.cache(source, name, thread_safe=thread_safe), 2, num_workers=4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", onecopy.OnecopyWarning)
        for _ in range(2):
            assert sum(volumes[:, -1].equal(labels.byte()) for volumes, labels in loader) == 16


@pytest.mark.parametrize("thread_safe", [False, True])
def test_large_samples_in_flight_stay_within_the_limit(limited_group, name, thread_safe):
    assert onecopy.Loader and onecopy.cache  # Imported outside the group.
    forked(load_large_samples, limited_group, name, thread_safe)


def warm_large_samples(group, name, how, folder):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    gc.freeze()
    source = Numbered(32, nbytes=10**7)
    source.expected = lambda index: np.full(source.nbytes, index, np.uint8)
    is_files = how == "files"
    dataset = (
        onecopy.ImageFolder(folder, size=8) if is_files else onecopy.cache(source, name, thread_safe=how)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", onecopy.OnecopyWarning)
        assert onecopy.warm(dataset, progress=False).cached >= (80 if is_files else 4)


@pytest.mark.parametrize("how", [False, True, "files"])
def test_warm_keeps_large_samples_within_the_limit(limited_group, name, how, tmp_path):
    (tmp_path / "a").mkdir()
    Image.new("RGB", (1200, 1100)).save(tmp_path / "a/0.bmp")
    for number in range(1, 80):
        os.link(tmp_path / "a/0.bmp", tmp_path / f"a/{number}.bmp")
    assert onecopy.warm and onecopy.cache and onecopy.ImageFolder  # Imported outside the group.
    forked(warm_large_samples, limited_group, name, how, tmp_path)


def warm_hungry_loads(group, name, how):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    gc.freeze()

    def load(index):
        hungry = np.full(LIMIT_BYTES // 2, index, np.uint8)
        return hungry[: 10**7] + (hungry.sum(dtype=np.uint8) & 0)

    source = Numbered(32)
    source.expected = load
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", onecopy.OnecopyWarning)
        dataset = onecopy.cache(source, name, thread_safe=how == "threads")
        assert onecopy.warm(dataset, workers=0 if how == "here" else None, progress=False).cached >= 1


@pytest.mark.parametrize("how", ["threads", "processes", "here"])
def test_warm_leaves_room_for_what_a_load_takes_on_its_way(limited_group, name, how):
    assert onecopy.warm and onecopy.cache  # Imported outside the group.
    forked(warm_hungry_loads, limited_group, name, how)


def cache_in_small_shm(name, keep):
    private_tmpfs("/dev/shm", "64m")
    source = Numbered(400, nbytes=250_000)
    dataset = onecopy.cache(source, name, keep=keep)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cached = onecopy.warm(dataset, workers=2, progress=False).cached
    for array, label in DataLoader(dataset, batch_size=None, num_workers=2):
        assert (array.numpy() == source.expected(label)).all()
    return cached, [str(warning.message) for warning in caught if "is full" in str(warning.message)]


def test_a_64_mb_shm_does_not_limit_a_cache(name):
    assert forked(cache_in_small_shm, name, False) == (400, [])


def test_a_kept_cache_leaves_room_for_batches_in_a_64_mb_shm(name):
    cached, (warning,) = forked(cache_in_small_shm, name, True)
    assert 100 < cached < 250 and "directory=" in warning


def load_in_small_shm():
    private_tmpfs("/dev/shm", "1m")
    source = Numbered(40)
    source.expected = lambda index: np.full(10**6, index, np.uint8)
    batches = list(onecopy.Loader(source, 4, num_workers=2))
    return all((volumes == labels[:, None]).all() for volumes, labels in batches), len(batches)


def test_a_small_shm_does_not_limit_the_batches_of_our_workers():
    assert forked(load_in_small_shm) == (True, 10)


def fill_directory(name, directory):
    private_tmpfs(directory, "8m")
    source = Numbered(200)
    dataset = onecopy.cache(source, name, directory=directory, keep=True)
    source.check(dataset, range(20))
    with suppress(OSError), open(directory / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    with pytest.warns(onecopy.OnecopyWarning, match="is full.*directory="):
        source.check(dataset)
    source.check(dataset)
    assert onecopy.stats(dataset).cached == 20
    with pytest.raises(onecopy.OnecopyError, match=r"No space left.*ONECOPY_DIR"):
        onecopy.cache(source, "another", directory=directory)
    assert len(list(directory.glob("*/*"))) == 1
    dataset.close()
    assert onecopy.stats(onecopy.cache(source, name, directory=directory, keep=True)).cached == 20


def test_a_directory_that_fills_up_stops_the_cache_and_not_the_job(name, tmp_path):
    forked(fill_directory, name, tmp_path)


def make_and_drop(name, directory, caches):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    gc.collect()
    gc.disable()  # Dropping the last reference must be enough.
    descriptors = []
    for number in range(caches):
        source = Numbered(2, number, 400)
        source.check(onecopy.cache(source, name, directory=directory if number % 2 else None))
        descriptors.append(len(own_files()))
    assert len(set(descriptors)) == 1, descriptors
    held = []
    with pytest.raises(onecopy.OnecopyError, match="ulimit -n"):
        for number in range(256):
            held.append(onecopy.cache(Numbered(2, number, 400), name))
    for dataset in held:
        dataset.close()
    assert len(own_files()) == descriptors[0]


def test_dropped_caches_give_back_their_descriptors(name, tmp_path):
    forked(make_and_drop, name, tmp_path, count(quick=100, full=500))
    assert not list(tmp_path.glob("*/*"))


def run_for_long(folder, steps, epochs):
    dataset = onecopy.ImageFolder(folder, T.Compose([*steps, T.RandomResizedCrop(128), T.ToTensor()]))
    loader, process, readings = onecopy.Loader(dataset, 4, shuffle=True, num_workers=1), psutil.Process(), []
    for _ in range(epochs):
        assert sum(len(labels) for _, labels in loader) == len(dataset)
        readings.append((process.memory_info().rss, process.num_threads(), len(own_files())))
    early, late = torch.tensor(readings).chunk(4)[1::2]
    memory, threads, descriptors = (late.amin(0) - early.amax(0)).tolist()
    assert memory < 4e6 and threads <= 0 and descriptors <= 0, (memory, threads, descriptors)


@pytest.mark.parametrize(("steps", "quick"), [([], 100), ([T.Lambda(lambda image: image)], 12)])
def test_memory_threads_and_descriptors_stay_flat(folder, steps, quick):
    forked(run_for_long, folder, steps, count(quick=quick, full=500))
