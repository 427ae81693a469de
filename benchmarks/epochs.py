"""What an epoch costs before its first batch, sampling by weight, and large samples under a memory limit.

    python benchmarks/epochs.py [start] [weights] [limit]

`limit` makes a control group, and so needs root.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from common import check, finish, kernel_bytes
from PIL import Image
from torch.utils import data
from torchvision import transforms

import onecopy
from onecopy.system.cgroups import group_folders

ROWS, WEIGHTS, RANKS = 10_000_000, 100_000_000, 8
LIMIT_BYTES = 1 << 30

fork = multiprocessing.get_context("fork")


def later_first_batch_seconds(loader):
    next(iter(loader))
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        batches = iter(loader)
        next(batches)
        seconds.append(time.perf_counter() - started)
        del batches
    return min(seconds)


class Numbers(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return np.full(4, index), index


def start():
    with tempfile.TemporaryDirectory() as folder:
        Image.new("RGB", (8, 8)).save(f"{folder}/0.png")
        Path(folder, "list.txt").write_text("0.png 0\n" * ROWS)
        images = onecopy.ImageList(f"{folder}/list.txt", folder, transforms.ToTensor())
        edited = onecopy.ImageList([("0.png", 0)] * (ROWS // 10), folder, transforms.ToTensor())
        edited.samples[5] = (edited.samples[5][0], 1)
        indices = torch.randperm(ROWS).tolist()
        datasets = {
            "a Subset of 10 million images": data.Subset(images, indices),
            "a Subset of 10 million under cache": data.Subset(onecopy.cache(Numbers(), "numbers"), indices),
            "a million edited samples": edited,
        }
        for title, dataset in datasets.items():
            ours = later_first_batch_seconds(onecopy.Loader(dataset, 32, shuffle=True, num_workers=2))
            stock = later_first_batch_seconds(data.DataLoader(dataset, 32, shuffle=True, num_workers=2))
            figure = f"{ours:.3f} s; DataLoader {stock:.3f} s"
            check(f"a later epoch's first batch, {title}", figure, ours <= 0.2, "at most 0.2 s")


def indices_per_second(sampler, count=4_000_000):
    started = time.process_time()
    deque(islice(sampler, count), 0)
    return count / (time.process_time() - started)


def weighted_rank(rank, values, barrier):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    barrier.wait()
    barrier.wait()
    sampler = onecopy.DistributedSampler(range(WEIGHTS), RANKS, rank, weights=values)
    indices_per_second(sampler, 100_000)
    barrier.wait()
    barrier.wait()
    if rank == 0:
        rate = max(indices_per_second(sampler) for _ in range(3))
        # Torch's sampler takes no more than 2^24 weights.
        stock = indices_per_second(data.WeightedRandomSampler(values[: 1 << 24], 4_000_000))
        figure = f"{rate / 1e6:.1f} million a second; WeightedRandomSampler, of 2^24, {stock / 1e6:.1f}"
        sys.exit(not check("weighted indices in a rank", figure, rate >= 2e6, "at least 2 million"))


def weights():
    values, barrier = (
        np.random.default_rng(0).random(WEIGHTS, np.float32),
        fork.Barrier(RANKS + 1, timeout=120),
    )
    onecopy.DistributedSampler(range(1), weights=[1])  # Imports, once for all the ranks.
    ranks = [fork.Process(target=weighted_rank, args=(rank, values, barrier)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    barrier.wait()
    before = kernel_bytes()
    barrier.wait()
    barrier.wait()
    each = (kernel_bytes() - before) / WEIGHTS
    barrier.wait()
    for rank in ranks:
        rank.join()
    met = each <= 12 and not any(rank.exitcode for rank in ranks)
    check("100 million weights, 8 ranks", f"{each:.1f} bytes a weight on the machine", met, "at most 12")


class Volumes(data.Dataset):
    """As large as the limit."""

    def __init__(self, sample_bytes):
        self.sample_bytes = sample_bytes

    def __len__(self):
        return LIMIT_BYTES // self.sample_bytes

    def __getitem__(self, index):
        return np.full(self.sample_bytes, index % 256, np.uint8), index


def train_in(group, sample_bytes, batch_size, thread_safe):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    torch.set_num_threads(1)
    ballast = np.ones(300 << 20, np.uint8)  # What importing torch takes, which a fork leaves outside.
    dataset = onecopy.cache(Volumes(sample_bytes), "volumes", thread_safe=thread_safe)
    loader = onecopy.Loader(dataset, batch_size, shuffle=True, num_workers=4)
    for _ in range(2):
        for volumes, labels in loader:
            assert volumes[:, -1].equal(labels.byte())
            time.sleep(0.02)
    del ballast


def limit():
    group = next(group_folders("memory")) / f"onecopy-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        next(filter(Path.exists, [group / "memory.max", group / "memory.limit_in_bytes"])).write_text("1G")
        for megabytes, batch_size in (10, 4), (10, 6), (25, 2), (25, 4), (50, 1), (50, 2):
            for thread_safe in (False, True):
                job = fork.Process(target=train_in, args=(group, megabytes * 10**6, batch_size, thread_safe))
                job.start()
                job.join()
                what = f"batches of {batch_size} x {megabytes} MB under 1 GiB, {thread_safe=}"
                check(what, f"exit status {job.exitcode}", job.exitcode == 0, "not killed")
    finally:
        with suppress(OSError):
            group.rmdir()


if __name__ == "__main__":
    for part in sys.argv[1:] or ["start", "weights", "limit"]:
        {"start": start, "weights": weights, "limit": limit}[part]()
    finish()
