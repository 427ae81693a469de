"""A dataset of random numbers. Spawned workers import this, so it needs no library but torch and NumPy."""

import random

import numpy as np
import torch
from torch.utils import data


class Draws(data.Dataset):
    """Gives what its generators draw, or else the global ones of some libraries."""

    def __init__(self, *sources):
        self.sources = list(sources)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([draw(each) for each in self.sources], dtype=torch.float64), index


def draw(source):
    if isinstance(source, str):
        return {"torch": lambda: torch.rand(()).item(), "numpy": np.random.rand, "python": random.random}[
            source
        ]()
    if isinstance(source, torch.Generator):
        return torch.rand((), generator=source).item()
    if hasattr(source, "py_random"):
        # It is Albumentations'.
        return source(image=np.full((4, 4, 3), 0.5, np.float32))["image"].sum().item()
    return source(torch.zeros(1, 4, 4)).sum().item() if callable(source) else source.random()
