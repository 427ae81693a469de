"""One rank of `onecopy compare`, under torchrun. Rank 0 prints a line of JSON for each epoch."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import datasets, transforms

from onecopy.cli.diagnostics.top.processes import measure
from onecopy.datasets.images.image_folder import ImageFolder
from onecopy.loader.loader import Loader
from onecopy.loader.samplers import distributed as samplers
from onecopy.memory.inventory import segments_behind

SIZE, BATCH_SIZE = 256, 64


class ListCache(Dataset[Any]):
    """What people write by hand: each rank loads every image into a list, which its workers inherit."""

    def __init__(self, root: str, transform: Callable[[Any], Any], workers: int) -> None:
        source = datasets.ImageFolder(root, transforms.Resize(SIZE))
        loader = DataLoader(source, batch_size=BATCH_SIZE, num_workers=workers, collate_fn=_as_arrays)
        self.samples = [sample for batch in loader for sample in batch]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        pixels, label = self.samples[index]
        return self.transform(Image.fromarray(pixels)), label


def _as_arrays(samples: list[Any]) -> list[Any]:
    return [(np.asarray(image), label) for image, label in samples]


def make_loader(way: str, root: str, workers: int) -> Any:
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(224),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    if way == "onecopy":
        cached = ImageFolder(root, transform, size=SIZE)
        return Loader(cached, BATCH_SIZE, sampler=samplers.DistributedSampler(cached), num_workers=workers)
    dataset = datasets.ImageFolder(root, transform) if way == "stock" else ListCache(root, transform, workers)
    sampler: Any = DistributedSampler(dataset)
    return DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=workers, persistent_workers=True)


def ram_bytes(pids: list[int]) -> int:
    """Count a cache that ONECOPY_DIR has put on a disk as well, since it is read from the page cache."""
    measured = measure(pids)
    caches = segments_behind(measured.descriptors)
    return measured.total_bytes + sum(cache.nbytes for cache in caches if not cache.in_ram)


def main(way: str, root: str, workers: int, epochs: int) -> None:
    dist.init_process_group("gloo")
    dist.barrier()
    started = time.perf_counter()
    loader = make_loader(way, root, workers)
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        images = sum(len(labels) for _, labels in loader)
        dist.barrier()
        seconds = time.perf_counter() - started
        if dist.get_rank() == 0:
            ram = ram_bytes([child.pid for child in psutil.Process(os.getppid()).children(recursive=True)])
            print(
                json.dumps({"images": images * dist.get_world_size(), "seconds": seconds, "ram_bytes": ram}),
                flush=True,
            )
        dist.barrier()
        started = time.perf_counter()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
