"""The draws that `Loader`'s threads make by position follow the libraries' distributions."""

import random

import numpy as np
import pytest
import torch

from onecopy.transforms.imaging.patches import Patch
from onecopy.transforms.imaging.table import Box
from onecopy.transforms.random_source import GLOBAL_GENERATORS, RandomSource

COUNT = 3000
WEIGHTS = [0.1, 0.5, 0.0, 0.4]
DRAWS = {
    "chance": lambda source: [source.torch.chance(0.3)],
    "uniform": lambda source: [source.torch.uniform(-2, 5)],
    "log_uniform": lambda source: [source.torch.log_uniform(0.3, 3.3)],
    "below": lambda source: [source.torch.below(7), source.python.below(3)],
    "gauss": lambda source: [source.python.gauss(9, 0.5)],
    "noise": lambda source: Patch(Box(0, 0, 1, 2), *source.torch.noise(1, 1, 2)).values(1).ravel(),
    "color": lambda source: source.torch.color(2).ravel(),
    "permutation": lambda source: source.torch.permutation(4) + source.python.permutation(3),
    "weighted": lambda source: [source.torch.weighted(4, WEIGHTS), source.python.weighted(4, None)],
    "several": lambda source: source.numpy.several(4, 2, WEIGHTS) + source.numpy.several(4, 2, None),
}


def distance(first, second):
    """Kolmogorov and Smirnov's."""
    points = np.concatenate([first, second])
    below = [np.searchsorted(np.sort(values), points, "right") / len(values) for values in (first, second)]
    return np.abs(below[0] - below[1]).max()


@pytest.mark.parametrize("case", DRAWS)
def test_a_draw_has_the_distribution_of_the_librarys(case):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    ours = np.array([DRAWS[case](RandomSource(b"key", position)) for position in range(COUNT)], float)
    theirs = np.array([DRAWS[case](GLOBAL_GENERATORS) for _ in range(COUNT)], float)
    assert max(map(distance, ours.T, theirs.T)) < 0.05
    assert distance(ours.prod(1), theirs.prod(1)) < 0.05


def test_draws_depend_on_the_key_and_the_position_alone():
    def draws(key, position):
        source = RandomSource(key, position)
        return [source.random() for _ in range(50)]

    assert draws(b"a", 3) == draws(b"a", 3)
    assert len({*draws(b"a", 3), *draws(b"a", 4), *draws(b"b", 3)}) == 150
