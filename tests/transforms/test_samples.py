"""Whole samples: images with their masks, boxes and keypoints, in any container, and input that is odd."""

import re
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image
from support.transforms import IMAGES, WARP_ERROR, assert_like_library, image_errors, seeded
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional, v2

import onecopy
from onecopy.transforms import operations

Pair = namedtuple("Pair", "image mask")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchvision")

LEVEL = 1 / 255 / 0.25


def mask_of(image, dtype=torch.uint8, objects=()):
    generator = torch.Generator().manual_seed(image.width)
    values = torch.randint(
        2 if dtype is torch.bool else 21, (*objects, *image.size[::-1]), generator=generator
    )
    return tv_tensors.Mask(values.to(dtype))


def boxes_of(image, format="XYXY", dtype=torch.float32, count=3):
    corners = torch.tensor([[3, 5, 40, 50], [20, 10, 60, 30], [0, 0, 12, 9]], dtype=dtype)[:count]
    return tv_tensors.BoundingBoxes(corners, format=format, canvas_size=image.size[::-1])


def keypoints_of(image):
    if not hasattr(tv_tensors, "KeyPoints"):
        pytest.skip("this torchvision has no keypoints")
    return tv_tensors.KeyPoints(torch.tensor([[3.0, 5.0], [50.0, 41.5]]), canvas_size=image.size[::-1])


def tensor_of(image):
    return tv_tensors.Image(functional.pil_to_tensor(image))


SAMPLES = {
    "mask": lambda image: (image, mask_of(image)),
    "mask_first": lambda image: (mask_of(image, torch.int64, (1,)), tensor_of(image)),
    "one_tuple": lambda image: ((image, mask_of(image, torch.float32)),),
    "named_tuple": lambda image: (Pair(image, mask_of(image, torch.int32)),),
    "detection": lambda image: (
        image,
        {
            "boxes": boxes_of(image),
            "masks": mask_of(image, torch.bool, (3,)),
            "labels": torch.arange(3),
            "name": "a.jpg",
        },
    ),
    "integer_boxes": lambda image: {"image": image, "boxes": [boxes_of(image, "XYWH", torch.int64)]},
    "no_objects": lambda image: (image, boxes_of(image, count=0), mask_of(image, objects=(0,))),
    "keypoints": lambda image: (image, keypoints_of(image), 7),
    "two_images": lambda image: (image, image.rotate(180), mask_of(image)),
}
FILL = {tv_tensors.Mask: 255, "others": (1, 2, 3)}
STEPS = {
    "resized_crop": v2.RandomResizedCrop((48, 56)),
    "resized_crop_nearest": v2.RandomResizedCrop(50, interpolation=Mode.NEAREST_EXACT),
    "resize": v2.Resize(41, max_size=50),
    "resize_nearest": v2.Resize((150, 43), Mode.NEAREST_EXACT),
    "same_size": v2.Resize((64, 64)),
    "center": v2.CenterCrop((111, 40)),
    "crop": v2.RandomCrop(64),
    "padded_crop": v2.RandomCrop(100, padding=(1, 2, 3, 4), pad_if_needed=True, fill=FILL),
    "pad": v2.Pad((1, 2, 3, 4), FILL),
    "zoom_out": v2.RandomZoomOut(FILL, (1.0, 2.0)),
    "flips": v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]),
    "rotate": v2.RandomRotation(40, fill=FILL),
    "rotate_expanding": v2.RandomRotation(40, Mode.BILINEAR, expand=True),
    "affine": v2.RandomAffine(30, (0.1, 0.2), (0.7, 1.3), 10, Mode.BILINEAR, FILL),
    "perspective": v2.RandomPerspective(0.5, 0.8, fill=FILL),
    "scale_jitter": v2.ScaleJitter((80, 60)),
    "shortest_size": v2.RandomShortestSize([40, 56, 72], 90),
    "random_resize": v2.RandomResize(40, 80),
    "photometric": v2.RandomPhotometricDistort(),
    "blur": v2.GaussianBlur(5),
    "segmentation": v2.Compose(
        [
            v2.RandomResizedCrop(40),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}, True),
            v2.Normalize([0.5] * 3, [0.25] * 3),
            v2.RandomErasing(),
            v2.ToPureTensor(),
        ]
    ),
}


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("case", STEPS)
def test_one_draw_moves_every_leaf_as_torchvision_does(kind, case):
    level = LEVEL if case == "segmentation" else 1 / 255
    worst = WARP_ERROR if case.startswith(("rotate", "affine", "perspective")) else 4
    assert_like_library(STEPS[case], map(SAMPLES[kind], IMAGES), seeds=2, level=level, worst=worst)


def test_a_detection_recipe_with_steps_that_are_not_known():
    steps = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.RandomHorizontalFlip()]
    steps += [v2.SanitizeBoundingBoxes(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    assert_like_library(v2.Compose(steps), map(SAMPLES["detection"], IMAGES), wholly=False)


@pytest.mark.parametrize("mode", ["L", "P", "I", "RGB"])
def test_a_mask_that_is_transformed_apart_under_the_same_seed_is_exact(mode):
    transform = v1.Compose(
        [
            v1.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10),
            v1.RandomRotation(20),
            v1.RandomResizedCrop(50, interpolation=Mode.NEAREST),
            v1.RandomHorizontalFlip(),
        ]
    )
    masks = [Image.fromarray(mask_of(image).numpy()).convert(mode) for image in IMAGES]
    assert_like_library(transform, masks, seeds=5, wholly=False, worst=0)


@pytest.mark.parametrize("case", ["rotate", "affine", "perspective"])
def test_masks_are_left_to_a_library_that_decides_ties_otherwise(monkeypatch, case):
    monkeypatch.setattr(operations, "warps_agree", lambda manner: False)
    monkeypatch.setattr(operations, "edited", None)
    assert_like_library(STEPS[case], map(SAMPLES["mask"], IMAGES), seeds=1, worst=WARP_ERROR)


@pytest.mark.parametrize("module", [v1, v2])
def test_a_mask_that_is_made_floats_is_exact(module):
    mask, t = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16)), module
    for steps in [t.ToTensor()], [t.PILToTensor(), t.ConvertImageDtype(torch.float32)]:
        assert_like_library(t.Compose(steps), [mask], seeds=1, worst=0)


ODD = {
    "mask_of_another_size": lambda image: (image, mask_of(image.resize((70, 66)))),
    "boxes_of_another_size": lambda image: (image, boxes_of(image.resize((70, 66)))),
    "two_sets_of_boxes": lambda image: (image, boxes_of(image), boxes_of(image)),
    "mask_and_boxes": lambda image: (image, mask_of(image), boxes_of(image)),
    "video": lambda image: tv_tensors.Video(torch.stack([tensor_of(image)] * 2)),
    "image_and_video": lambda image: (image, tv_tensors.Video(torch.stack([tensor_of(image)] * 2))),
    "batch": lambda image: torch.stack([functional.pil_to_tensor(image)] * 2),
    "sixteen_bits": lambda image: Image.fromarray(np.asarray(image.convert("L"), np.uint16) * 257),
    "floats": lambda image: (functional.to_tensor(image), mask_of(image)),
    "float_beside_bytes": lambda image: (image, tv_tensors.Image(functional.to_tensor(image))),
    "rgba": lambda image: image.convert("RGBA"),
    "palette_mask": lambda image: (image, image.convert("P")),
    "gray_beside_colour": lambda image: (image, image.convert("L")),
    "plain_tensor_mask": lambda image: (functional.pil_to_tensor(image), torch.ones(image.size[::-1])),
    "array": np.array,
    "array_mask": lambda image: (image, np.zeros(image.size[::-1], np.uint8)),
    "array_with_channels_beside": lambda image: (image, np.array(image)),
    "mask_alone": mask_of,
    "bfloat16_mask": lambda image: (image, mask_of(image, torch.bfloat16)),
    "one_pixel": lambda image: (image.resize((1, 1)), mask_of(image.resize((1, 1)))),
    "empty": lambda image: image.crop((0, 0, 0, 0)),
    "no_image": lambda image: ("a.jpg", 3),
    "none": lambda image: None,
    "nothing": lambda image: (),
}
ODD_STEPS = {
    **{
        name: STEPS[name]
        for name in ("resized_crop", "padded_crop", "flips", "affine", "photometric", "segmentation")
    },
    "reflect": v2.Pad(5, padding_mode="reflect"),
    "rand_augment": v2.RandAugment(),
    "v1": v1.Compose([v1.RandomResizedCrop(40), v1.ColorJitter(0.4), v1.ToTensor()]),
}


def outcome(transform, seed, sample):
    try:
        return seeded(transform, seed, *(sample if type(sample) is tuple else (sample,)))
    except Exception as error:
        return error


@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("case", ODD_STEPS)
def test_odd_input_gives_the_result_or_the_error_of_the_original(kind, case):
    transform, fast = ODD_STEPS[case], onecopy.fuse(ODD_STEPS[case])
    for seed, sample in enumerate(map(ODD[kind], IMAGES[:3])):
        ours, theirs = outcome(fast, seed, sample), outcome(transform, seed, sample)
        if isinstance(theirs, Exception):
            assert type(ours) is type(theirs)
            assert re.sub("0x\\w+", "", str(ours)) == re.sub("0x\\w+", "", str(theirs))
        else:
            assert not isinstance(ours, Exception), ours
            assert ours[1] == theirs[1]
            assert max(image_errors(ours[0], theirs[0], LEVEL), default=0) <= 4


def test_the_sample_is_left_as_it_was_and_shares_no_memory_with_the_result():
    image, mask = tensor_of(IMAGES[0]), mask_of(IMAGES[0])
    before = image.clone(), mask.clone()
    steps = [v2.RandomCrop(50), v2.RandomErasing(1.0), v2.RandomInvert(1.0)]
    for result in onecopy.fuse(v2.Compose(steps))(image, mask):
        result.zero_()
    assert image.equal(before[0]) and mask.equal(before[1])
