"""Random triplets from data/train. Each image is decoded once.

To hold smaller images, write `train.loader = onecopy.memoize(train.loader, size=256)` in place of `cache`.
"""

import random

from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import onecopy


class Triplets(ImageFolder):
    def __getitem__(self, index):
        anchor, label = self.samples[index]
        positive = random.choice([path for path, other in self.samples if other == label])
        negative = random.choice([path for path, other in self.samples if other != label])
        return [self.transform(self.loader(path)) for path in (anchor, positive, negative)]


train = Triplets("data/train", v2.Compose([v2.RandomResizedCrop(32), v2.PILToTensor()]))
train = onecopy.cache(train, "triplets")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
