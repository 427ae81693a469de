"""DINO's eight views of each image in data/train. For SimCLR, give `Views` one transform twice.

`Views` is your own code, so it runs in worker processes. The transforms that it calls are fused.
"""

from torchvision import transforms as T

import onecopy


def view(size, scale, blur):
    steps = [T.RandomResizedCrop(size, scale, interpolation=T.InterpolationMode.BICUBIC)]
    steps += [T.RandomHorizontalFlip(), T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8)]
    steps += [T.RandomGrayscale(0.2), T.RandomApply([T.GaussianBlur(9)], blur)]
    return T.Compose([*steps, T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])])


class Views:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        return [transform(image) for transform in self.transforms]


crops = [view(224, (0.4, 1), 1.0), view(224, (0.4, 1), 0.1), *[view(96, (0.05, 0.4), 0.5)] * 6]
train = onecopy.ImageFolder("data/train", Views(crops), size=256)
loader = onecopy.Loader(train, 4, shuffle=True, persistent_workers=True)
views, labels = next(iter(loader))
print(loader.explain())
print("A batch has the views", [tuple(view.shape) for view in views])
