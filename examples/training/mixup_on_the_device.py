"""MixUp and CutMix on data/train, in the training loop.

In a `collate_fn` they would move the work from threads to processes, and send floats to the GPU, not bytes.
"""

import torch
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
train = onecopy.ImageFolder("data/train", augment, size=256)
loader = onecopy.Loader(train, 4, shuffle=True, device="cuda" if torch.cuda.is_available() else "cpu")
classes = len(train.classes)
mix = v2.RandomChoice([v2.MixUp(alpha=0.2, num_classes=classes), v2.CutMix(num_classes=classes)])

for images, labels in loader:
    images, labels = mix(images, labels)

print(loader.explain())
print(f"A batch has images of {tuple(images.shape)} and labels of {tuple(labels.shape)}.")
