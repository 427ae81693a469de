"""torchvision's VOC in data/VOCdevkit. Each image is cached with its mask, after the resize."""

from torchvision.datasets import VOCSegmentation, wrap_dataset_for_transforms_v2
from torchvision.transforms import v2

import onecopy

steps = v2.Compose([v2.Resize(48), v2.RandomCrop(32), v2.RandomHorizontalFlip(), v2.ToImage()])
train = wrap_dataset_for_transforms_v2(VOCSegmentation("data", image_set="train", transforms=steps))
train = onecopy.cache(train, "voc")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
