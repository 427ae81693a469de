"""What it costs `cache` to fill, to follow its source and to check its hits.

python benchmarks/checked.py PHOTOS
"""

import multiprocessing
import resource
import sys
import tempfile
from collections import deque

import numpy as np
import torch
from common import check, copy_photos, finish, read_all
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import onecopy

PHOTOS, ROWS, PASSES, WORKERS = 2000, 50_000, 4, 2
LAST_STEPS = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
FIRST_STEPS = {
    "whole photos": [transforms.RandomResizedCrop(224)],
    "photos at 256": [transforms.Resize(256), transforms.RandomCrop(224)],
}


def cpu_seconds(dataset):
    """Return the user and system time of one epoch, in the trainer and its workers."""

    def now():
        return sum(
            sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
        )

    started = now()
    deque(DataLoader(dataset, 32, shuffle=True, num_workers=WORKERS), 0)
    return now() - started


def first_epoch(photos):
    with tempfile.TemporaryDirectory() as root:
        copy_photos(photos, root, PHOTOS)
        read_all(root)
        for what, steps in FIRST_STEPS.items():
            source = datasets.ImageFolder(root, transforms.Compose(steps + LAST_STEPS))
            rounds = [(cpu_seconds(source), cpu_seconds(onecopy.cache(source, "first"))) for _ in range(5)]
            stock, ours = np.median(rounds, axis=0)
            figure = f"{ours / stock:.2f} times ({1e3 * ours / PHOTOS:.2f} and {1e3 * stock / PHOTOS:.2f} ms)"
            check(f"CPU of the first epoch over stock's, {what}", figure, ours <= 1.15 * stock, 1.15)


class Counted:
    def __init__(self):
        self.loads = multiprocessing.Value("q", 0)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        with self.loads.get_lock():
            self.loads.value += 1
        return np.full(20, index, np.float32)


def later_loads():
    for kind, processes in ((DataLoader, WORKERS), (onecopy.Loader, 1)):
        source = Counted()
        loader = kind(
            onecopy.cache(source, f"loads of {kind.__name__}"), 256, shuffle=True, num_workers=WORKERS
        )
        deque(loader, 0)
        source.loads.value = 0
        for _ in range(PASSES):
            deque(loader, 0)
        loads, most = source.loads.value, PASSES * (processes + ROWS // 1000)
        check(f"loads in {PASSES} later passes of {ROWS:,}, {kind.__name__}", loads, loads <= most, most)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first_epoch(sys.argv[1])
    later_loads()
    finish()
