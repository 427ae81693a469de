"""The matrices of warps against those that the libraries hand to Pillow, to the last bit."""

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from onecopy.transforms import matrices
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.forms import RGB

COUNT = 200
RANDOM = np.random.default_rng(0)
HEIGHTS, WIDTHS = RANDOM.integers(8, 300, (2, COUNT))
ANGLES, SCALES, SHEARS = (
    RANDOM.uniform(-400, 400, COUNT),
    RANDOM.uniform(0.3, 3, COUNT),
    RANDOM.normal(0, 20, (2, COUNT)),
)
SHIFTS, INSETS = RANDOM.integers(-9, 9, (2, COUNT)), RANDOM.integers(0, 3, (4, 2, COUNT))
CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])[:, :, None] * [WIDTHS - 1, HEIGHTS - 1]
AFFINE = {"angle": ANGLES, "translate": SHIFTS, "scale": SCALES, "shear": SHEARS}


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("rotate", {"angle": ANGLES}),
        ("rotate", {"angle": ANGLES, "center": SHEARS}),
        ("affine", AFFINE),
        ("affine", {**AFFINE, "center": SHEARS}),
        ("perspective", {"startpoints": CORNERS, "endpoints": CORNERS + INSETS}),
    ],
)
def test_a_sample_and_a_batch_get_the_librarys_numbers(monkeypatch, library, function, arguments):
    def ours(height, width, arguments):
        if function == "perspective":
            return matrices.perspective(**arguments)
        return getattr(matrices, function)(Geometry(height, width, RGB), library is v2, **arguments)

    monkeypatch.setattr(Image.Image, "transform", lambda image, size, method, matrix, *_, **__: matrix)
    batch = ours(
        HEIGHTS, WIDTHS, {name: each if each.ndim == 1 else list(each) for name, each in arguments.items()}
    )
    for place, (height, width) in enumerate(zip(HEIGHTS.tolist(), WIDTHS.tolist())):
        own = {name: each[..., place].tolist() for name, each in arguments.items()}
        theirs = getattr(library, function)(Image.new("L", (width, height)), **own)
        assert list(ours(height, width, own)) == [numbers[place] for numbers in batch] == theirs


def test_corners_that_meet_have_no_matrix():
    assert matrices.perspective([[0, 0], [9, 0], [9, 9], [0, 9]], [[0, 0]] * 4) is None
