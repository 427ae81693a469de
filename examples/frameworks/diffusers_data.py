"""The data of diffusers' training scripts, on data/train. Only the two marked lines change."""

import datasets
import torch
from accelerate import Accelerator
from torchvision import transforms

import onecopy

augment = transforms.Compose([transforms.RandomResizedCrop(32), transforms.ToTensor()])


def preprocess(rows):
    return {
        "pixel_values": [augment(image.convert("RGB")) for image in rows["image"]],
        "labels": rows["label"],
    }


def collate(samples):
    return {name: torch.utils.data.default_collate([each[name] for each in samples]) for name in samples[0]}


rows = datasets.load_dataset("imagefolder", data_dir="data")["train"]
train = onecopy.cache(rows.with_transform(preprocess), "train")  # changed
loader = onecopy.Loader(train, batch_size=4, shuffle=True, collate_fn=collate)  # changed
loader = Accelerator().prepare(loader)
for batch in loader:
    assert batch["pixel_values"].shape[1:] == (3, 32, 32)
print(onecopy.stats(train))
