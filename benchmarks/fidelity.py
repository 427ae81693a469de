"""How far fused steps lie from their library's on real photos, under one seed.

python benchmarks/fidelity.py PHOTOS
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from common import check, finish
from PIL import Image
from recipes import simclr_view
from timm.data import create_transform
from torchvision import transforms as t
from torchvision.transforms import v2

import onecopy
from onecopy.transforms.imaging import extension

BILINEAR, BICUBIC = t.InterpolationMode.BILINEAR, t.InterpolationMode.BICUBIC
TIMM = {"is_training": True, "interpolation": "bicubic", "normalize": False}

RESIZES = {
    "random crop to 224": t.RandomResizedCrop(224),
    "random crop to 64": t.RandomResizedCrop(64),
    "random crop to 224, bicubic": t.RandomResizedCrop(224, interpolation=BICUBIC),
    "Resize(256)": t.Resize(256),
    "Resize(256) of a tensor": v2.Compose([v2.ToImage(), v2.Resize(256)]),
}
AFTER_A_CROP = {
    "ColorJitter": t.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "ColorJitter, strong": t.ColorJitter(0.8, 0.8, 0.8, 0.5),
    "ColorJitter of a tensor": v2.Compose([v2.ToImage(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
    "RandomPhotometricDistort": v2.RandomPhotometricDistort(),
    "GaussianBlur": t.GaussianBlur(23),
    "RandomAffine, bilinear": t.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10, BILINEAR),
    "TrivialAugmentWide": t.TrivialAugmentWide(),
    "TrivialAugmentWide, bilinear": t.TrivialAugmentWide(interpolation=BILINEAR),
    "RandAugment": t.RandAugment(),
    "RandAugment of a tensor": v2.Compose([v2.ToImage(), v2.RandAugment(interpolation=BILINEAR)]),
    "AutoAugment": t.AutoAugment(),
    "jitter, blur and solarize": t.Compose(
        [t.ColorJitter(0.4, 0.4, 0.2, 0.1), t.GaussianBlur(9), t.RandomSolarize(128, 1.0)]
    ),
}
RECIPES = {
    "SimCLR": t.Compose(simclr_view()),
    "timm, rand-m9-mstd0.5-inc1": create_transform(224, auto_augment="rand-m9-mstd0.5-inc1", **TIMM),
    "timm, original": create_transform(224, auto_augment="original", **TIMM),
    "timm, 3a": create_transform(224, auto_augment="3a", **TIMM),
}


def seeded(transform, seed, image):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
    return np.asarray(transform(image)).astype(np.int16)


def report(what, transform, images, worst_allowed):
    fast = onecopy.fuse(transform)
    errors = [np.abs(seeded(fast, *each) - seeded(transform, *each)).mean() for each in enumerate(images)]
    mean, worst = np.mean(errors), max(errors)
    met = mean <= 1 and worst <= worst_allowed and "as written" not in fast.explain()
    check(what, f"mean {mean:.2f}, worst image {worst:.2f}", met, f"1 and {worst_allowed}, of 255")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = [Image.open(path).convert("RGB") for path in paths[:200]]
    print(f"       {len(photos)} photos, {extension.describe()}")
    for name, step in RESIZES.items():
        report(name, step, photos, 0.5)
    for name, step in AFTER_A_CROP.items():
        report(name, t.Compose([t.RandomResizedCrop(224), step]), photos, 4)
    for name, recipe in RECIPES.items():
        report(name, recipe, photos, 4)
    finish()
