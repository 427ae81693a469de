"""Caches that give RAM back while readers copy, threads render, and writers and shrinkers are killed."""

import itertools
import mmap
import os
import random
import time
import warnings

import numpy as np
import pytest
import torch
from support import photo
from support.faults import Bell, Child, Numbered, count, forked
from support.stores import give_back, store_of
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

import onecopy

LENGTH = 48
CROP = T.Compose([T.RandomResizedCrop(160), T.RandomHorizontalFlip(), T.ToTensor()])  # whole tables
JITTER = T.Compose([T.RandomResizedCrop(160), T.ColorJitter(0.4), T.ToTensor()])  # sample by sample


class Masked:
    def __init__(self):
        self.transforms = v2.Compose(
            [v2.RandomCrop(160), v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)]
        )

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        pixels = torch.from_numpy(np.random.default_rng(index).integers(1, 256, (4, 200, 200), np.uint8))
        image, mask = self.transforms(tv_tensors.Image(pixels[:3]), tv_tensors.Mask(pixels[3]))
        return image, mask, np.full(3, index + 1)


class Volumes(Numbered):
    def expected(self, index):
        return {"volume": np.full(40_000, index + 1, np.int32), "name": f"volume {index}" * 500}


def images(store, transform):
    def make(root, name):
        (root / "a").mkdir()
        for number in range(LENGTH):
            photo(number, 240, 300).save(
                root / f"a/{number}.{'jpg' if number % 8 or store != 'file' else 'png'}"
            )
        size = None if store == "file" else 200
        return onecopy.ImageFolder(root, transform, size=size, store=store, on_error="substitute")

    return make


KINDS = {
    "pixels": images("pixels", CROP),
    "jpeg": images("jpeg", CROP),
    "files": images("file", JITTER),
    "masks": lambda root, name: onecopy.cache(Masked(), name, thread_safe=True),
    "arrays": lambda root, name: onecopy.cache(Volumes(LENGTH), name, thread_safe=True),
    "unsafe": lambda root, name: onecopy.cache(Volumes(LENGTH), name),
}


def is_same(ours, theirs):
    if isinstance(ours, dict):
        return is_same(list(ours.values()), list(theirs.values()))
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(is_same, ours, theirs))
    return ours == theirs if isinstance(ours, str) else np.array_equal(ours, theirs)


def train_while_shrinking(make, root, name, shrinks):
    dataset, started = make(root, name), Bell()
    onecopy.warm(dataset, progress=False)
    store, done = store_of(dataset), np.frombuffer(mmap.mmap(-1, 8), np.int64)
    loader = onecopy.Loader(dataset, 8, shuffle=True, num_workers=2, seed=0)
    assert "threads" in loader.explain().splitlines()[0]
    payloads, whole_bytes = [store.read(slot) for slot in range(LENGTH)], store.nbytes

    def one_pass():
        loader.set_epoch(0)
        return list(loader)

    def churn(seed):
        """Store what is missing at once, so that most batches find all their samples and view them."""
        draws = random.Random(seed)
        started.ring()
        while True:
            for slot in np.flatnonzero(~store.cached(np.arange(LENGTH))).tolist():
                store.put(slot, [payloads[slot]])
            time.sleep(draws.random() / 50)
            give_back(store, whole_bytes * draws.choice([0.1, 0.5, 1.0]))
            done[0] += 1

    def kill_again_and_again():
        for seed in itertools.count():
            child = Child(churn, seed)
            started.wait()
            time.sleep(random.Random(seed).random() / 8)
            child.kill()
            if done[0] >= shrinks:
                return

    def copy():
        hits = 0
        while done[0] < shrinks:
            for slot in range(LENGTH):
                if (payload := store.read(slot)) is not None:
                    assert np.array_equal(payload, payloads[slot]), f"sample {slot} is wrong"
                    hits += 1
            time.sleep(0.002)
        return hits

    expected, passes = one_pass(), 0
    with warnings.catch_warnings():
        warnings.simplefilter("error", onecopy.OnecopyWarning)  # of damage, a substitute or a failed check
        killer, reader = Child(kill_again_and_again), Child(copy)
        try:
            while done[0] < shrinks:
                assert is_same(one_pass(), expected), f"pass {passes} is wrong"
                passes += 1
        finally:
            done[0] = shrinks
            killer.result()
        assert reader.result() and passes and is_same(one_pass(), expected)
    stats = onecopy.stats(dataset)
    assert (stats.cached, stats.failed) == (LENGTH, 0) and stats.given_back_bytes > whole_bytes
    give_back(store, 1 << 40)
    assert os.fstat(getattr(store, "keyed", store).segment.fd).st_blocks * 512 < 100_000


@pytest.mark.parametrize("kind", KINDS)
def test_no_sample_is_wrong_while_caches_shrink(kind, tmp_path, name):
    forked(train_while_shrinking, KINDS[kind], tmp_path, name, count(quick=40, full=1000))


def test_workers_take_over_the_samples_that_threads_may_not_load(source, name):
    source.length = 4000
    dataset = onecopy.cache(source, name)
    onecopy.warm(dataset, progress=False)
    loader = onecopy.Loader(dataset, 50, shuffle=True, num_workers=2, seed=0)
    assert "threads" in loader.explain().splitlines()[0]
    expected = list(loader)
    loader.set_epoch(0)
    batches = iter(loader)
    first = next(batches)
    source.take_loads()
    give_back(store_of(dataset), 1 << 40)
    assert is_same([first, *batches], expected)
    assert len(source.take_loads()) > 3000 and os.getpid() not in source.pids
