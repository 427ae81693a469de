"""Affine warps against Pillow's, on each set of kernels."""

import numpy as np
import pytest
from PIL import Image
from support.pictures import noise, scene, to_pil

from onecopy.transforms.imaging.geometry import affine, warp


def by_pillow(pixels, matrix, mode, fill):
    image = to_pil(pixels)
    resampling = Image.Resampling[mode.upper()]
    warped = image.transform(image.size, Image.Transform.AFFINE, matrix, resampling, fillcolor=fill)
    return np.asarray(warped).reshape(pixels.shape)


def random_cases(count):
    random = np.random.default_rng(0)
    for _ in range(count):
        height, width = random.integers(1, random.choice([4, 20, 120]), 2).tolist()
        pixels = noise(random, height, width, random.choice([1, 3]))
        turn, scale = random.choice([0, random.uniform(-180, 180)]), np.exp(random.normal())
        matrix = affine((width / 2, height / 2), turn, random.normal(0, 3, 2), scale, random.normal(0, 9, 2))
        yield pixels, matrix, tuple(random.integers(256, size=pixels.shape[2]).tolist())


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_any_warp_is_pillows_to_rounding(compiled, mode):
    if compiled.instruction_set() != "AVX2":
        pytest.skip("without AVX2, OpenCV warps")
    errors = np.concatenate(
        [
            (warp(pixels, matrix, mode, fill).astype(int) - by_pillow(pixels, matrix, mode, fill)).ravel()
            for pixels, matrix, fill in random_cases(400)
        ]
    )
    assert np.abs(errors).max() <= 2 and np.abs(errors).mean() < 0.15


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_shift_by_whole_pixels_and_a_flat_colour_are_exact(kernels, mode):
    pixels, shift = scene(np.random.default_rng(1), 30, 41), (1, 0, 5, 0, 1, -3)
    assert np.array_equal(warp(pixels, shift, mode, (1, 2, 3)), by_pillow(pixels, shift, mode, (1, 2, 3)))
    for level in range(0, 256, 15):
        flat = np.full((30, 41, 3), level, np.uint8)
        assert np.array_equal(warp(flat, affine((20, 15), 17.3), mode, (level,) * 3), flat)


def test_the_kernel_declines_what_is_out_of_its_range(compiled):
    pixels, out, identity = bytes(60), bytearray(60), (1, 0, 0, 0, 1, 0)
    for shape in (4, 6, 3), (0, 5, 3), (-4, -5, 3), (5, 6, 2), (2**30, 2**30, 3):
        assert not compiled.warp(pixels, out, shape, identity, 0, (0, 0, 0))
    for value in 1e12, np.inf, np.nan:
        assert not compiled.warp(pixels, out, (4, 5, 3), (value, 0, 0, 0, 1, 0), 0, (0, 0, 0))
    assert not compiled.warp(pixels, out[1:], (4, 5, 3), identity, 0, (0, 0, 0))
