"""Loader beside stock DataLoader, on the recipes that people train with. Each has two workers.

    python benchmarks/recipes.py PHOTOS [CASE ...] [--rounds 3] [--images 640]

Each contender has a process of its own. They take turns, and each figure is the median of its rounds.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import check, copy_photos, finish
from loader import BATCH, race
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import datasets, tv_tensors
from torchvision import transforms as t
from torchvision.transforms import v2

import onecopy

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
CROP = [t.RandomResizedCrop(224), t.RandomHorizontalFlip()]
FLOATS = [t.ToTensor(), t.Normalize(MEAN, STD)]


def timm_recipe():
    from timm.data import create_transform

    policy = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel"}
    return create_transform(224, is_training=True, interpolation="bicubic", **policy)


def simclr_view():
    jitter, blur = t.ColorJitter(0.8, 0.8, 0.8, 0.2), t.GaussianBlur(23)
    return [*CROP, t.RandomApply([jitter], 0.8), t.RandomGrayscale(0.2), t.RandomApply([blur], 0.5)]


class TwoViews:
    def __init__(self):
        self.view = t.Compose([*simclr_view(), *FLOATS])

    def __call__(self, image):
        return [self.view(image), self.view(image)]


def with_masks():
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
    return v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), *floats])


class Segmentation(Dataset):
    """Photos at their own size, each with a PNG mask beside it."""

    def __init__(self, folder, transforms):
        self.paths = sorted(map(str, Path(folder).rglob("*.jpg")))
        self.transforms = transforms

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        mask = tv_tensors.Mask(Image.open(self.paths[index] + ".mask"))
        return self.transforms(image, mask)


def write_masks(folder):
    for seed, path in enumerate(sorted(Path(folder).rglob("*.jpg"))):
        regions = Image.fromarray(np.random.default_rng(seed).integers(21, size=(6, 8), dtype=np.uint8))
        regions.resize(Image.open(path).size, Image.Resampling.NEAREST).save(f"{path}.mask", "PNG")


def stack_bytes(samples):
    """As in NVIDIA's and timm's scripts, which normalise on the GPU."""
    images = torch.empty((len(samples), 3, 224, 224), dtype=torch.uint8)
    for position, (image, _) in enumerate(samples):
        images[position] = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    return images, torch.tensor([label for _, label in samples])


# A case: what makes its transform, and the target over stock.
CASES = {
    "timm": (timm_recipe, 7),
    "two-views": (TwoViews, 10),
    "masks": (with_masks, 10),
    "lambda": (lambda: t.Compose([*CROP, t.Lambda(lambda image: image), *FLOATS]), 9),
    "collate": (lambda: t.Compose(CROP), 7),
    "uncached": (lambda: t.Compose([*CROP, *FLOATS]), 1.4),
}


def epochs(folder, case, is_ours):
    transform, is_cached = CASES[case][0](), is_ours and case != "uncached"
    if case == "masks":
        dataset = Segmentation(folder, transform)
        dataset = onecopy.cache(dataset, "benchmark-masks") if is_cached else dataset
    else:
        dataset = (
            onecopy.ImageFolder(folder, transform, size=256)
            if is_cached
            else datasets.ImageFolder(folder, transform)
        )
    if is_cached:
        onecopy.warm(dataset, progress=False)
        dataset = ConcatDataset([dataset] * 4)  # So that the start of an epoch weighs no more than for stock.
    options = {"num_workers": 2, "persistent_workers": True}
    options["collate_fn"] = stack_bytes if case == "collate" else None
    loader = (onecopy.Loader if is_ours else DataLoader)(dataset, BATCH, True, **options)
    return lambda: sum(len(batch[1]) for batch in loader)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=640)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        images = copy_photos(args.photos, scratch, args.images)
        write_masks(images)
        for case in args.cases:
            contenders = {"stock": (epochs, images, case, False), "onecopy": (epochs, images, case, True)}
            rates, target = race(contenders, args.rounds, images), CASES[case][1]
            ratio = rates["onecopy"] / rates["stock"]
            figure = f"{ratio:.1f} times stock, {rates['onecopy']:,.0f} and {rates['stock']:,.0f} images/s"
            check(case, figure, ratio >= target, target)
    finish()
