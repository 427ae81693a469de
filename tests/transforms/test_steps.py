"""Each of torchvision's steps against its fused version under one seed: the same draws and pixels."""

import numpy as np
import pytest
import torch
from support.transforms import IMAGES, INPUTS, WARP_ERROR, assert_like_library, wholly_fused
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

import onecopy
from onecopy.transforms.imaging import extension
from onecopy.transforms.steps import known

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

COLOR_STEPS = {
    "brightness": lambda t: t.ColorJitter(brightness=0.5),
    "contrast": lambda t: t.ColorJitter(contrast=0.5),
    "saturation": lambda t: t.ColorJitter(saturation=0.5),
    "hue": lambda t: t.ColorJitter(hue=0.5),
    "jitter": lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
    "gray": lambda t: t.RandomGrayscale(0.5),
    "gray_1": lambda t: t.Grayscale(),
    "gray_3": lambda t: t.Grayscale(3),
    "sharpen": lambda t: t.RandomAdjustSharpness(2),
    "autocontrast": lambda t: t.RandomAutocontrast(),
    "equalize": lambda t: t.RandomEqualize(),
    "invert": lambda t: t.RandomInvert(),
    "posterize": lambda t: t.RandomPosterize(3),
    "solarize": lambda t: t.RandomSolarize(128),
}
STEPS = {
    **COLOR_STEPS,
    "random_resized_crop": lambda t: t.RandomResizedCrop((48, 56)),
    "crop_bicubic": lambda t: t.RandomResizedCrop(70, (0.3, 1), interpolation=Mode.BICUBIC),
    "crop_fallback_wide": lambda t: t.RandomResizedCrop(60, (9, 9), (2, 3)),
    "crop_fallback_tall": lambda t: t.RandomResizedCrop(60, (9, 9), (0.2, 0.3)),
    "shrink": lambda t: t.Resize(40),
    "grow": lambda t: t.Resize((150, 160)),
    "max_size": lambda t: t.Resize(60, max_size=70),
    "bicubic": lambda t: t.Resize(50, Mode.BICUBIC),
    "pillows_constant": lambda t: t.Resize(50, 3),
    "nearest": lambda t: t.Resize(50, Mode.NEAREST),
    "center": lambda t: t.CenterCrop((51, 40)),
    "center_padded": lambda t: t.CenterCrop(111),
    "random_crop": lambda t: t.RandomCrop((64, 50)),
    "cifar": lambda t: t.RandomCrop(64, padding=(4, 1, 0, 2), fill=7),
    "cifar_reflect": lambda t: t.RandomCrop(64, padding=4, padding_mode="reflect"),
    "pad_if_needed": lambda t: t.RandomCrop((100, 95), pad_if_needed=True),
    "pad": lambda t: t.Pad((1, 2, 3, 4), fill=9),
    "pad_edge": lambda t: t.Pad((5, 2), padding_mode="edge"),
    "pad_reflect": lambda t: t.Pad(7, padding_mode="reflect"),
    "pad_symmetric": lambda t: t.Pad(7, padding_mode="symmetric"),
    "mirror": lambda t: t.RandomHorizontalFlip(),
    "upside_down": lambda t: t.RandomVerticalFlip(),
    "blur": lambda t: t.GaussianBlur(23),
    "blur_narrow": lambda t: t.GaussianBlur((3, 9), (1.5, 3.0)),
    "apply": lambda t: t.RandomApply([t.RandomInvert(), t.RandomVerticalFlip()], 0.7),
    "choice": lambda t: t.RandomChoice([t.RandomInvert(), t.Resize(30), t.Pad(3)]),
    "weighted_choice": lambda t: t.RandomChoice([t.RandomInvert(), t.Resize(30), t.Pad(3)], [5, 2, 3]),
    "order": lambda t: t.RandomOrder([t.RandomCrop(50), t.RandomHorizontalFlip(), t.Pad(3)]),
}
WARPS = {
    "rotate": lambda t: t.RandomRotation(40, fill=50),
    "rotate_bilinear": lambda t: t.RandomRotation(180, Mode.BILINEAR, fill=50),
    "rotate_off_center": lambda t: t.RandomRotation(40, center=[10, 30]),
    "rotate_expanding": lambda t: t.RandomRotation(40, expand=True),
    "quarter_turn": lambda t: t.RandomRotation((90, 90)),
    "affine": lambda t: t.RandomAffine(30, (0.1, 0.2), (0.7, 1.3), (-10, 10, -20, 20), fill=30),
    "affine_bilinear": lambda t: t.RandomAffine(30, (0.1, 0.2), (0.7, 1.3), 15, Mode.BILINEAR),
    "affine_off_center": lambda t: t.RandomAffine(30, center=[5, 40]),
    "shift": lambda t: t.RandomAffine(0, (0.2, 0.2)),
    "perspective": lambda t: t.RandomPerspective(0.6, 0.8, fill=30),
    "perspective_nearest": lambda t: t.RandomPerspective(0.3, 1, Mode.NEAREST),
    "quarter_turn_bilinear": lambda t: t.RandomRotation((-90, -90), Mode.BILINEAR),
    "half_turn": lambda t: t.RandomRotation((180, 180), Mode.BILINEAR),
    "expanding_bilinear": lambda t: t.RandomRotation(40, Mode.BILINEAR, expand=True),
    "double": lambda t: t.RandomAffine(0, (0.2, 0.2), (2, 2)),
    "half": lambda t: t.RandomAffine((45, 45), scale=(0.5, 0.5), shear=(45, 45)),
    "shear": lambda t: t.RandomAffine(0, shear=20, interpolation=Mode.BILINEAR),
    "fractional_fill": lambda t: t.RandomAffine(30, interpolation=Mode.BILINEAR, fill=127.6),
    "no_perspective": lambda t: t.RandomPerspective(0, 1),
}
V2_STEPS = {
    "photometric": v2.RandomPhotometricDistort(),
    "channels": v2.RandomChannelPermutation(),
    "rgb": v2.RGB(),
    "identity": v2.Identity(),
    "scale_jitter": v2.ScaleJitter((80, 60)),
    "shortest_size": v2.RandomShortestSize([40, 56, 72], 90),
    "random_resize": v2.RandomResize(40, 80),
    "zoom_out": v2.RandomZoomOut(fill=20, side_range=(1.0, 2.0)),
}
POLICIES = {
    "rand": lambda t, **options: t.RandAugment(2, 12, **options),
    "trivial": lambda t, **options: t.TrivialAugmentWide(**options),
    "imagenet": lambda t, **options: t.AutoAugment(**options),
    "svhn": lambda t, **options: t.AutoAugment(v1.AutoAugmentPolicy.SVHN, **options),
}


def to_floats(t, dtype=torch.float32):
    return [t.PILToTensor(), t.ConvertImageDtype(dtype)]


ENDINGS = {
    "to_tensor": lambda t: [t.ToTensor(), t.Normalize(MEAN, STD)],
    "bytes": lambda t: [t.PILToTensor()],
    "there_and_back": lambda t: [t.PILToTensor(), t.RandomCrop(40), t.ToPILImage()],
    "half": lambda t: [*to_floats(t, torch.float16), t.Normalize(MEAN, STD)],
    "bfloat16": lambda t: to_floats(t, torch.bfloat16),
    "moved_as_floats": lambda t: [*to_floats(t), t.Pad(3), t.RandomResizedCrop(40), t.RandomHorizontalFlip()],
    "erase_bytes": lambda t: [t.PILToTensor(), t.RandomErasing(0.7, value=255)],
    "erase_first": lambda t: [*to_floats(t), t.RandomErasing(value=(1, 0, 0.5)), t.Normalize(MEAN, STD)],
    "erase_noise": lambda t: [*to_floats(t), t.Normalize(MEAN, STD), t.RandomErasing(0.8, value="random")],
    "erase_bfloat16": lambda t: [*to_floats(t, torch.bfloat16), t.RandomErasing(1, value=0.3)],
}


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("case", STEPS)
def test_a_step_gives_torchvisions_draws_and_pixels(module, kind, case):
    worst = 0 if case in COLOR_STEPS else 0.003 if case.startswith("blur") else 4
    assert_like_library(STEPS[case](module), map(INPUTS[kind], IMAGES), worst=worst)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("case", WARPS)
def test_a_warp_gives_torchvisions_very_pixels(module, kind, case):
    assert_like_library(WARPS[case](module), map(INPUTS[kind], IMAGES), worst=WARP_ERROR)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("case", V2_STEPS)
def test_a_step_that_only_v2_has_gives_its_draws_and_pixels(kind, case):
    worst = 0 if case in ("photometric", "channels", "rgb") else 4
    assert_like_library(V2_STEPS[case], map(INPUTS[kind], IMAGES), worst=worst)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    "options", [{}, {"interpolation": Mode.BILINEAR, "fill": 90}], ids=["plain", "smooth"]
)
@pytest.mark.parametrize("case", POLICIES)
def test_a_policy_gives_torchvisions_draws_and_pixels(module, kind, options, case):
    worst = 4 if extension.kernels is None else 0.003 if options else 0
    assert_like_library(POLICIES[case](module, **options), map(INPUTS[kind], IMAGES), seeds=12, worst=worst)


@pytest.mark.filterwarnings("ignore:The transform `ToTensor")
@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("case", ENDINGS)
def test_the_steps_to_tensors_give_torchvisions_types_and_values(module, case):
    assert_like_library(module.Compose(ENDINGS[case](module)), IMAGES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("by_dict", [False, True])
def test_to_dtype_makes_each_kind_of_float(dtype, by_dict):
    to_dtype = v2.ToDtype({tv_tensors.Image: dtype, "others": None} if by_dict else dtype, scale=True)
    assert_like_library(v2.Compose([v2.ToImage(), to_dtype]), IMAGES)
    assert_like_library(v2.Compose([v2.ToImage(), to_dtype, v2.ToPureTensor()]), IMAGES)


@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.NEAREST_EXACT, Mode.LANCZOS, Mode.BOX, Mode.HAMMING])
def test_pillows_other_filters_are_exact(mode):
    assert wholly_fused(v1.Resize(37, mode))(IMAGES[0]) == v1.Resize(37, mode)(IMAGES[0])


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("seed", range(40))
def test_any_order_of_crops_pads_flips_and_resizes_merges_to_the_same_image(module, seed):
    t, generator = module, torch.Generator().manual_seed(seed)
    choices = [
        t.RandomCrop((30, 41), pad_if_needed=True, fill=200),
        t.RandomCrop(36, padding=(1, 2, 3, 4), pad_if_needed=True),
        t.CenterCrop((45, 34)),
        t.Pad((4, 3, 2, 1), fill=(1, 100, 200)),
        t.Pad(2, padding_mode="edge"),
        t.Pad((0, 5, 6, 1), padding_mode="reflect"),
        t.RandomHorizontalFlip(0.8),
        t.RandomVerticalFlip(0.8),
        t.Resize((52, 47)),
        t.RandomResizedCrop(44),
    ]
    steps = [choices[index] for index in torch.randint(len(choices), (5,), generator=generator)]
    limit = 0.1 if extension.kernels else 0.5
    assert_like_library(t.Compose(steps), IMAGES, seeds=1, mean=limit, worst=limit)


@pytest.mark.parametrize("kind", ["pil", "tensor"])
def test_the_preset_of_pretrained_weights_is_fused_and_follows_edits(kind):
    preset = models.EfficientNet_B0_Weights.DEFAULT.transforms(crop_size=40, resize_size=48)
    fast, images = wholly_fused(preset), list(map(INPUTS[kind], IMAGES))
    assert_like_library(preset, images, fast=fast, seeds=1, level=1 / 255 / 0.229)
    preset.crop_size, preset.mean[0] = [30, 20], 0.0
    assert_like_library(preset, images, fast=fast, seeds=1, level=1 / 255 / 0.229)


def assert_same_outcome(transform, kind, seeds=1):
    def outcome(function, seed):
        torch.manual_seed(seed)
        try:
            return np.asarray(function(INPUTS[kind](IMAGES[0]))).tobytes()
        except Exception as error:
            return repr(error)

    for seed in range(seeds):
        assert outcome(onecopy.fuse(transform), seed) == outcome(transform, seed)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", ["pil", "tensor"])
@pytest.mark.parametrize("bits", [0, 2.0, 2.5])
def test_odd_bits_get_the_result_or_the_error_of_torchvision(module, kind, bits):
    assert_same_outcome(module.RandomPosterize(bits, 1), kind)


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("kind", ["pil", "tensor"])
@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_colour_as_a_fill_is_refused_where_torchvision_refuses_it(module, kind, mode):
    assert_same_outcome(module.Pad(2, (1, 2, 3), mode), kind)


ODD_SETTINGS = {
    "no bins": lambda t: t.TrivialAugmentWide(0),
    "one bin": lambda t: t.TrivialAugmentWide(1),
    "float magnitude": lambda t: t.RandAugment(magnitude=9.0),
    "true magnitude": lambda t: t.RandAugment(magnitude=True),
    "tiny scale": lambda t: t.RandomAffine(0, scale=(1e-50, 1e-50)),
    "tiny sigma": lambda t: t.GaussianBlur(3, 1e-50),
    "nan chance": lambda t: v1.RandomApply([t.RandomInvert(1)], np.nan),
}


@pytest.mark.parametrize("module", [v1, v2])
@pytest.mark.parametrize("case", ODD_SETTINGS)
def test_an_odd_setting_gets_the_result_or_the_error_of_torchvision(module, case):
    assert_same_outcome(ODD_SETTINGS[case](module), "pil", seeds=20)


def test_every_known_step_of_torchvision_is_compared_here():
    def inside(step):
        return [step, *(inner for child in getattr(step, "transforms", ()) for inner in inside(child))]

    steps = [make(v1) for make in (*STEPS.values(), *WARPS.values(), *POLICIES.values())] + list(
        V2_STEPS.values()
    )
    steps += [step for make in ENDINGS.values() for step in make(v1)]
    compared = {type(inner).__name__ for step in steps for inner in inside(step)}
    assert set(known.TORCHVISION) - compared == {"ToImage", "ToDtype", "ToPureTensor"}


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([v1.PILToTensor(), v1.Resize(8, antialias=False)], "without antialiasing"),
        ([v1.ToTensor(), v1.ColorJitter(1)], "after the step to floats"),
        ([v1.ToTensor(), v1.RandomErasing(), v1.RandomHorizontalFlip()], "after RandomErasing"),
        ([v1.ToTensor(), v1.Pad(2, fill=0.5)], "fills floats"),
        ([v1.ToTensor(), v1.Normalize([1], [1]), v1.RandomRotation(9)], "fills floats"),
        ([v1.Pad(-2)], "negative"),
        ([v1.PILToTensor(), v1.ConvertImageDtype(torch.float64)], "converts to torch.float64"),
        ([v1.Resize(30), lambda image: image], "does not know it"),
    ],
)
def test_what_would_differ_runs_as_written(steps, reason):
    *before, last = onecopy.fuse(v1.Compose(steps)).explain().splitlines()
    assert all(line.endswith("fused") for line in before) and reason in last
    assert_like_library(v1.Compose(steps), IMAGES, wholly=False)


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("fill", [None, 0, 90])
def test_a_bilinear_warp_of_a_tensor_fades_into_its_fill_as_torchvisions(library, fill):
    transform = library.RandomAffine(20, scale=(0.8, 1.2), interpolation=Mode.BILINEAR, fill=fill)
    assert_like_library(
        transform, [torch.full((3, 28, 28), 200, dtype=torch.uint8)], worst=WARP_ERROR, seeds=8
    )
