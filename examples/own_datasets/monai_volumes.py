"""MONAI's volumes in data/images and data/labels.

As with MONAI's `CacheDataset`, all steps before the first random one are cached, but once for all ranks.
"""

from pathlib import Path

from monai import transforms as T
from monai.data import Dataset

import onecopy

keys = ["image", "label"]
rows = [{key: f"data/{key}s/{path.name}" for key in keys} for path in sorted(Path("data/images").iterdir())]
steps = [
    T.LoadImaged(keys, ensure_channel_first=True),
    T.ScaleIntensityd("image"),
    T.RandSpatialCropd(keys, 8),
]
train = Dataset(rows, T.Compose(steps))
train = onecopy.cache(train, "volumes")  # added

if __name__ == "__main__":
    print(onecopy.warm(train))
