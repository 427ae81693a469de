"""Deciding on a whole batch at once gives what each sample's own draws give."""

import numpy as np
import pytest
import torch
from support import photo
from timm.data import create_transform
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
BILINEAR = v1.InterpolationMode.BILINEAR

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
    "two_resizes": lambda t: [t.Resize(40), t.RandomHorizontalFlip(), t.Resize((20, 20))],
    "reflect": lambda t: [t.RandomCrop(32, padding=4, padding_mode="reflect"), t.RandomHorizontalFlip()],
    "jitter": lambda t: [
        t.RandomResizedCrop(24),
        t.ColorJitter(0.4, 0.4, 0.4, 0.1),
        t.RandomHorizontalFlip(),
    ],
    "jitter_first": lambda t: [t.ColorJitter(0.4, 0, 0.4), t.RandomResizedCrop(24)],
    "simclr": lambda t: [
        t.RandomResizedCrop(24),
        t.RandomApply([t.ColorJitter(0.8, 0.8, 0.8, 0.2)], 0.8),
        t.RandomGrayscale(0.2),
        t.RandomApply([t.GaussianBlur(5)]),
        t.RandomSolarize(128, 0.3),
    ],
    "gray_and_back": lambda t: [t.Grayscale(), t.RandomResizedCrop(24), t.RandomEqualize(), t.Grayscale(3)],
    "nested": lambda t: [
        t.RandomApply([t.RandomApply([t.Resize(50), t.RandomInvert()]), t.RandomVerticalFlip()], 0.7),
        t.RandomChoice([t.RandomResizedCrop(24), t.Resize((24, 24)), t.CenterCrop(24)], [0.5, 0.2, 0.3]),
        t.RandomChoice([t.RandomAutocontrast(), t.RandomAdjustSharpness(2), t.RandomPosterize(3)]),
    ],
    "warps": lambda t: [
        t.RandomRotation(180, BILINEAR, fill=9),
        t.RandomAffine(30, (0.1, 0.2), (0.7, 1.3), (-10, 10, -20, 20)),
        t.RandomPerspective(0.4, 0.7),
        t.CenterCrop(24),
    ],
    "rand_augment": lambda t: [t.RandomResizedCrop(24), t.RandAugment(3, 12)],
    "trivial_augment": lambda t: [t.RandomCrop(32), t.TrivialAugmentWide(interpolation=BILINEAR, fill=77)],
    "auto_augment": lambda t: [t.RandomResizedCrop(24), t.AutoAugment()],
}
TIMM = [
    {},
    {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.5, "re_mode": "pixel", "interpolation": "bicubic"},
    {
        "auto_augment": "rand-m7-n3-mstd101-p0.8-tweights",
        "re_prob": 0.7,
        "re_count": 3,
        "interpolation": "random",
    },
    {"auto_augment": "rand-m9-t3a", "re_prob": 1, "re_mode": "rand"},
    {"auto_augment": "v0-mstd0.5", "vflip": 0.5},
    {"auto_augment": "3a", "color_jitter": 0.3, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.5},
]


def draw_batch(pipeline, key=b"key"):
    return pipeline.draw_batch(RGB, *np.array(SIZES).T, key, POSITIONS)


def rendered(geometry, channels_last=False):
    rows = np.zeros(len(SIZES), ROW)
    rows["source"] = rows["slot"] = range(len(SIZES))
    rows["height"], rows["width"] = np.array(SIZES).T
    rows["stride"], rows["channels"] = 3 * rows["width"], 3
    edits = geometry.write_rows(rows)
    (height,), (width,) = np.unique(geometry.height), np.unique(geometry.width)
    shape = (height, width, geometry.channels) if channels_last else (geometry.channels, height, width)
    out = np.empty((len(SIZES), *shape), STORAGE_DTYPES[geometry.type.dtype])
    render(rows, PIXELS, out, channels_last=channels_last, floats=geometry.type.floats, edits=edits)
    batch = torch.from_numpy(out).view(geometry.type.dtype)
    return batch.permute(0, 3, 1, 2) if channels_last else batch


def assert_as_singly(transform, key=b"key", **options):
    pipeline = Pipeline(transform)
    singly = [
        pipeline.run_fused(RandomSource(key, position), LazyImage(pixels)).finish()
        for position, pixels in zip(POSITIONS, PIXELS)
    ]
    assert rendered(draw_batch(pipeline, key), **options).equal(torch.stack(singly))


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("case", RECIPES)
def test_a_batch_gets_the_images_that_its_samples_would(t, floats, case):
    ending = [t.ConvertImageDtype(torch.float32), t.Normalize(MEAN, STD)] * floats
    assert_as_singly(t.Compose([*RECIPES[case](t), t.PILToTensor(), *ending]))


@pytest.mark.parametrize("t", [v1, v2])
@pytest.mark.parametrize("case", ["jitter", "simclr", "warps", "rand_augment"])
def test_so_does_a_batch_of_tensors(t, case):
    assert_as_singly(t.Compose([t.PILToTensor(), *RECIPES[case](t)]))


@pytest.mark.parametrize("key", [b"key", bytes(range(48))], ids=["one key", "a key for each library"])
@pytest.mark.parametrize("options", TIMM)
def test_so_does_a_batch_under_timms_recipes(options, key):
    assert_as_singly(create_transform(24, is_training=True, **options), key)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", ["random", 0.3, [0.1, 0.5, 0.9]])
def test_so_does_a_batch_with_erased_floats(value, dtype, channels_last):
    erasing = v2.RandomErasing(0.7, (0.1, 0.9), value=value)
    floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    after = [v2.Normalize(MEAN, STD), v2.RandomApply([erasing]), v2.ToDtype(dtype)]
    steps = [v2.RandomResizedCrop((20, 28)), *floats, erasing, *after]
    assert_as_singly(v2.Compose(steps), channels_last=channels_last)


def test_so_does_a_batch_with_erased_bytes():
    assert_as_singly(v2.Compose([v2.ToImage(), v2.RandomErasing(value=[9, 99, 199]), v2.RandomCrop(30)]))


@pytest.mark.parametrize(
    "steps",
    [
        [v1.RandomApply([v1.Grayscale()])],
        [v1.RandomApply([v1.ToTensor()])],
        [v1.RandomOrder([v1.RandomHorizontalFlip(), v1.RandomCrop(20)])],
        [v1.Resize(20, v1.InterpolationMode.LANCZOS)],
        [v1.RandAugment()],
        [v1.RandomRotation(9, expand=True)],
        [v1.RandomCrop(50)],
        [v1.Lambda(abs)],
    ],
)
def test_other_steps_decide_for_each_sample(steps):
    assert draw_batch(Pipeline(v1.Compose(steps))) is None
