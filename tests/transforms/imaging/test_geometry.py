"""The warps of each set of kernels against Pillow's and torchvision's, value for value."""

import platform

import numpy as np
import pytest
import torch
from PIL import Image
from support.pictures import noise, scene, to_pil
from torchvision.transforms import InterpolationMode
from torchvision.transforms import _functional_tensor as v1_kernels
from torchvision.transforms.v2 import functional

from onecopy.transforms.imaging.agreement import warps_agree
from onecopy.transforms.imaging.edits import Kind, Manner
from onecopy.transforms.imaging.render import edited

FILTERS = ["bilinear", "bicubic", "nearest"]
IDENTITY = (1, 0, 0, 0, 1, 0)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="other builds round otherwise")


def warped(pixels, mode, fill, matrix, manner=Manner.PILLOW):
    values = FILTERS.index(mode), *((fill or (0,)) * 3)[:3], *matrix, fill is not None
    return edited(pixels, [(Kind.WARP if len(matrix) == 6 else Kind.PERSPECTIVE, manner, values)])


def by_pillow(pixels, mode, fill, matrix):
    image, method = to_pil(pixels), Image.Transform["AFFINE" if len(matrix) == 6 else "PERSPECTIVE"]
    image = image.transform(image.size, method, matrix, Image.Resampling[mode.upper()], fillcolor=fill)
    return np.asarray(image).reshape(pixels.shape)


def number(random, spread):
    """Round numbers put pixels on ties, and tiny ones just beside them."""
    value = random.normal(0, spread)
    return float(random.choice([value, round(value * 4) / 4, round(value, 1), value * 1e-16]))


def one_motion(random):
    matrix, place = list(IDENTITY), random.choice([1, 2, 3, 5])
    matrix[place] = number(random, 0.5 if place in (1, 3) else 9)
    return matrix


def affine(random):
    return [base + number(random, 9 if place % 3 == 2 else 0.5) for place, base in enumerate(IDENTITY)]


def far(random):
    matrix = affine(random)
    matrix[random.integers(6)] = random.choice([1e3, -4e4, 1e6])
    return matrix


MATRICES = {
    "shift or shear": one_motion,
    "whole shift": lambda random: [1, 0, int(random.normal(0, 9)), 0, 1, int(random.normal(0, 9))],
    "whole numbers": lambda random: [round(value) for value in affine(random)],
    "scale": lambda random: [value * (place not in (1, 3)) for place, value in enumerate(affine(random))],
    "affine": affine,
    "far": far,
    "perspective": lambda random: [*affine(random), number(random, 0.01), number(random, 0.01)],
}


def cases(shape, count):
    """Yield pixels, a fill and a matrix. Flat and nearly flat areas have levels close to whole numbers."""
    random = np.random.default_rng(0)
    for _ in range(count):
        height, width = random.integers(1, random.choice([4, 20, 90]), 2).tolist()
        pixels = noise(random, height, width, random.choice([1, 3]))
        if random.random() < 0.5:
            pixels = (random.random(pixels.shape) < 0.1) + np.uint8(random.integers(255))
        yield pixels, tuple(random.integers(256, size=pixels.shape[2]).tolist()), MATRICES[shape](random)


@on_x86
@pytest.mark.parametrize("mode", FILTERS)
@pytest.mark.parametrize("shape", MATRICES)
def test_any_warp_has_pillows_pixels(kernels, shape, mode):
    for pixels, *warp in cases(shape, 10 if kernels == "library" else 200):
        assert np.array_equal(warped(pixels, mode, *warp), by_pillow(pixels, mode, *warp)), warp


@on_x86
@pytest.mark.parametrize("mode", FILTERS)
@pytest.mark.parametrize("size", [(224, 224), (3, 40_000), (40_000, 3), (1, 600_000)])
def test_so_has_a_warp_of_a_large_image(kernels, size, mode):
    pixels = np.resize(scene(np.random.default_rng(1), 224, 224), (*size, 3))
    for matrix in (1, 0.3, 0, 0, 1, 0), (1, 0, 0, -1e-5, 1, 0), (0.999, 1e-5, 0.3, -1e-6, 1.001, 0.1):
        warp = mode, (1, 2, 3), matrix
        assert np.array_equal(warped(pixels, *warp), by_pillow(pixels, *warp)), matrix


@on_x86
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize(
    ("shape", "manner"),
    # v2 takes no affine matrix, so tests/transforms/test_steps.py sees to that.
    [
        ("shift or shear", Manner.V1),
        ("whole shift", Manner.V1),
        ("scale", Manner.V1),
        ("affine", Manner.V1),
        ("perspective", Manner.V1),
        ("perspective", Manner.V2),
    ],
)
def test_any_warp_of_a_tensor_has_torchvisions_pixels(kernels, shape, manner, mode):
    for turn, (pixels, color, matrix) in enumerate(cases(shape, 45)):
        planes, fill = torch.from_numpy(pixels).permute(2, 0, 1), (color, (0,), None)[turn % 3]
        if manner == Manner.V2:
            expected = functional.perspective(planes, None, None, InterpolationMode(mode), fill, matrix)
        elif shape == "perspective":
            expected = v1_kernels.perspective(planes, matrix, mode, fill)
        else:
            expected = v1_kernels.affine(planes, matrix, mode, fill)
            (a, b, c, d, e, f), x, y = matrix, pixels.shape[1] / 2, pixels.shape[0] / 2
            matrix = a, b, c + x - a * x - b * y, d, e, f + y - d * x - e * y  # from the corner
        assert np.array_equal(warped(pixels, mode, fill, matrix, manner), expected.permute(1, 2, 0)), matrix


@on_x86
@pytest.mark.parametrize("manner", Manner)
def test_the_check_at_run_time_finds_that_too(kernels, manner):
    assert warps_agree.__wrapped__(manner)


@pytest.mark.parametrize("manner", Manner)
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_what_lies_beyond_all_numbers_is_filled(kernels, mode, manner):
    pixels = np.zeros((9, 11, 3), np.uint8)
    for matrix in (1, 0, 1e300, 0, 1, 0), (1e308, 1e308, 0, 0, 1, 0), (0, 0, 0, 0, 0, 1e20, -2, 0):
        assert (warped(pixels, mode, (7,), matrix, manner) == 7).all()


@pytest.mark.parametrize(
    ("manner", "values"),
    [
        (Manner.PILLOW, (3, 0, 0, 0, *IDENTITY)),
        (Manner.PILLOW, (0.5, 0, 0, 0, *IDENTITY)),
        (Manner.PILLOW, (0, 0, 256, 0, *IDENTITY)),
        (Manner.PILLOW, (0, np.nan, 0, 0, *IDENTITY)),
        (Manner.PILLOW, (0, 0, 0, 0, 1, 0, np.inf, 0, 1, 0)),
        (Manner.PILLOW, (2, 0, 0, 0, np.nan, 0, 0, 0, 1, 0)),
        (Manner.V2, (1, 0, 0, 0, *IDENTITY)),
    ],
)
def test_values_out_of_range_are_refused(kernels, manner, values):
    with pytest.raises(ValueError):
        edited(np.zeros((4, 5, 3), np.uint8), [(Kind.WARP, manner, values)])
