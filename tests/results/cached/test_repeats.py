"""`cache` says at once where it would hold the same data many times, and says nothing elsewhere."""

import numpy as np
import pytest
import torch
from PIL import Image

import onecopy

pytestmark = pytest.mark.filterwarnings("error::onecopy.OnecopyWarning")
SERIES = np.random.default_rng(0).integers(0, 50_000, (200_000, 3), np.uint16)


class Windows:
    def __init__(self, stride, shape):
        self.stride, self.shape = stride, shape

    def __len__(self):
        return (len(SERIES) - 256) // self.stride

    def __getitem__(self, index):
        return self.shape(SERIES[index * self.stride :][:256].astype(np.int64))


SHAPES = {
    "tokens": lambda window: (window[:-1, 0], window[1:, 0]),
    "channels first": lambda window: {"x": torch.from_numpy(window.T) / 7, "y": 1},
    "rows": lambda window: window,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("stride", [1, 32])
def test_windows_that_overlap_are_told_to_share_the_series(name, stride, shape):
    with pytest.warns(onecopy.OnecopyWarning, match=r"many times over, .*B in all.*onecopy\.share"):
        dataset = onecopy.cache(Windows(stride, SHAPES[shape]), name)
    assert onecopy.stats(dataset).cached == 0


def with_prompt(window):
    return np.concatenate([SERIES[:3000, 0], window[:, 0], np.zeros(3000)])


@pytest.mark.parametrize(
    ("stride", "shape"), [(256, SHAPES["rows"]), (128, SHAPES["rows"]), (256, with_prompt)]
)
def test_other_windows_get_no_warning(name, stride, shape):
    onecopy.cache(Windows(stride, shape), name)


class Photos:
    def __init__(self, paths, length, row):
        self.paths, self.length, self.row = paths, length, row
        self.classes = ["cat", "dog"]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return Image.open(self.paths[self.row(index)]).convert("RGB")


@pytest.fixture
def paths(tmp_path):
    for number in range(9):
        Image.new("RGB", (300, 300), (number, 0, 0)).save(tmp_path / f"{number}.png")
    return sorted(map(str, tmp_path.glob("*.png")))


@pytest.mark.parametrize(("copies", "row"), [(1, lambda i: i % 9), (1, lambda i: i // 10), (10, lambda i: i)])
def test_files_that_come_again_are_told_to_memoize(name, paths, copies, row):
    with pytest.warns(onecopy.OnecopyWarning, match=r"same sample.*onecopy\.memoize"):
        onecopy.cache(Photos(paths * copies, 90, row), name)


def test_pixels_that_are_many_times_their_files_get_no_warning(name, paths):
    onecopy.cache(Photos(paths, 9, int), name)
