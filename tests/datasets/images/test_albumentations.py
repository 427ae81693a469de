"""An Albumentations `Compose` as the `transform` of an image dataset."""

import pickle

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import onecopy


def steady():
    return A.Compose([A.CenterCrop(20, 24), A.HorizontalFlip(1), A.Normalize(), A.ToTensorV2()])


def noisy(**seed):
    return A.Compose([A.CenterCrop(8, 8), A.OneOf([A.GaussNoise()] * 2, p=1), A.ToTensorV2()], **seed)


def assigned(folder, transform):
    dataset = onecopy.ImageFolder(folder)
    dataset.transform = transform
    return dataset


WAYS = {
    "ImageFolder": onecopy.ImageFolder,
    "ImageList": lambda folder, steps: onecopy.ImageList(
        list(assigned(folder, None).samples), transform=steps
    ),
    "with_transform": lambda folder, steps: onecopy.ImageFolder(folder).with_transform(steps),
    "assigned": assigned,
    "pickled": lambda folder, steps: pickle.loads(pickle.dumps(onecopy.ImageFolder(folder, steps))),
    "fused": lambda folder, steps: onecopy.ImageFolder(folder, onecopy.fuse(steps)),
    "arrays": lambda folder, steps: onecopy.ImageFolder(folder, steps, loader=array_of),
    "around": lambda folder, steps: onecopy.cache(
        Subset(assigned(folder, None), range(12)), "around", transform=steps
    ),
}


def array_of(path):
    return np.array(Image.open(path))


@pytest.mark.parametrize("way", WAYS)
def test_it_gets_an_array_and_gives_its_image(way, folder):
    dataset, rows = WAYS[way](folder, steady()), onecopy.ImageFolder(folder).samples
    expected = torch.stack([steady()(image=array_of(path))["image"] for path, _ in rows])
    loaders = DataLoader(dataset, 12), *(onecopy.Loader(dataset, 12, num_workers=count) for count in (0, 1))
    for loader in loaders:
        ((images, labels),) = loader
        assert images.equal(expected) and labels.tolist() == [label for _, label in rows]
    assert "albumentations.Compose  runs as written" in loaders[1].explain()


def test_a_step_that_writes_to_its_input_leaves_the_cache_alone(folder):
    def add_one(image, **_):
        image += 1
        return image

    dataset = onecopy.ImageFolder(folder, A.Lambda(image=add_one), size=(8, 8))
    passes = [next(iter(onecopy.Loader(dataset, 12, num_workers=0)))[0] for _ in range(2)]
    assert passes[0].equal(passes[1]) and passes[0].equal(default_collate(list(dataset))[0])


def test_a_subclass_that_takes_a_pil_image_still_gets_one(folder):
    class OnPil(A.Compose):
        def __call__(self, image):
            return image.mode

    assert onecopy.ImageFolder(folder, OnPil([]))[0][0] == "RGB"


def two_epochs(kind, dataset, **options):
    torch.manual_seed(0)
    loader = kind(dataset, 1, **{"num_workers": 2} | options)
    return [images.numpy().tobytes() for _ in range(2) for images, _ in loader]


@pytest.mark.parametrize(
    ("kind", "options"),
    [(DataLoader, {}), (DataLoader, {"persistent_workers": True}), (onecopy.Loader, {})],
    ids=["stock", "persistent", "ours"],
)
def test_draws_differ_between_workers_epochs_and_transforms_and_follow_torchs_seed(kind, options, folder):
    def same_image():
        return ConcatDataset([Subset(onecopy.ImageFolder(folder, noisy()), [0] * 4) for _ in range(2)])

    images = two_epochs(kind, same_image(), **options)
    assert len(set(images)) == 16 and images == two_epochs(kind, same_image(), **options)


def test_a_loaders_draws_do_not_depend_on_its_workers(folder):
    dataset = onecopy.ImageFolder(folder, noisy())
    assert two_epochs(onecopy.Loader, dataset, seed=1) == two_epochs(
        onecopy.Loader, dataset, seed=1, num_workers=0
    )


def test_a_seeded_compose_keeps_its_own_draws(folder):
    dataset, steps = onecopy.ImageFolder(folder, noisy(seed=3)), noisy(seed=3)
    expected = [steps(image=array_of(path))["image"].numpy().tobytes() for path, _ in dataset.samples]
    assert two_epochs(DataLoader, dataset, num_workers=1) == expected * 2
