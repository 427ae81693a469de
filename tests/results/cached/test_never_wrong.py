"""Random sources with random changes between passes, against the same sources without a cache."""

import argparse
import random

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision import transforms as v1

import onecopy

SHADE = 0
TABLES = {
    "list": list,
    "array": np.array,
    "tensor": torch.tensor,
    "frame": lambda labels: pd.DataFrame({"label": labels}),
    "rows": lambda labels: [{"label": label} for label in labels],
    "dict": lambda labels: dict(enumerate(labels)),
}


class Drawn:
    brightness = 0

    def __init__(self, kind, length, transform):
        self.kind, self.table, self.transform = kind, TABLES[kind](range(length)), transform
        self.config, self.epoch, self.mode = argparse.Namespace(side=12, options={"tint": 0}), 0, "plain"

    def __len__(self):
        return len(self.table)

    def label(self, index):
        row = self.table.iloc[index] if self.kind == "frame" else self.table[index]
        return int(row["label"] if self.kind in ("frame", "rows") else row)

    def relabel(self, index, label):
        if self.kind == "rows":
            self.table[index]["label"] = label
        else:
            getattr(self.table, "iloc", self.table)[index] = label

    def __getitem__(self, index):
        colour = index % 256, self.config.options["tint"] + self.brightness, SHADE
        image = Image.new("RGB", (self.config.side,) * 2, colour)
        if self.mode == "noisy":
            image.putpixel((5, 5), tuple(np.random.default_rng((self.epoch, index)).integers(256, size=3)))
        return self.transform(image), self.label(index)


def steps(rng):
    """A flip that never happens splits the transform, and leaves the pixels certain."""
    return v1.Compose(
        [
            v1.Resize((side := rng.randrange(9, 14), side)),
            v1.RandomHorizontalFlip(0),
            v1.CenterCrop(8),
            v1.ToTensor(),
        ]
    )


def change(rng, source, fold, patch):
    number, (resize, _, crop, *_) = rng.randrange(1, 100), source.transform.transforms
    rng.choice(
        [
            lambda: None,
            lambda: source.relabel(rng.choice(fold.indices) % len(source), number),
            lambda: setattr(source, "table", TABLES[source.kind](range(number, number + len(source) + 1))),
            lambda: setattr(source.config, "side", 12 + number % 9),
            lambda: source.config.options.update(tint=number),
            lambda: setattr(source, "epoch", number),
            lambda: setattr(source, "mode", "noisy" if source.mode == "plain" else "plain"),
            lambda: setattr(source, "transform", steps(rng)),
            lambda: setattr(resize, "size", (9 + number % 5,) * 2),
            lambda: setattr(crop, "size", (4 + number % 5,) * 2),
            lambda: source.transform.transforms.append(v1.Normalize(0.5, 2)),
            lambda: patch.setattr(Drawn, "brightness", number),
            lambda: patch.setitem(globals(), "SHADE", number),
            lambda: setattr(fold, "indices", rng.sample(range(30), 20)),
            lambda: fold.indices.append(number % 30),
        ]
    )()


@pytest.mark.filterwarnings("ignore::onecopy.OnecopyWarning")
@pytest.mark.parametrize("seed", range(24))
def test_every_pass_gives_the_batches_of_the_source(seed, name, monkeypatch):
    rng = random.Random(seed)
    source = Drawn(list(TABLES)[seed % len(TABLES)], rng.choice([30, 300, 3000]), steps(rng))
    fold = Subset(rng.choice([source, ConcatDataset([source])]), rng.sample(range(30), 20))
    dataset = onecopy.cache(fold, name, version=rng.choice([None, 1]))
    loaders = [
        kind(dataset, 8, num_workers=count) for kind in (DataLoader, onecopy.Loader) for count in (0, 1)
    ]
    hits = 0
    for _ in range(8):
        for _ in range(rng.randrange(3)):
            change(rng, source, fold, monkeypatch)
        expected = list(DataLoader(fold, 8))
        for repeat in range(rng.randrange(1, 3)):
            hits += repeat and onecopy.stats(dataset).cached
            torch.testing.assert_close(list(rng.choice(loaders)), expected)
    assert hits
