"""timm's transforms against their fused versions under one seed."""

import copy
import pickle

import pytest
import timm
from PIL import Image
from support.transforms import IMAGES, assert_like_library
from timm.data import auto_augment, create_transform, random_erasing
from timm.data import transforms as steps
from torchvision import transforms as v1

import onecopy
from onecopy.transforms.imaging import extension

LEVEL = 1 / 255 / 0.229  # one byte, once it is normalised

TRAINING = {
    "plain": {},
    "resnet_strikes_back": {"auto_augment": "rand-m7-mstd0.5-inc1", "interpolation": "random"},
    "deit": {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25},
    "weighted": {"auto_augment": "rand-m9-n3-tweights"},
    "uniform_magnitude": {"auto_augment": "rand-m15-mstd101-mmax20-p0.8"},
    "three_augment": {"auto_augment": "3a"},
    "weighted_three_augment": {"auto_augment": "rand-m9-t3aw"},
    "original": {"auto_augment": "original-mstd0.5"},
    "v0r": {"auto_augment": "v0r"},
    "erase_noise": {"re_prob": 0.8, "re_mode": "pixel", "re_count": 3},
    "erase_colour": {"re_prob": 0.8, "re_mode": "rand"},
    "simclr": {"color_jitter": (0.4, 0.4, 0.2, 0.1), "color_jitter_prob": 0.8, "grayscale_prob": 0.2},
    "blur": {"gaussian_blur_prob": 0.5, "vflip": 0.5},
    "keep_ratio_center": {"train_crop_mode": "rkrc"},
    "keep_ratio_random": {"train_crop_mode": "rkrr"},
    "no_aug": {"no_aug": True},
    "prefetcher": {"use_prefetcher": True},
    "bytes": {"normalize": False},
}
EVALUATION = {
    "center": {"interpolation": "bicubic"},
    "squash": {"crop_mode": "squash", "crop_pct": 1.0},
    "border": {"crop_mode": "border"},
    "trimmed": {"crop_border_pixels": 4},
    "oblong": {"input_size": (3, 40, 56)},
    "prefetcher": {"use_prefetcher": True},
}


@pytest.mark.parametrize("case", TRAINING)
def test_a_training_transform_gives_timms_draws_and_pixels(case):
    transform = create_transform(56, is_training=True, **TRAINING[case])
    assert_like_library(transform, IMAGES, seeds=10, level=LEVEL)


@pytest.mark.parametrize("case", EVALUATION)
def test_an_evaluation_transform_gives_timms_pixels(case):
    assert_like_library(create_transform(**{"input_size": 56} | EVALUATION[case]), IMAGES, level=LEVEL)


@pytest.mark.parametrize(
    "mode", [Image.Resampling.NEAREST, Image.Resampling.BILINEAR, Image.Resampling.BICUBIC]
)
@pytest.mark.parametrize("name", auto_augment.NAME_TO_OP)
def test_each_operation_gives_timms_pixels(name, mode):
    settings = {"translate_const": 30, "img_mean": (124, 116, 104), "interpolation": mode, "magnitude_std": 3}
    policy = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1.0, 7, settings)], 1)
    assert_like_library(policy, IMAGES, seeds=2, worst=0 if extension.kernels else 4)


@pytest.mark.parametrize(
    "step",
    [
        steps.RandomCropOrPad((80, 100), fill=9),
        steps.CenterCropOrPad((80, 100), padding_mode="reflect"),
        steps.ResizeKeepRatio(50, 0.5, random_scale_prob=0.5, random_scale_area=True, random_aspect_prob=0.5),
        steps.RandomResizedCropAndInterpolation(40, scale=(4, 5)),
        v1.Compose(
            [steps.MaybeToTensor(), steps.MaybeToTensor(), random_erasing.RandomErasing(device="cpu")]
        ),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_single_step_gives_timms_draws_and_pixels(step):
    assert_like_library(step, IMAGES)


def test_a_copy_or_a_pickle_is_fused_too():
    transform = create_transform(56, is_training=True, auto_augment="rand-m9-t3aw")
    for twin in copy.deepcopy(transform), pickle.loads(pickle.dumps(transform)):
        assert_like_library(twin, IMAGES, seeds=1, level=LEVEL)


def test_a_magnitude_that_is_raised_in_training_counts():
    policy = auto_augment.rand_augment_transform("rand-m1-p1.0", {"translate_const": 30})
    fast = onecopy.fuse(policy)
    fast(IMAGES[0])
    for op in policy.ops:
        op.magnitude = 10
    assert_like_library(policy, IMAGES, fast=fast)


def test_an_operation_of_the_users_own_runs_as_written():
    policy = auto_augment.rand_augment_transform("rand-m9-p1.0", {})
    for op in policy.ops:
        op.aug_fn = lambda image, *_, **__: image.rotate(180)
    assert "an operation of your own" in onecopy.fuse(policy).explain()
    assert_like_library(policy, IMAGES, wholly=False, worst=0)


def test_augmix_runs_as_written_between_fused_steps():
    transform = create_transform(56, is_training=True, auto_augment="augmix-m5-w2")
    assert onecopy.fuse(transform).explain().count("runs as written") == 1
    assert_like_library(transform, IMAGES, wholly=False, level=LEVEL)


def test_the_version_plays_no_part(monkeypatch):
    monkeypatch.setattr(timm, "__version__", "9.0.0")
    assert_like_library(create_transform(56, is_training=True, **TRAINING["deit"]), IMAGES, level=LEVEL)


@pytest.mark.parametrize(
    ("holder", "name", "value"),
    [
        (auto_augment, "_LEVEL_DENOM", 30.0),
        (auto_augment, "_randomly_negate", abs),
        (auto_augment.AugmentOp, "__call__", lambda op, image: image.rotate(180)),
    ],
)
def test_a_policy_runs_as_written_once_what_it_uses_is_patched(holder, name, value, monkeypatch):
    policy = auto_augment.rand_augment_transform("rand-m9-p1.0", {})
    fast = onecopy.fuse(policy)
    monkeypatch.setattr(holder, name, value)
    assert "patched" in fast.explain()
    assert_like_library(policy, IMAGES, fast=fast, wholly=False, worst=0)
