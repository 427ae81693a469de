"""A small CNN trained with DataLoader and with Loader, from several seeds each.

    python benchmarks/accuracy.py PHOTOS [--seeds 5]

Each of 20 photos is a class. The net learns from augmented crops, and is tested on fixed crops that
torchvision makes, so a difference in the loaders' pixels or draws would show as one in accuracy.
"""

import argparse
import statistics
import tempfile

import torch
from common import check, copy_photos, finish
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as t

import onecopy

CLASSES, EPOCHS, SIZE = 20, 6, 96
CROP = t.RandomResizedCrop(32)
FLOATS = t.Compose([t.ToTensor(), t.Normalize([0.5] * 3, [0.25] * 3)])
AUGMENT = t.Compose([CROP, t.RandomHorizontalFlip(), t.TrivialAugmentWide(), FLOATS, t.RandomErasing(0.25)])


def accuracy(loader, test):
    def block(before, after):
        return nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())

    model = nn.Sequential(
        block(3, 16),
        block(16, 32),
        block(32, 64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
    )
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        return 100 * (model.eval()(test[0]).argmax(1) == test[1]).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = copy_photos(args.photos, scratch, CLASSES, classes=CLASSES)
        # The stock side resizes once too, so that both loaders start from the same pixels.
        photos = list(datasets.ImageFolder(folder, t.Resize(SIZE)))
        torch.manual_seed(1234)
        test = torch.utils.data.default_collate(
            [(FLOATS(CROP(image)), label) for image, label in photos * 100]
        )
        stock = datasets.DatasetFolder(
            folder,
            {path: image for (path, _), (image, _) in zip(datasets.ImageFolder(folder).samples, photos)}.get,
            ".jpg",
            AUGMENT,
        )
        ours = onecopy.ImageFolder(folder, AUGMENT, size=SIZE)
        results = {}
        for name, kind, dataset in (("DataLoader", DataLoader, stock), ("Loader", onecopy.Loader, ours)):
            scores = []
            for seed in range(args.seeds):
                torch.manual_seed(seed)
                repeated = torch.utils.data.ConcatDataset([dataset] * 100)
                scores.append(accuracy(kind(repeated, 50, shuffle=True, num_workers=1), test))
            results[name] = statistics.mean(scores), statistics.stdev(scores)
            print(f"       {name}: {results[name][0]:.1f}% ± {results[name][1]:.1f} over {args.seeds} seeds")
    (theirs, spread), (own, own_spread) = results.values()
    check(
        "accuracy",
        f"{own - theirs:+.1f} points",
        abs(own - theirs) <= 2 * max(spread, own_spread),
        "two standard deviations",
    )
    finish()
