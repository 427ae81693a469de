"""Calls that make a cached dataset in a `project`, for the tests of keeping and of saving.

Each takes the placement, such as `keep=True`, by keyword. They use public names alone.
"""

from functools import partial
from pathlib import Path

import pandas
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets
from torchvision import transforms as T

import onecopy
from support import user_code as user
from support.stored import PROBES, files_read, photo_paths, samples_of
from support.user_code import Around, Files, crop

ROOT = "data/photos"


def use(make, *arguments, **placement):
    """Make a dataset and read it whole. Return how much it lacked, the files that it read, its samples."""
    with files_read() as probed:
        dataset = make(*arguments, **placement)
    stats = onecopy.stats(dataset)
    with files_read() as loaded:
        samples = samples_of(dataset)
    probed = {Path(name).stem for name in probed if name.endswith((".jpg", ".png"))}
    return {"missing": stats.total - stats.cached, "probed": probed, "loaded": loaded, "samples": samples}


def assert_found_whole(found, written, *, sources=1):
    assert (found["missing"], found["loaded"]) == (0, set())
    assert len(found["probed"]) <= PROBES * sources
    assert found["samples"] == written["samples"]


def rows():
    return [(path.removeprefix(f"{ROOT}/"), number % 5) for number, path in enumerate(photo_paths())]


class Relabelled(onecopy.ImageFolder):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, self.classes[label]


def folder(root=ROOT, **options):
    return partial(onecopy.ImageFolder, root, **options)


def listed(files, root=ROOT, **options):
    return lambda **placement: onecopy.ImageList(files(), root, **options, **placement)


def archive(name, **options):
    def make(**placement):
        dataset = onecopy.ImageFolder(f"data/{name}", **options, **placement)
        if name.endswith(".gz") and not Path("warmed").exists():  # It can be read in no other way.
            onecopy.warm(dataset, progress=False)
            Path("warmed").touch()
        return dataset

    return make


IMAGES = {
    "file": folder(),
    "pixels": folder(size=32),
    "pixels of full size": folder(store="pixels"),
    "pixels of one shape": folder(size=(20, 30), interpolation="bicubic"),
    "jpeg": folder(size=48, store="jpeg"),
    "jpeg of full size": folder(store="jpeg"),
    "version": folder(size=32, version={"labels": (2, 0.5)}),
    "transforms": folder(size=40, transform=crop(), target_transform=user.plus_one, on_error="substitute"),
    "filter": folder(size=32, is_valid_file=user.is_early),
    "subclass": partial(Relabelled, ROOT, size=32),
    "list of rows": listed(rows, size=32),
    "list of files": listed(rows),
    "list of jpegs": listed(rows, size=48, store="jpeg"),
    "list without a root": listed(photo_paths, None, size=32),
    "list in a frame": listed(lambda: pandas.read_csv("data/names.csv"), size=32),
    "list file with numbers": listed(lambda: "data/numbers.txt", size=32),
    "list file with names": listed(lambda: "data/names.csv", size=32),
    "list file with columns": listed(
        lambda: "data/columns.csv", path_column="name", label_column=["day", "weight"], suffix=".jpg"
    ),
    "loader": folder(loader=user.open_gray),
    "loader with a size": folder(loader=user.open_gray, size=32),
    "loader with jpegs": folder(loader=user.open_rgb, size=32, store="jpeg"),
    "loader with a global": folder(loader=user.open_small, version=2),
    "loader that is a partial": folder(loader=partial(user.open_array, side=9)),
    "loader that is an object": lambda **placement: folder(loader=user.Reader())(**placement),
    "loader that is a method": lambda **placement: folder(loader=user.Reader().by_path)(**placement),
    "loader of torchvision": folder(loader=datasets.folder.pil_loader),
    "loader of a list": listed(rows, loader=user.open_gray, size=32),
    "zip": archive("photos.zip"),
    "zip as pixels": archive("photos.zip", size=32),
    "tar": archive("photos.tar"),
    "tar with gzip": archive("photos.tar.gz", size=32),
    "folder in a tar": archive("outer.tar/photos", size=48, store="jpeg"),
    "URL": lambda **placement: folder(Path(ROOT).absolute().as_uri(), size=32)(**placement),
    "list in a zip": listed(rows, "data/photos.zip", size=32),
}


def cached(source, **options):
    return lambda **placement: onecopy.cache(source(), "train", **options, **placement)


def halves(transform=None):
    return ConcatDataset([Files(transform, photo_paths()[:12]), Files(transform, photo_paths()[12:])])


def assigned(**placement):
    dataset = onecopy.cache(Files(), "train", **placement)
    dataset.transform = crop()
    return dataset


def with_transform(make, transform):
    return lambda **placement: make(**placement).with_transform(transform)


CACHES = {
    "whole": cached(Files),
    "whole with every kind of value": cached(user.Mixed),
    "whole with a root and a frame": cached(user.Rooted),
    "whole with a fixed transform": cached(lambda: Files(T.Compose([T.Resize(20), T.CenterCrop(16)]))),
    "whole with transforms after it": cached(
        Files, transform=crop(), sample_transform=user.add_label, on_error="substitute"
    ),
    "frozen draws": cached(user.Noisy, allow_random=True),
    "split at the first element": cached(lambda: Files(crop())),
    "split at the whole sample": cached(lambda: user.ImagesOnly(crop())),
    "split before floats": cached(lambda: Files(T.Compose([T.Resize(20), T.ToTensor()]))),
    "split with a mask": cached(lambda: user.Masks(user.joint_crop())),
    "assigned transform": assigned,
    "with_transform": with_transform(cached(lambda: Files(crop())), T.CenterCrop(8)),
    "with_transform of None": with_transform(cached(lambda: Files(crop())), None),
    "with_transform of a mask": with_transform(
        cached(lambda: user.Masks(user.joint_crop())), user.v2.RandomCrop(8)
    ),
    "size": cached(Files, size=32),
    "size of arrays": cached(lambda: Files(read=user.open_array), size=(8, 12)),
    "jpeg": cached(Files, store="jpeg"),
    "jpeg of arrays": cached(lambda: Files(read=user.open_array), store="jpeg"),
    "jpeg with a size, split": cached(lambda: Files(crop()), size=48, store="jpeg"),
    "version": cached(Files, version=("labels", 2), thread_safe=True, max_bytes="50MB"),
    "subset": cached(lambda: Subset(Files(crop()), range(3, 21))),
    "concat": cached(halves),
    "subset of a split concat": cached(lambda: Subset(halves(crop()), list(range(23, 1, -1)))),
    "torchvision's folder": cached(lambda: datasets.ImageFolder(ROOT, crop(), user.plus_one)),
    "our folder": cached(folder(size=40), transform=crop()),
    "holding a SharedList": cached(lambda: Files(paths=onecopy.share(photo_paths()))),
    "holding a shared frame": cached(lambda: onecopy.share(user.Rooted())),
    "holding our folder": cached(lambda: Around(onecopy.ImageFolder(ROOT, size=32))),
    "holding our list": cached(lambda: Around(onecopy.ImageList(rows(), ROOT, loader=user.open_gray))),
    "holding a cache": cached(lambda: Around(onecopy.cache(Files(), "inner"))),
    "holding a memoized function": cached(lambda: Files(read=onecopy.memoize(user.open_small))),
    "holding a once function": cached(lambda: Files(read=onecopy.once(user.open_small))),
    "holding a fused transform": cached(lambda: Files(onecopy.fuse(crop()))),
    "holding a fixed fused transform": cached(lambda: Files(onecopy.fuse(T.Resize(20)))),
}

# Each process spends seconds on importing these libraries.
LIBRARY_CACHES = {
    "Albumentations": cached(lambda: user.MasksByKeyword(user.albumentations_steps())),
    "MONAI": cached(user.monai_source),
    "Hugging Face": cached(user.hugging_face_source),
}


def count_sources(name):
    return 2 if "concat" in name else 1
