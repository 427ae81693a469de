"""Too little memory, room or descriptors, and a run that goes on for long."""

import gc
import os
import resource
import warnings
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms as T

import onecopy
from onecopy.memory.cgroups import group_folders
from tests.faults.harness import Numbered, count, forked, private_tmpfs, wait_until

LIMIT_BYTES = 256 << 20


@pytest.fixture
def limited_group(name):
    """A control group with no limit of its own, inside one that has."""
    outer = next(group_folders("memory"), Path("/proc")) / name
    try:
        try:
            (outer / "job").mkdir(parents=True)
            (limit,) = [*outer.glob("memory.max"), *outer.glob("memory.limit_in_bytes")]
            limit.write_text(str(LIMIT_BYTES))
        except (OSError, ValueError):
            pytest.skip("needs the privilege to make a control group with a memory limit")
        yield outer / "job"
        wait_until(lambda: not (outer / "job" / "cgroup.procs").read_text())
        counts = dict(line.split() for line in (outer / "memory.stat").read_text().splitlines())
        assert int(counts.get("total_shmem", counts["shmem"])) < LIMIT_BYTES / 20, "memory is left behind"
    finally:
        for folder in (outer / "job", outer):
            with suppress(FileNotFoundError):
                folder.rmdir()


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
            before = sum(source.loads for source in sources)
            for index in torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist():
                source = sources[index // len(sources[0])]
                array, label = dataset[index]
                assert label == index % len(source) and (array == source.expected(label)).all()
    stats = onecopy.stats(dataset)
    assert len(dataset) - (sum(source.loads for source in sources) - before) == stats.cached
    assert LIMIT_BYTES / 4 < stats.nbytes < LIMIT_BYTES
    assert sum("is full" in str(warning.message) for warning in caught) == (
        0 if filler == "workers" else leaves
    )


@pytest.mark.parametrize(("leaves", "filler"), [(1, "warm"), (1, "workers"), (128, "reads")])
def test_twice_the_memory_limit_trains_and_hits_its_cached_share(limited_group, name, leaves, filler):
    forked(train_beyond_the_limit, limited_group, name, leaves, filler)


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
        descriptors.append(psutil.Process().num_fds())
    assert len(set(descriptors)) == 1, descriptors
    held = []
    with pytest.raises(onecopy.OnecopyError, match="ulimit -n"):
        for number in range(256):
            held.append(onecopy.cache(Numbered(2, number, 400), name))
    for dataset in held:
        dataset.close()
    assert psutil.Process().num_fds() == descriptors[0]


def test_dropped_caches_give_back_their_descriptors(name, tmp_path):
    forked(make_and_drop, name, tmp_path, count(quick=100, full=500))
    assert not list(tmp_path.glob("*/*"))


def run_for_long(folder, steps, epochs):
    dataset = onecopy.ImageFolder(folder, T.Compose([*steps, T.RandomResizedCrop(128), T.ToTensor()]))
    loader, process, readings = onecopy.Loader(dataset, 4, shuffle=True, num_workers=1), psutil.Process(), []
    for _ in range(epochs):
        assert sum(len(labels) for _, labels in loader) == len(dataset)
        readings.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    early, late = torch.tensor(readings).chunk(4)[1::2]
    memory, threads, descriptors = (late.amin(0) - early.amax(0)).tolist()
    assert memory < 4e6 and threads <= 0 and descriptors <= 0, (memory, threads, descriptors)


@pytest.mark.parametrize(("steps", "quick"), [([], 100), ([T.Lambda(lambda image: image)], 12)])
def test_memory_threads_and_descriptors_stay_flat(folder, steps, quick):
    forked(run_for_long, folder, steps, count(quick=quick, full=500))
