"""Mosaics of four random images in data/train. Each image is decoded once, whichever mosaics use it.

To cache the resize too, put `@onecopy.memoize` on `load_image` in place of `cache`.
"""

import random
from pathlib import Path

import cv2
import numpy as np

import onecopy


class Mosaics:
    def __init__(self, root, size):
        self.paths, self.size = sorted(map(str, Path(root).glob("*/*"))), size

    def __len__(self):
        return len(self.paths)

    def load_image(self, index):
        return cv2.resize(cv2.imread(self.paths[index]), (self.size, self.size))

    def __getitem__(self, index):
        a, b, c, d = map(self.load_image, [index, *random.choices(range(len(self)), k=3)])
        return np.vstack([np.hstack([a, b]), np.hstack([c, d])])


train = Mosaics("data/train", 32)
train = onecopy.cache(train, "mosaics")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
