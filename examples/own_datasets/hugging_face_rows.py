"""A Hugging Face dataset saved in data/arrow. The decoded rows are cached, and `prepare` runs afterwards.

Split, shuffle and read columns on the source, before `cache`.
"""

import datasets
from torchvision.transforms import v2

import onecopy

augment = v2.Compose([v2.RandomResizedCrop(32), v2.PILToTensor()])


def prepare(batch):
    return {"pixels": [augment(image.convert("RGB")) for image in batch["image"]], "label": batch["label"]}


source = datasets.load_from_disk("data/arrow")
train = source.with_transform(prepare)
train = onecopy.cache(train, "arrow")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
