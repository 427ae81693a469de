"""A dataset that mixes four random photos in each sample, and decodes each photo once for all workers.

    python examples/memoized_mosaics.py FOLDER

No sample comes twice, so `cache` could hold only the files. `memoize` caches the resize too.
"""

import random
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import onecopy


class Mosaics(Dataset):
    def __init__(self, folder, side=160):
        suffixes = (".jpg", ".jpeg", ".png")
        self.paths = sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in suffixes)
        self.side = side

    def __len__(self):
        return len(self.paths)

    @onecopy.memoize
    def load(self, path):
        return np.array(Image.open(path).convert("RGB").resize((self.side, self.side)))

    def __getitem__(self, index):
        a, b, c, d = map(self.load, [self.paths[index], *random.choices(self.paths, k=3)])
        return np.vstack([np.hstack([a, b]), np.hstack([c, d])])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    dataset = Mosaics(sys.argv[1])
    for epoch in range(2):
        count = sum(map(len, DataLoader(dataset, batch_size=16, shuffle=True, num_workers=2)))
        print(f"epoch {epoch}: {count} mosaics, from {onecopy.stats(dataset.load).cached} cached photos")
