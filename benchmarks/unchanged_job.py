"""The script that `unchanged.py` runs, alone and under `onecopy run`. It knows nothing of onecopy.

    python benchmarks/unchanged_job.py DATASET FOLDER

It prints an empty line when it is ready. For each digit on its input it then runs an epoch of that loader,
and prints a line of figures.
"""

import json
import os
import resource
import sys
import time
from itertools import islice

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
from torchvision import datasets
from torchvision import transforms as t

BATCH, WORKERS = 64, 2
FLIP_AND_FLOATS = [t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize([0.5] * 3, [0.25] * 3)]


class Resizing(Dataset):
    def __init__(self, folder):
        self.rows = datasets.ImageFolder(folder).samples
        self.steps = t.Compose([t.RandomCrop(224), *FLIP_AND_FLOATS])

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = self.rows[index]
        image = Image.open(path).convert("RGB").resize((256, 256), Image.Resampling.LANCZOS)
        return self.steps(image), label


def image_folder(*steps):
    return lambda folder: datasets.ImageFolder(folder, t.Compose([*steps, *FLIP_AND_FLOATS]))


def timm_dataset(folder):
    from timm.data import create_dataset, create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    steps = create_transform(224, is_training=True, interpolation="bicubic", **policy)
    return create_dataset("", folder, transform=steps)


DATASETS = {
    "crop": image_folder(t.RandomResizedCrop(224)),
    "resize-in-getitem": Resizing,
    "resize-in-compose": image_folder(t.Resize(256), t.RandomCrop(224)),
    "timm": timm_dataset,
    "rows": lambda folder: TensorDataset(torch.randn(32_000, 16), torch.arange(32_000)),
}


def ultralytics_loader(folder, cache):
    """As its trainer builds it by default: mosaics of 640 pixels, in batches of 16."""
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_dataloader, build_yolo_dataset

    classes = {"names": {0: "thing"}, "nc": 1, "channels": 3}
    dataset = build_yolo_dataset(get_cfg(overrides={"cache": cache}), folder, 16, classes)
    rank = int(os.environ.get("RANK", -1))
    torch.manual_seed(1 + rank)  # It takes the rank off again, for a shuffle on which the ranks agree.
    return build_dataloader(dataset, 16, WORKERS, rank=rank, device="cpu")


def bytes_from_storage():
    whose = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return 512 * sum(resource.getrusage(who).ru_inblock for who in whose)


def epoch(loader):
    if isinstance(loader.sampler, DistributedSampler):
        loader.sampler.set_epoch(loader.sampler.epoch + 1)
    if getattr(loader, "iterator", None) is not None:  # Ultralytics' workers run ahead between epochs.
        list(islice(loader, WORKERS * loader.prefetch_factor))
    read, started = bytes_from_storage(), time.perf_counter()
    samples = sum(len(batch["img"] if isinstance(batch, dict) else batch[0]) for batch in loader)
    return {"rate": samples / (time.perf_counter() - started), "read": bytes_from_storage() - read}


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    figures = os.dup(1)
    os.dup2(2, 1)  # Libraries print too.
    if is_rank := "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    if name.startswith("ultralytics"):
        loaders = [ultralytics_loader(folder, "ram" if name.endswith("ram") else False)]
    else:
        dataset = DATASETS[name](folder)
        loaders = [
            DataLoader(dataset, BATCH, True, num_workers=workers, persistent_workers=is_persistent)
            for workers, is_persistent in [(WORKERS, False), (WORKERS, True), (0, False)]
        ]
    os.write(figures, b"\n")
    while digit := os.read(0, 1):
        if is_rank:
            torch.distributed.barrier()  # So that each rank takes one digit.
        os.write(figures, json.dumps(epoch(loaders[int(digit)])).encode() + b"\n")
