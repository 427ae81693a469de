"""A pretrained ResNet's answers on real photos, through DataLoader and through each of Loader's stores.

    python benchmarks/accuracy.py PHOTOS [--images 1000]

PHOTOS are ImageNet's, in class folders. Each has its WordNet id, such as n01440764, in its name or in its
folder's. The model comes from the Hugging Face Hub. A last case resizes without antialiasing, to show that
so small a fault is noticed.
"""

import argparse
import random
import re
import sys

import numpy as np
import timm
import torch
from common import check, finish
from torch.utils.data import DataLoader, Subset
from torchvision import datasets
from torchvision import transforms as t

import onecopy

MODEL, BATCH = "resnet18.a1_in1k", 50
NORMALIZE = t.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
EVALUATE = t.Compose([t.Resize(256), t.CenterCrop(224), t.ToTensor(), NORMALIZE])
ALIASED = t.Compose([t.ToTensor(), t.Resize(256, antialias=False), t.CenterCrop(224), NORMALIZE])
AUGMENT = timm.data.create_transform(
    224, is_training=True, auto_augment="rand-m9-mstd0.5-inc1", interpolation="bicubic", re_prob=0.25
)
# A store's options, and the least share of answers that must be DataLoader's.
STORES = {
    "file": ({}, 0.995),
    "pixels": ({"size": 256}, 0.995),
    "jpeg": ({"size": 256, "store": "jpeg"}, 0.9),
}
MOST_POINTS_LOST = 2


def labels_of(paths):
    classes = {name: label for label, name in enumerate(timm.data.ImageNetInfo().label_names())}
    names = [re.findall(r"n\d{8}", path) for path in paths]
    if not all(found and found[-1] in classes for found in names):
        sys.exit("each photo needs the WordNet id of an ImageNet class in its path")
    return torch.tensor([classes[found[-1]] for found in names])


@torch.inference_mode()
def answers(model, kind, dataset, indices):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return torch.cat([model(images).argmax(1) for images, _ in kind(Subset(dataset, indices), BATCH)])


def compare(what, ours, theirs, labels, is_met, target):
    agreement, top1, stock_top1 = (
        (first == second).float().mean().item()
        for first, second in ((ours, theirs), (ours, labels), (theirs, labels))
    )
    figure = f"top-1 {top1:.1%} beside DataLoader's {stock_top1:.1%}, {agreement:.1%} of answers the same"
    check(what, figure, is_met(agreement, 100 * (stock_top1 - top1)), target)


def at_least(share):
    def is_met(agreement, points_lost):
        return agreement >= share and points_lost <= MOST_POINTS_LOST

    return is_met, f"{share:.1%} the same, and at most {MOST_POINTS_LOST} points lost"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--images", type=int, default=1000)
    args = parser.parse_args()
    stock = datasets.ImageFolder(args.photos, EVALUATE)
    indices = sorted(random.Random(0).sample(range(len(stock)), min(args.images, len(stock))))
    labels = labels_of([stock.samples[index][0] for index in indices])
    model = timm.create_model(MODEL, pretrained=True).eval()
    print(f"       {MODEL} on {len(indices)} photos")

    def by_stock(transform):
        return answers(model, DataLoader, datasets.ImageFolder(args.photos, transform), indices)

    expected = by_stock(EVALUATE)
    for store, (options, share) in STORES.items():
        dataset = onecopy.ImageFolder(args.photos, EVALUATE, **options)
        onecopy.warm(Subset(dataset, indices))
        compare(
            f'store="{store}"',
            answers(model, onecopy.Loader, dataset, indices),
            expected,
            labels,
            *at_least(share),
        )
    compare(
        "fuse of timm's training recipe",
        by_stock(onecopy.fuse(AUGMENT)),
        by_stock(AUGMENT),
        labels,
        *at_least(0.97),
    )
    is_met, _ = at_least(STORES["pixels"][1])
    compare(
        "a wrong resize",
        by_stock(ALIASED),
        expected,
        labels,
        lambda *figures: not is_met(*figures),
        "noticed",
    )
    finish()
