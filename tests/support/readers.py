"""Functions and datasets to memoize. They live in a module so that spawned processes can import them."""

import os
from collections import Counter
from pathlib import Path

import numpy as np

import onecopy


class Reader:
    """Reads small text files, and logs each read from any process."""

    def __init__(self, folder, count=12):
        self.paths = [str(Path(folder, f"{number}.txt")) for number in range(count)]
        self.journal = str(Path(folder, "journal"))
        self.scale, self.rank = 1, 0

    def create(self):
        for number, path in enumerate(self.paths):
            Path(path).write_text(str(number))
        return self

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index]) + np.random.rand() / 2

    def load(self, path):
        with open(self.journal, "a") as journal:
            journal.write(f"{os.path.basename(path)}\n")
        return np.full(4, self._scaled(int(Path(path).read_text())))

    def load_row(self, index):
        return self.load(self.paths[index])

    def _scaled(self, value):
        return value * self.scale

    def reads(self):
        journal = Path(self.journal)
        return Counter(journal.read_text().split() if journal.exists() else [])


class Decorated(Reader):
    @onecopy.memoize
    def load(self, path):
        return super().load(path)


@onecopy.memoize(version=1)
def read_text(path):
    return Path(path).read_text()
