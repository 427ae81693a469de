"""Datasets for the tests of `run` and `install`, in a module so that spawned workers can import them."""

from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset

from onecopy.readers import reading

UNSERVED, LATER_EPOCH, FIRST_EPOCH = 0, 1, 2


def state():
    """Tell how the readers that this thread calls are served, and count as a read by one."""
    if (now := reading.current.get()) is None:
        return UNSERVED
    now.tally.counts["hit", "a test"] += 1
    return FIRST_EPOCH if now.is_first_epoch else LATER_EPOCH


class States(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return state()


class Stream(IterableDataset):
    def __iter__(self):
        at_start = state()  # This runs when the fetcher is made.
        return ((at_start, state()) for _ in range(4))


class Files(Dataset):
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(map(str, Path(root).rglob("*.jpg"))), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB")), index


class Endless(DataLoader):
    """Keeps one iterator over an endless sampler, as Ultralytics' and timm's loaders do."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._batches = self.batch_sampler
        object.__setattr__(self, "batch_sampler", _Repeating(self._batches))
        self.iterator = super().__iter__()

    def __iter__(self):
        return (next(self.iterator) for _ in range(len(self._batches)))


class _Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


def states(loader):
    return torch.cat([torch.as_tensor(batch).flatten() for batch in loader]).tolist()


def report_states(rank, folder):
    """What a rank of `mp.spawn` runs."""
    Path(folder, f"rank{rank}").write_text(str(states(DataLoader(States(), 5))))
