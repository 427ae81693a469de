"""Deciding on a whole batch at once gives what each sample's own draws give."""

import numpy as np
import pytest
import torch
from support import photo
from torchvision import transforms as v1
from torchvision.transforms import v2

from onecopy.transforms.imaging.forms import RGB, STORAGE_DTYPES
from onecopy.transforms.imaging.render import render
from onecopy.transforms.imaging.table import ROW
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.random_source import RandomSource

SIZES = [(40, 40), (32, 57), (61, 33), (32, 32), (33, 200), (150, 32), (48, 47)] * 6
PIXELS = [np.asarray(photo(seed, *size)) for seed, size in enumerate(SIZES)]
POSITIONS = np.arange(len(SIZES)) * 7919 + 2**40
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

RECIPES = {
    "train": lambda t: [t.RandomResizedCrop(24), t.RandomHorizontalFlip()],
    "flip_first": lambda t: [t.RandomVerticalFlip(), t.RandomHorizontalFlip(), t.RandomResizedCrop((20, 28))],
    "bicubic": lambda t: [t.RandomResizedCrop(24, (0.9, 1), interpolation=v1.InterpolationMode.BICUBIC)],
    "evaluate": lambda t: [t.Resize(32), t.CenterCrop(28)],
    "longest": lambda t: [t.Resize(24, max_size=40), t.CenterCrop(28)],
    "squash": lambda t: [t.Resize((20, 30))],
    "cifar": lambda t: [t.RandomCrop(32, padding=4), t.RandomHorizontalFlip()],
    "pad_first": lambda t: [t.Pad(4, fill=(9, 99, 199)), t.RandomHorizontalFlip(), t.RandomCrop(32)],
    "no_room": lambda t: [t.RandomCrop(32), t.RandomHorizontalFlip()],
    "pad_if_needed": lambda t: [t.RandomCrop(45, pad_if_needed=True), t.RandomVerticalFlip()],
    "resize_and_crop": lambda t: [t.Resize(36), t.RandomCrop(32, padding=2), t.RandomHorizontalFlip()],
}


def draw_batch(pipeline):
    return pipeline.draw_batch(RGB, *np.array(SIZES).T, b"key", POSITIONS)


def rendered(geometry):
    rows = np.zeros(len(SIZES), ROW)
    rows["source"] = rows["slot"] = range(len(SIZES))
    rows["height"], rows["width"] = np.array(SIZES).T
    rows["stride"] = 3 * rows["width"]
    geometry.write_rows(rows)
    (height,), (width,) = np.unique(geometry.height), np.unique(geometry.width)
    out = np.empty((len(SIZES), 3, height, width), STORAGE_DTYPES[geometry.type.dtype])
    render(rows, PIXELS, out, floats=geometry.type.floats)
    return torch.from_numpy(out)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("case", RECIPES)
def test_a_batch_gets_the_images_that_its_samples_would(module, floats, case):
    t = module
    ending = [t.ConvertImageDtype(torch.float32), t.Normalize(MEAN, STD)] * floats
    pipeline = Pipeline(t.Compose([*RECIPES[case](t), t.PILToTensor(), *ending]))
    singly = [
        pipeline.run(RandomSource(b"key", position), LazyImage(pixels))
        for position, pixels in zip(POSITIONS, PIXELS)
    ]
    geometry = draw_batch(pipeline)
    assert geometry.type == singly[0].type == pipeline.output_type(RGB)
    assert rendered(geometry).equal(torch.stack([image.finish() for image in singly]))


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ColorJitter(0.4)],
        [v1.Resize(40), v1.Resize(20)],
        [v1.RandomApply([v1.RandomHorizontalFlip()])],
        [v1.RandomCrop(50)],
        [v1.Lambda(abs)],
    ],
)
def test_steps_that_are_more_than_one_pass_decide_for_each_sample(steps):
    assert draw_batch(Pipeline(v1.Compose(steps))) is None
