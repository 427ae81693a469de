"""Each colour edit against the library whose arithmetic it repeats, on every set of kernels."""

import math

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter
from support import photo
from timm.data.auto_augment import solarize_add
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from onecopy.transforms.imaging.edits import Kind, Manner
from onecopy.transforms.imaging.render import edited


def noise(height, width, channels=3, low=0, high=256):
    return np.random.default_rng([height, width]).integers(low, high, (height, width, channels), np.uint8)


PHOTO = np.array(photo(0, 96, 128))
# Their lines and planes end before, at and after the end of a vector.
SIZES = [(1, 1), (1, 40), (37, 1), (2, 5), (3, 3), (4, 32), (5, 34), (7, 65)]
IMAGES = [
    PHOTO,
    PHOTO[:, :, :1].copy(),
    noise(61, 67),
    noise(30, 41, low=17, high=200),
    np.full((20, 30, 3), (0, 77, 255), np.uint8),
    *(noise(*size, channels) for size in SIZES for channels in (1, 3)),
]
FACTORS = [0.0, 1e-9, 0.1, 0.6180339, 1.0, 1.3, 1.9, 300.0, 1e9, 1e30]
CASES = {
    Kind.BRIGHTNESS: ("adjust_brightness", FACTORS),
    Kind.CONTRAST: ("adjust_contrast", FACTORS),
    Kind.SATURATION: ("adjust_saturation", FACTORS),
    Kind.SHARPNESS: ("adjust_sharpness", FACTORS),
    Kind.HUE: ("adjust_hue", [-0.5, -0.21, -1e-9, 0, 0.003, 0.07, 1 / 3, 0.5]),
    Kind.POSTERIZE: ("posterize", range(1, 9)),
    Kind.SOLARIZE: ("solarize", [-3.0, 0, 0.5, 99.5, 128, 128 + 1e-9, 255]),
    Kind.INVERT: ("invert", [None]),
    Kind.AUTOCONTRAST: ("autocontrast", [None]),
    Kind.EQUALIZE: ("equalize", [None]),
}


pytestmark = pytest.mark.usefixtures("one_thread")


def on_pil(function, pixels):
    return np.atleast_3d(function(Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[:, :, 0])))


def by_torchvision(name, manner, pixels, *values):
    function = getattr(v2 if manner == Manner.V2 else v1, name)
    if manner == Manner.PILLOW:
        return on_pil(lambda image: function(image, *values), pixels)
    return function(torch.from_numpy(pixels).permute(2, 0, 1).contiguous(), *values).permute(1, 2, 0).numpy()


def assert_edit_gives(expected, pixels, kind, values, manner=Manner.PILLOW):
    ours = edited(pixels, [(kind, manner, values)], expected.shape)
    assert np.array_equal(ours, expected), (values, pixels.shape, (ours != expected).sum())


@pytest.mark.parametrize("manner", Manner, ids=lambda manner: manner.name)
@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.name)
def test_an_edit_gives_torchvisions_very_values(kernels, kind, manner):
    name, amounts = CASES[kind]
    for amount in amounts:
        values = () if amount is None else (amount,)
        for pixels in IMAGES:
            assert_edit_gives(by_torchvision(name, manner, pixels, *values), pixels, kind, values, manner)


@pytest.fixture(scope="module")
def all_colors():
    """Every colour, and what torchvision makes of it as a PIL image."""
    pixels = np.arange(1 << 24, dtype="<u4").view(np.uint8).reshape(4096, 4096, 4)[:, :, :3].copy()
    turned = by_torchvision("adjust_hue", Manner.PILLOW, pixels, 0.07)
    return pixels, turned, by_torchvision("rgb_to_grayscale", Manner.PILLOW, pixels)


@pytest.mark.parametrize("kernels", ["best", "portable"], indirect=True)
def test_hue_and_gray_are_pillows_for_every_colour(kernels, all_colors):
    pixels, turned, gray = all_colors
    assert_edit_gives(turned, pixels, Kind.HUE, (0.07,))
    assert_edit_gives(gray, pixels, Kind.GRAY, (1,))


def test_every_turn_of_the_hue_is_pillows(kernels):
    pixels = noise(40, 50)
    for turn in np.linspace(-0.5, 0.5, 256).tolist():
        assert_edit_gives(
            by_torchvision("adjust_hue", Manner.PILLOW, pixels, turn), pixels, Kind.HUE, (turn,)
        )


@pytest.mark.parametrize("manner", Manner, ids=lambda manner: manner.name)
def test_autocontrast_is_torchvisions_for_every_span(kernels, manner):
    for span in range(1, 256):
        lows = np.array([0, (255 - span) // 2, 255 - span])
        pixels = (np.arange(span + 1).reshape(1, -1, 1) + lows).astype(np.uint8)
        assert_edit_gives(
            by_torchvision("autocontrast", manner, pixels), pixels, Kind.AUTOCONTRAST, (), manner
        )


@pytest.mark.parametrize("manner", Manner, ids=lambda manner: manner.name)
@pytest.mark.parametrize("channels", [1, 3])
def test_gray_is_torchvisions(kernels, manner, channels):
    for pixels in [*IMAGES, noise(500, 500)]:
        expected = by_torchvision("rgb_to_grayscale", manner, pixels).repeat(channels, axis=2)
        assert_edit_gives(expected, pixels, Kind.GRAY, (channels,), manner)


def test_channels_are_permuted(kernels):
    for pixels in IMAGES:
        order = [2, 0, 1] if pixels.shape[2] == 3 else [0]
        assert_edit_gives(pixels[:, :, order], pixels, Kind.PERMUTE, order)


def test_the_values_that_only_timm_passes_work(kernels):
    for pixels in IMAGES:
        assert_edit_gives(pixels * 0, pixels, Kind.POSTERIZE, (0,))
        assert_edit_gives(pixels, pixels, Kind.SOLARIZE, (256,))
        for amount in (0, 1, 110, 128, 200):
            expected = on_pil(lambda image, amount=amount: solarize_add(image, amount), pixels)
            assert_edit_gives(expected, pixels, Kind.LIGHTEN_SHADOWS, (amount,))


@pytest.mark.parametrize("factor", [-0.4, -1e9])
def test_a_negative_factor_works_as_in_pillow(kernels, factor):
    expected = on_pil(lambda image: ImageEnhance.Color(image).enhance(factor), PHOTO)
    assert_edit_gives(expected, PHOTO, Kind.SATURATION, (factor,))


@pytest.mark.parametrize("radius", [0, 1e-30, 0.1, 0.77, math.sqrt(2), 2, 4.5, 40, 1e4, 1e8])
def test_a_box_blur_is_pillows_gaussian_blur(kernels, radius):
    for pixels in IMAGES:
        expected = on_pil(lambda image: image.filter(ImageFilter.GaussianBlur(radius)), pixels)
        assert_edit_gives(expected, pixels, Kind.BOX_BLUR, (radius,))


@pytest.mark.parametrize("sigma", [1e-20, 0.1, 0.3, 0.6, 0.9, 1.4, 2.0, 7.0, 1e20])
@pytest.mark.parametrize("size", [(23, 23), (3, 9), (1, 5), (71, 1)])
def test_a_blur_is_torchvisions_but_for_a_level_now_and_then(kernels, size, sigma):
    errors = []
    for pixels in IMAGES:
        # torchvision takes any kernel that reaches less far than the image's side.
        kernel = [min(size[0], 2 * pixels.shape[1] - 1), min(size[1], 2 * pixels.shape[0] - 1)]
        expected = by_torchvision("gaussian_blur", Manner.V2, pixels, kernel, [sigma, sigma])
        ours = edited(pixels, [(Kind.BLUR, Manner.V2, (*kernel, sigma))])
        errors.append(np.abs(ours.astype(int) - expected).ravel())
    assert np.concatenate(errors).max() <= 1
    assert errors[0].mean() <= 0.001 and np.concatenate(errors).mean() <= 0.003


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        *(
            (kind, (math.nan,) * 3)
            for kind in Kind
            if kind < Kind.WARP and CASES.get(kind, (0, 0))[1] != [None]
        ),
        (Kind.BRIGHTNESS, (-0.1,)),
        (Kind.HUE, (0.51,)),
        (Kind.GRAY, (2,)),
        (Kind.PERMUTE, (0, 1, 3)),
        (Kind.PERMUTE, (-1, 1, 2)),
        (Kind.POSTERIZE, (9,)),
        (Kind.POSTERIZE, (2.5,)),
        (Kind.LIGHTEN_SHADOWS, (1e30,)),
        (Kind.BLUR, (4, 3, 1)),
        (Kind.BLUR, (3, -1, 1)),
        (Kind.BLUR, (3, 9, 1)),
        (Kind.BLUR, (13, 3, 1)),
        (Kind.BLUR, (3, 3, 0)),
        (Kind.BOX_BLUR, (1e30,)),
    ],
)
def test_a_value_out_of_range_is_refused(compiled, kind, values):
    with pytest.raises(ValueError, match="out of range"):
        edited(noise(4, 6), [(kind, Manner.V1, values)])
