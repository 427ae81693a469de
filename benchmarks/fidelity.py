"""How far fused steps lie from their library's on real photos, under one seed.

    python benchmarks/fidelity.py PHOTOS

Each row gives the share of values that differ at all, and the mean difference of all images and of the worst.
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from common import check, finish
from PIL import Image
from recipes import FLOATS, MEAN, STD, simclr_view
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
# A step that follows a crop, and the share of its values that may differ.
EXACT = {
    "ColorJitter without hue": (t.ColorJitter(0.4, 0.4, 0.4), 0),
    "hue alone": (t.ColorJitter(hue=0.1), 0.002),
    "hue alone, any turn": (t.ColorJitter(hue=0.5), 0.002),
    "Grayscale": (t.Grayscale(3), 0),
    "RandomPosterize": (t.RandomPosterize(4, 1), 0),
    "RandomSolarize": (t.RandomSolarize(128, 1), 0),
    "RandomInvert": (t.RandomInvert(1), 0),
    "RandomAutocontrast": (t.RandomAutocontrast(1), 0),
    "RandomEqualize": (t.RandomEqualize(1), 0),
    "RandomAdjustSharpness": (t.RandomAdjustSharpness(1.7, 1), 0),
    "Normalize": (t.Compose(FLOATS), 0),
    "Normalize, v2": (
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
        0,
    ),
    "Normalize and RandomErasing": (t.Compose([*FLOATS, t.RandomErasing(1)]), 0),
}
AFTER_A_CROP = {
    "ColorJitter": t.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "ColorJitter, strong": t.ColorJitter(0.8, 0.8, 0.8, 0.5),
    "ColorJitter of a tensor": v2.Compose([v2.ToImage(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)]),
    "RandomPhotometricDistort": v2.RandomPhotometricDistort(),
    "GaussianBlur": t.GaussianBlur(23),
    "RandomRotation": t.RandomRotation(30),
    "RandomPerspective": t.RandomPerspective(p=1),
    "RandomAffine, bicubic": t.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10, BICUBIC),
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
    return np.asarray(transform(image)).astype(np.float32)


def report(what, transform, images, worst_allowed, share_allowed=None):
    fast, errors, shares = onecopy.fuse(transform), [], []
    for each in enumerate(images):
        difference = np.abs(seeded(fast, *each) - seeded(transform, *each))
        errors.append(difference.mean())
        shares.append(np.count_nonzero(difference) / difference.size)
    mean, worst, share = np.mean(errors), max(errors), np.mean(shares)
    met, target = mean <= 1 and worst <= worst_allowed, f"1 and {worst_allowed}, of 255"
    if share_allowed is not None:
        met, target = met and share <= share_allowed, percent(share_allowed)
    figure = f"{percent(share)} unlike, mean {mean:.2f}, worst image {worst:.2f}"
    is_fused = "as written" not in fast.explain()
    check(what, figure if is_fused else "not fused", met and is_fused, target)


def percent(share):
    return f"{100 * share:.2g}%" if share else "none"


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    torch.set_num_threads(1)
    paths = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    photos = [Image.open(path).convert("RGB") for path in paths[:200]]
    print(f"       {len(photos)} photos, {extension.describe()}")
    for name, step in RESIZES.items():
        report(name, step, photos, 0.5)
    for name, (step, share) in EXACT.items():
        report(name, t.Compose([t.RandomResizedCrop(224), step]), photos, 4, share)
    for name, step in AFTER_A_CROP.items():
        report(name, t.Compose([t.RandomResizedCrop(224), step]), photos, 4)
    for name, recipe in RECIPES.items():
        report(name, recipe, photos, 4)
    finish()
