"""A preset like those of torchvision's references/classification, on data/train. Pass it as it is."""

import torch
from torchvision.transforms import v2

import onecopy


class PresetTrain:
    def __init__(self, crop_size):
        steps = [v2.RandomResizedCrop(crop_size), v2.RandomHorizontalFlip(), v2.TrivialAugmentWide()]
        steps += [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]
        steps += [v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), v2.RandomErasing(0.1)]
        self.transforms = v2.Compose([*steps, v2.ToPureTensor()])

    def __call__(self, image):
        return self.transforms(image)


train = onecopy.ImageFolder("data/train", PresetTrain(176), size=256)
loader = onecopy.Loader(train, 4, sampler=torch.utils.data.RandomSampler(train))
images, labels = next(iter(loader))
print(loader.explain())
print(f"A batch has images of {tuple(images.shape)} and labels of {tuple(labels.shape)}.")
