"""Edits that change an image's size or erase it, and chains of them, on each set of kernels."""

import numpy as np
import pytest
from support.pictures import noise, random_box

from onecopy.transforms.imaging.edits import EDIT, EXTENDING_MODES, Edit, Kind, Manner, list_edits
from onecopy.transforms.imaging.floats import Floats, table_of
from onecopy.transforms.imaging.patches import ONE, ZERO, Patch
from onecopy.transforms.imaging.render import edited, render
from onecopy.transforms.imaging.table import NEAREST, ROW, Box, nearest_inputs

LEVELS = Floats((1,) * 3, (0,) * 3, table_of(np.tile(np.arange(256), (3, 1))))


def extend(random, pixels):
    mode, (left, top, right, bottom) = random.integers(3), random.integers(0, 30, 4)
    result = np.pad(pixels, ((top, bottom), (left, right), (0, 0)), EXTENDING_MODES[mode])
    return Kind.EXTEND, (mode, left, top, right, bottom), result


def erase(random, pixels):
    (top, left, height, width), color = random_box(random, *pixels.shape[:2]), random.integers(256, size=3)
    result = pixels.copy()
    result[top : top + height, left : left + width] = color[: pixels.shape[2]]
    return Kind.ERASE, (top, left, height, width, *color), result


def reframe(random, pixels):
    top, left, height, width = box = random_box(random, *pixels.shape[:2])
    size, flip = random.integers(1, 70, 2).tolist(), random.integers(2)
    result = pixels[top + nearest_inputs(height, size[0])][:, left + nearest_inputs(width, size[1])]
    result = np.pad(result, ((2, 0), (0, 1), (0, 0)), constant_values=7)[:, :: -1 if flip else 1]
    return Kind.REFRAME, (*box, *size, -2, 0, *result.shape[:2], flip, 0, NEAREST, 7, 7, 7), result


def invert(random, pixels):
    return Kind.INVERT, (), ~pixels


def test_any_chain_of_edits_gives_what_numpy_does_step_by_step(kernels):
    random = np.random.default_rng(0)
    for _ in range(300):
        pixels = expected = noise(random, *random.integers(1, 40, 2), random.choice([1, 3]))
        edits = []
        for step in random.choice([extend, erase, reframe, invert], random.integers(1, 6)):
            kind, values, expected = step(random, expected)
            edits.append((kind, Manner.PILLOW, values))
        assert np.array_equal(edited(pixels, edits, expected.shape), expected)


def whole_rows(count, side):
    rows = np.zeros(count, ROW)
    for name in ("height", "width", "box_height", "box_width", "resized_height", "resized_width"):
        rows[name] = side
    rows["stride"], rows["slot"] = 3 * side, range(count)
    return rows


def test_a_patch_of_noise_is_normal_and_each_seed_has_its_own(kernels):
    rows, out = whole_rows(3, 200), np.empty((3, 3, 200, 200), np.float32)
    patch = Patch(Box(10, 20, 180, 170), ZERO + 5, ONE * 2, np.array([1, 2]), among=np.array([0, 2]))
    render(rows, [bytes(3 * 200**2)], out, floats=LEVELS, edits=list_edits([patch.as_edit()], rows))
    first, second = out[::2, :, 10:190, 20:190].reshape(2, -1)
    assert np.count_nonzero(out) == 2 * first.size
    assert abs(first.mean() - 5) < 0.03 and abs(first.std() - 2) < 0.03
    assert abs(np.mean(abs(first - 5) > 2 * 1.96) - 0.05) < 0.003
    assert (
        abs(np.corrcoef(first, second)[0, 1]) < 0.02 and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.02
    )
    assert np.array_equal(first, patch._replace(seed=1).values(3).ravel())


@pytest.mark.parametrize(
    "edits",
    [
        [(99, ())],
        [(Kind.ERASE, (4, 0, 5, 1))],
        [(Kind.ERASE, (0, 0, 1, 1, 256))],
        [(Kind.ERASE, (0, np.nan, 1, 1))],
        [(Kind.EXTEND, (3, 0, 0, 0, 0))],
        [(Kind.EXTEND, (0, -1, 0, 1, 0))],
        [(Kind.EXTEND, (0, 2**24, 0, 0, 0))],
        [(Kind.EXTEND, (0, 1, 0, 0, 0))],
        [(Kind.GRAY, (1,))],
        [(Kind.REFRAME, (1, 0, 8, 8, 8, 8, 0, 0, 8, 8))],
        [(Kind.REFRAME, (0, 0, 8, 8, 8, 8, 0, 0, 0, 8)), (Kind.INVERT, ())],
        [(Kind.REFRAME, (0, 0, 8, 8, 8, 1e30, 0, 0, 8, 8))],
        [(Kind.PATCH, (0, 1, 1, 8))],
        [(Kind.PATCH, (0, 0, 1, 1, 0, 0, 0, 1, 1, 1, -1))],
        [(Kind.PATCH, (0, 0, 1, 1)), (Kind.INVERT, ())],
    ],
    ids=str,
)
def test_an_edit_out_of_range_is_refused(compiled, edits):
    rows = whole_rows(1, 8)
    table = list_edits([Edit(kind, Manner.PILLOW, values) for kind, values in edits], rows)
    with pytest.raises(ValueError, match="cannot render row 0"):
        render(rows, [bytes(192)], np.empty((1, 3, 8, 8), np.float32), floats=LEVELS, edits=table)


@pytest.mark.parametrize(("first", "count"), [(0, 3), (2, 1), (-1, 1), (1, -1), (2**62, 2**62)])
def test_so_is_a_row_that_points_past_the_edits(kernels, first, count):
    rows = whole_rows(1, 8)
    rows["first_edit"], rows["edit_count"] = first, count
    with pytest.raises(ValueError, match="not among the edits"):
        render(rows, [bytes(192)], np.empty((1, 3, 8, 8), np.uint8), edits=np.zeros(2, EDIT))
