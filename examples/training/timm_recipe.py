"""timm's recipe on data/train and data/val, in place of `create_dataset` and `create_loader`.

In timm's train.py, also pass --no-prefetcher: `Loader` moves and normalises the batches, and the script
then applies `Mixup` itself.
"""

import timm.data
import torch

import onecopy

device = "cuda" if torch.cuda.is_available() else "cpu"
augment = timm.data.create_transform(
    224,
    is_training=True,
    auto_augment="rand-m9-mstd0.5-inc1",
    interpolation="bicubic",
    re_prob=0.25,
    re_mode="pixel",
)
train = onecopy.ImageFolder("data/train", augment, size=256, interpolation="bicubic")
loader = onecopy.Loader(train, 4, sampler=onecopy.DistributedSampler(train), drop_last=True, device=device)
mixup_fn = timm.data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=len(train.classes))

for images, labels in loader:
    images, labels = mixup_fn(images, labels)
print(loader.explain())

# For evaluation, `size` is the side that timm resizes to. The pixels are then timm's own.
center = timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.875)
validation = onecopy.ImageFolder("data/val", center, size=int(224 / 0.875), interpolation="bicubic")
in_order = onecopy.DistributedSampler(validation, shuffle=False, pad=False)
first_batch = next(iter(onecopy.Loader(validation, 4, sampler=in_order, device=device)))

# timm sorts class folders as numbers (2, 10), and onecopy as text (10, 2). This keeps timm's labels.
listing = timm.data.create_dataset("", "data/train").reader.samples
train = onecopy.ImageList(listing, transform=augment, size=256, interpolation="bicubic")
