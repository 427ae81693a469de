"""Loader beside stock DataLoader, on the recipes that people train with. Each has two workers.

    python benchmarks/recipes.py PHOTOS [CASE ...] [--rounds 3] [--images 640]

Each contender has a process of its own. They take turns, and each figure is the median of its rounds.
FFCV, DALI and SPDL join the case `jitter` where they are installed.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import peers
import psutil
import torch
from common import check, copy_photos, finish, in_own_process
from loader import BATCH, race
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Dataset
from torchvision import datasets, tv_tensors
from torchvision import transforms as t
from torchvision.transforms import v2

import onecopy
from onecopy.transforms.imaging import extension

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


def stack_floats(samples):
    images, labels = zip(*samples)
    return torch.stack(images), torch.tensor(labels)


def albumentations_recipe():
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import albumentations as A

    cv2.setNumThreads(0)  # As Albumentations advises under a DataLoader.
    steps = [A.Resize(256, 256), A.RandomCrop(224, 224), A.HorizontalFlip(), A.Normalize(), A.ToTensorV2()]
    return A.Compose(steps)


class ReadByOpenCV(Dataset):
    def __init__(self, folder, transform):
        self.samples, self.transform = datasets.ImageFolder(folder).samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        image = cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)
        return self.transform(image=image)["image"], label


def after_crop(*steps):
    return lambda: t.Compose([*CROP, *steps])


# A case: what makes its transform, and the target over stock.
CASES = {
    "jitter": (after_crop(t.ColorJitter(0.4, 0.4, 0.4, 0.1), *FLOATS), 16),
    "timm": (timm_recipe, 16),
    "two-views": (TwoViews, 25),
    "masks": (with_masks, 22),
    "lambda": (after_crop(t.Lambda(lambda image: image), *FLOATS), 14),
    "collate-floats": (after_crop(*FLOATS), 16),
    "collate-bytes": (after_crop(), 7),
    "albumentations": (albumentations_recipe, 10),
    "randaugment": (after_crop(t.RandAugment(), *FLOATS, t.RandomErasing()), None),
    "trivial": (after_crop(t.TrivialAugmentWide(), *FLOATS, t.RandomErasing()), None),
    "uncached": (after_crop(*FLOATS), 1.4),
}
OWN_DATASETS = {"masks": Segmentation, "albumentations": ReadByOpenCV}
COLLATE_FNS = {"collate-floats": stack_floats, "collate-bytes": stack_bytes}
PEERS = {
    "FFCV, from pixels at 256, without hue": ("ffcv", "raw"),
    "DALI on the CPU, from the original JPEGs": ("dali", "files"),
    "SPDL, from the original JPEGs, with FFmpeg's eq and hue": ("spdl", "files"),
}


def epochs(folder, case, is_ours, size=256, repeats=4):
    transform, is_cached = CASES[case][0](), is_ours and case != "uncached"
    if case in OWN_DATASETS:
        dataset = OWN_DATASETS[case](folder, transform)
        dataset = onecopy.cache(dataset, f"benchmark-{case}") if is_cached else dataset
    elif is_cached:
        dataset = onecopy.ImageFolder(folder, transform, size=size)
    else:
        dataset = datasets.ImageFolder(folder, transform)
    if is_cached:
        onecopy.warm(dataset, progress=False)
        dataset = ConcatDataset([dataset] * repeats)  # So that a start weighs no more than for stock.
    options = {"num_workers": 2, "persistent_workers": True, "collate_fn": COLLATE_FNS.get(case)}
    loader = (onecopy.Loader if is_ours else DataLoader)(dataset, BATCH, True, **options)
    return lambda: sum(len(batch[1]) for batch in loader)


def rivals(folder, scratch):
    """Two of the peers decode the original files, so ours runs that way too."""
    found = {
        label: (getattr(peers, peer), folder, scratch, mode, True)
        for label, (peer, mode) in PEERS.items()
        if peers.installed(peer)
    }
    return found and {**found, "onecopy, from the original JPEGs": (epochs, folder, "jitter", True, None)}


def run_case(case, folder, scratch, rounds):
    others = rivals(folder, scratch) if case == "jitter" else {}
    contenders = {"stock": (epochs, folder, case, False), "onecopy": (epochs, folder, case, True)}
    rates, target = race(contenders | others, rounds, folder), CASES[case][1]
    ratio = rates["onecopy"] / rates["stock"]
    figure = f"{ratio:.1f} times stock, {rates['onecopy']:,.0f} and {rates['stock']:,.0f} images/s"
    if target is None:
        print(f"       {case}: {figure}", flush=True)
    else:
        check(case, figure, ratio >= target, target)
    for label in others:
        print(
            f"         {label}: {rates[label] / rates['stock']:.1f} times stock, {rates[label]:,.0f} images/s"
        )


def cpu_micros(folder, case, rounds):
    """Return an image's CPU time in all threads, outside the extension's `render` and inside it."""
    render, inside = extension.kernels.render, []

    def timed_render(rows, *arguments):
        render(rows[:0], *arguments)  # It holds the GIL while it takes its arguments, so that counts too.
        started = time.thread_time()
        try:
            return render(rows, *arguments)
        finally:
            inside.append(time.thread_time() - started)

    extension.kernels.render = timed_render
    epoch = epochs(folder, case, True, repeats=32)
    epoch()
    if psutil.Process().children():
        return None
    turns = []
    for _ in range(rounds):
        inside.clear()
        started = time.process_time()
        count = epoch()
        seconds = time.process_time() - started
        turns.append(((seconds - sum(inside)) / count * 1e6, sum(inside) / count * 1e6))
    return statistics.median_low(turns)


def run_gil(folder, rounds):
    """`render` releases the GIL, so all other CPU time of whole epochs is counted as holding it."""
    for case in ("jitter", "timm"):
        what = f"{case}, an image holds the GIL"
        if micros := extension.kernels and in_own_process(cpu_micros, folder, case, rounds):
            check(what, f"{micros[0]:.1f} of {sum(micros):.0f} µs", micros[0] <= 8, 8)
        else:
            check(what, "not measured, since the extension did not run on threads", False, 8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("cases", nargs="*", default=[*CASES, "gil"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, default=640)
    args = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        images = copy_photos(args.photos, f"{scratch}/images", args.images)
        if "masks" in args.cases:
            write_masks(images)
        for case in args.cases:
            if case == "gil":
                run_gil(images, args.rounds)
            else:
                run_case(case, images, scratch, args.rounds)
    finish()
