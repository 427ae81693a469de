"""torchvision's COCO in data/coco. Cached boxes keep their format and canvas size."""

from torchvision.datasets import CocoDetection, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import onecopy

steps = v2.Compose([v2.RandomHorizontalFlip(), v2.Resize((32, 32)), v2.ToImage()])
train = wrap_dataset_for_transforms_v2(CocoDetection("data/coco", "data/coco.json", transforms=steps))
train = onecopy.cache(train, "coco")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
