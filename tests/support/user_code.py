"""Sources and functions as users write them, over the files of the `project` in tests/migrations.

Both a release and today's code import this module, so it uses none of onecopy's names.
"""

import dataclasses
import os
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset
from torchvision import transforms as T
from torchvision import tv_tensors
from torchvision.transforms import v2

from support.stored import photo_paths

SIDE = 20


def open_rgb(path):
    return Image.open(path).convert("RGB")


def open_gray(path):
    return Image.open(path).convert("L")


def open_small(path):
    return open_rgb(path).resize((SIDE, SIDE))


def open_array(path, side=16):
    return np.array(open_rgb(path).resize((side, side)))


def open_with_offset(path):
    return open_array(path) // 2 + SIDE + int(Path("data/offset.txt").read_text())


def open_by_environment(path):
    return open_array(path, int(os.environ["PHOTO_SIDE"]))


def open_with_late_import(path):
    from support import photo

    return open_array(path) // 2 + np.array(photo(0, 16, 16)) // 2


def open_as(path, how):
    """`how` is `Settings`, or an instance of it."""
    return open_array(path, how.side)


def opener(side):
    return lambda path: open_array(path, side)


def call(function, path):
    return function(path)


def is_early(path):
    return os.path.basename(path) < "012"


def mask_path(path):
    return f"data/masks/{Path(path).stem}.png"


def plus_one(label):
    return label + 1


def add_label(sample):
    return {"image": sample[0], "label": sample[1]}


@dataclasses.dataclass
class Settings:
    side: int = 12


class Reader:
    def __init__(self, side=14):
        self.settings, self.paths = Settings(side), photo_paths()

    def __call__(self, path):
        return open_array(path, self.settings.side)

    def by_path(self, path):
        return open_array(path, self.settings.side)

    def by_index(self, index):
        return self.by_path(self.paths[index])


def crop():
    return T.Compose([T.Resize(40), T.RandomCrop(24), T.RandomHorizontalFlip(), T.ToTensor()])


def joint_crop():
    return v2.Compose([v2.Resize(40), v2.RandomCrop(24), v2.RandomHorizontalFlip(), v2.ToImage()])


def albumentations_steps():
    """The crop counts as random, yet has one outcome."""
    import albumentations as A

    return A.Compose([A.Resize(24, 24), A.RandomCrop(24, 24), A.HorizontalFlip(p=1), A.ToTensorV2()])


class Files(Dataset):
    def __init__(self, transform=None, paths=None, read=open_rgb):
        self.paths, self.transform, self.read = paths or photo_paths(), transform, read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = self.read(self.paths[index])
        return self.transform(image) if self.transform else image, index % 3


class ImagesOnly(Files):
    def __getitem__(self, index):
        return self.transform(open_rgb(self.paths[index]))


class Noisy(Files):
    def __getitem__(self, index):
        return open_array(self.paths[index]), torch.rand(2)


class Mixed(Files):
    """Its samples hold each kind of value that has a form of its own in a record."""

    def __getitem__(self, index):
        array = open_array(self.paths[index])
        return {
            "image": Image.fromarray(array).convert("P"),
            "array": array.astype(np.float16),
            "tensor": torch.from_numpy(array).bfloat16(),
            "others": [self.paths[index], np.int16(index), None, b"bytes", Settings(index)],
        }


class Rooted(Dataset):
    """Names its files by a root, a list file and a frame, and has attributes that no load reads."""

    def __init__(self):
        import pandas

        self.root, self.list_file = Path("data/photos"), "data/names.csv"
        self.frame, self.settings = pandas.read_csv(self.list_file), Settings()
        self.rank, self.log_dir, self.loads = 0, "logs", 0

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        self.loads += 1
        row = self.frame.iloc[index]
        return open_array(self.root / row["path"], self.settings.side + SIDE), row["label"]


class Masks(Dataset):
    def __init__(self, transforms):
        self.paths, self.transforms = photo_paths(), transforms

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image, mask = self.transforms(open_rgb(path), tv_tensors.Mask(Image.open(mask_path(path))))
        return {"image": image, "mask": mask, "index": index}


class MasksByKeyword(Masks):
    def __getitem__(self, index):
        path = self.paths[index]
        out = self.transforms(image=np.array(open_rgb(path)), mask=np.array(Image.open(mask_path(path))))
        return out["image"], out["mask"]


class Around(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        image, label = self.inner[index]
        return image.resize((16, 16)), label


def monai_source():
    from monai import transforms
    from monai.data import Dataset

    steps = [transforms.Lambdad("image", open_array), transforms.RandFlipd("image", prob=1, spatial_axis=0)]
    return Dataset([{"image": path} for path in photo_paths()], transforms.Compose(steps))


def crop_batch(batch):
    return {"pixels": [crop()(image) for image in batch["image"]], "label": batch["label"]}


def hugging_face_source():
    import datasets

    rows = datasets.Dataset.from_dict({"image": photo_paths(), "label": range(len(photo_paths()))})
    return rows.cast_column("image", datasets.Image()).with_transform(crop_batch)


def read_lines(path, times=30):
    return Path(path).read_text().splitlines() * times


def read_names():
    return read_lines("data/names.csv", SIDE)


def read_as(path, how):
    return read_lines(path, how.side)


def read_by_environment(path):
    return read_lines(path, int(os.environ["PHOTO_SIDE"]))


def read_with_late_import(path):
    from support import photo

    return read_lines(path, photo(0).height)


def generate_lines(path):
    yield from read_lines(path)


def read_beside(path, *others):
    return read_lines(path), len(others)


def read_tables(path):
    """Return each kind of value that is shared in a form of its own."""
    import pandas

    lines = read_lines(path)
    return {
        "rows": list(zip(lines, range(len(lines)))),
        "records": [{"line": line, "boxes": [1.5] * (n % 3)} for n, line in enumerate(lines)],
        "rich": [(np.full(3, n), torch.tensor([n]), Image.new("L", (2, 2), n % 9)) for n in range(600)],
        "table": {f"{n} {line}": [n] for n, line in enumerate(lines)},
        "array": np.arange(9000.0),
        "objects": np.array(lines, object),
        "tensor": torch.arange(9000).bfloat16(),
        "frame": pandas.DataFrame({"line": lines, "number": range(len(lines))}),
        "series": pandas.Series(np.arange(9000)),
    }


class Lines:
    def __init__(self, path, times=30):
        self.path, self.rows = path, read_lines(path, times)

    def again(self, times):
        return read_lines(self.path, times)
