"""timm's dataset in data/train. `create_loader` assigns its `transform`, which runs after the cache."""

from timm.data import create_dataset, create_loader

import onecopy

train = create_dataset("", "data/train")
train = onecopy.cache(train, "timm", size=256)  # added
loader = create_loader(train, 224, 4, is_training=True, num_workers=1, use_prefetcher=False)

if __name__ == "__main__":
    print(onecopy.warm(train))
