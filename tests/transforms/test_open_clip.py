"""open_clip's transforms against their fused versions under one seed."""

import numpy as np
import pytest
from open_clip import transform as steps
from PIL import Image
from support import photo
from support.transforms import IMAGES, INPUTS, assert_like_library, seeded
from torch.utils.data import DataLoader
from torchvision import transforms as v1

import onecopy
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.forms import RGB
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.pipeline import Pipeline
from onecopy.transforms.random_source import GLOBAL_GENERATORS

LEVEL = 1 / 255 / 0.26  # one byte, once it is normalised

SIMCLR = {"color_jitter": (0.3, 0.3, 0.3, 0.08), "color_jitter_prob": 0.8, "gray_scale_prob": 0.3}
CASES = {
    "training": {"is_train": True},
    "simclr": {"is_train": True, "aug_cfg": SIMCLR},
    "timm": {"is_train": True, "aug_cfg": {"use_timm": True, "re_prob": 0.5}},
    "shortest": {},
    "oblong": {"image_size": (40, 56)},
    "longest": {"resize_mode": "longest", "fill_color": 99},
    "squash": {"resize_mode": "squash", "interpolation": "bilinear"},
}
CONVERSIONS = [steps._convert_to_rgb, steps.MaybeConvertMode()]


def made(case):
    return steps.image_transform(**{"image_size": 56, "is_train": False} | CASES[case])


@pytest.mark.filterwarnings("ignore:Unused augmentation")
@pytest.mark.parametrize("case", CASES)
def test_it_gives_open_clips_draws_and_pixels(case):
    gray = [] if case == "timm" else [IMAGES[0].convert("L")]
    assert_like_library(made(case), [*IMAGES, *gray], seeds=5, level=LEVEL)


@pytest.mark.parametrize("case", ["training", "longest"])
def test_other_inputs_give_open_clips_results(case):
    others = [*map(IMAGES[0].convert, ("P", "RGBA", "CMYK")), INPUTS["tensor"](IMAGES[1]), photo(0, 2, 400)]
    assert_like_library(made(case), others, wholly=False, level=LEVEL)


@pytest.mark.parametrize("case", ["shortest", "oblong", "longest"])
def test_a_loader_decides_on_whole_batches(case, folder):
    dataset = onecopy.ImageFolder(folder, made(case))
    sides = np.array([60, 90])
    assert Pipeline(dataset.transform).draw_batch(RGB, sides, sides[::-1], bytes(32), [0, 1]) is not None
    loader, ((expected, _),) = onecopy.Loader(dataset, 12), DataLoader(dataset, 12)
    assert loader.explain().startswith("Every step is fused")
    for _ in range(2):
        difference = (next(iter(loader))[0] - expected).abs()
        # Only the compiled kernels resize exactly as Pillow does.
        assert difference.max() < 2e-5 if extension.kernels else difference.mean() < 0.5 * LEVEL


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_converting_leaves_rgb_pixels_where_they_are(convert):
    pixels = np.zeros((8, 8, 3), np.uint8)
    assert Pipeline(convert).run_fused(GLOBAL_GENERATORS, LazyImage(pixels)).source is pixels
    assert_like_library(v1.Compose([convert, v1.CenterCrop(20)]), [IMAGES[0], IMAGES[0].convert("L")], mean=0)


@pytest.mark.parametrize("convert", CONVERSIONS)
def test_a_later_step_cannot_draw_on_the_original(convert):
    image = Image.new("RGB", (4, 4))
    onecopy.fuse(v1.Compose([convert, lambda each: each.putpixel((0, 0), (9, 9, 9))]))(image)
    assert image.getpixel((0, 0)) == (0, 0, 0)


def test_edits_and_patches_count(monkeypatch):
    jitter = steps.color_jitter(0.5, p=1)
    fast = onecopy.fuse(v1.Compose([jitter, steps._convert_to_rgb]))
    assert "as written" not in fast.explain() and seeded(fast, 0, IMAGES[0])[0] != IMAGES[0]
    jitter.transf.brightness = None
    assert fast(IMAGES[0]).tobytes() == IMAGES[0].tobytes()
    monkeypatch.setattr(steps._convert_to_rgb, "__code__", (lambda image: "patched").__code__)
    assert onecopy.fuse(steps._convert_to_rgb)(IMAGES[0]) == "patched"
    monkeypatch.setattr(steps.gray_scale, "__call__", lambda self, image: "patched")
    assert onecopy.fuse(steps.gray_scale())(IMAGES[0]) == "patched"
