"""(float16 array, index, target) samples, many workers, and a few unreadable files.

    python examples/large_arrays.py [FOLDER]

FOLDER holds .npy files of one shape. Without it, the example writes a few of its own. While a large one
runs, `onecopy top` shows what is shared.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader, Dataset

import onecopy


class Spectrograms(Dataset):
    def __init__(self, folder):
        self.paths = sorted(Path(folder).rglob("*.npy"))
        self.targets = [index % 10 for index in range(len(self.paths))]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index]), index, self.targets[index]


def write_samples(folder, count=200):
    for index in range(count):
        np.save(f"{folder}/{index:04}.npy", np.full((128, 128), index, np.float16))
    for index in (17, 101):
        Path(f"{folder}/{index:04}.npy").write_text("cut off")
    return folder


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if sys.argv[1:] else write_samples(scratch)
        dataset = onecopy.cache(Spectrograms(folder), "spectrograms", on_error="substitute")
        print(onecopy.audit(dataset))
        for epoch, make_loader in enumerate([DataLoader, onecopy.Loader]):  # Either reads the same cache.
            loader = make_loader(dataset, batch_size=16, shuffle=True, num_workers=2)
            distinct = {index for _, indices, _ in loader for index in indices.tolist()}
            print(f"epoch {epoch}: {len(distinct)} distinct samples, {onecopy.stats(dataset)}")
