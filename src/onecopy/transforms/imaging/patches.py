"""Erasing a box of a finished image, with floats that no byte stands for. csrc/patch.c does the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.transforms.imaging import splitmix
from onecopy.transforms.imaging.edits import Edit, Kind, Manner
from onecopy.transforms.imaging.table import Box

Values = NDArray[np.float32]
ZERO, ONE = np.zeros((1, 1, 1), np.float32), np.ones((1, 1, 1), np.float32)


class Patch(NamedTuple):
    """It writes `color + spread * noise`. For a batch, the box, colour and seed may differ by image."""

    box: Box
    color: Values  # broadcasts to (channels, height, width), or for a batch to (channels, 1, images)
    spread: Values = ZERO  # broadcasts to (channels, 1, 1)
    seed: Any = 0  # of the noise, below 2**53
    among: NDArray[np.intp] | None = None  # as in `Edit`

    @classmethod
    def of_edit(cls, values: NDArray[np.float64], channels: int) -> Patch:
        color, spread = values[4:10].astype(np.float32).reshape(2, 3, 1, 1)[:, :channels]
        return cls(Box(*map(int, values[:4])), color, spread, int(values[10]))

    def as_edit(self) -> Edit:
        colors, spreads = (list(each[:, 0]) * 3 for each in (self.color, self.spread))
        return Edit(Kind.PATCH, Manner.PILLOW, (*self.box, *colors[:3], *spreads[:3], self.seed), self.among)

    def normalized(self, mean: Values, std: Values) -> Patch:
        return self._replace(color=(self.color - mean) / std, spread=self.spread / std)

    def values(self, channels: int) -> Values:
        """Return what broadcasts to the (channels, height, width) that are written."""
        if not self.spread.item(0):
            return self.color
        return noise(self.seed, (channels, self.box.height, self.box.width)) * self.spread + self.color


def noise(seed: int, shape: tuple[int, ...]) -> Values:
    """Draw from 65,536 quantiles of the normal distribution, at a sixth of the cost of exact draws."""
    count = math.prod(shape)
    counters = np.arange(1, count // 4 + 2, dtype=np.uint64) * splitmix.STEP + np.uint64(seed)
    return (
        normal_quantiles().take(splitmix.mixed(counters).view(np.uint16)[:count], mode="wrap").reshape(shape)
    )


@cache
def normal_quantiles() -> Values:
    quantile = NormalDist().inv_cdf
    return np.array([quantile((rank + 0.5) / 2**16) for rank in range(2**16)], np.float32)


def write_patches(patches: Sequence[Patch], planes: NDArray[Any]) -> None:
    """Write patches into a (channels, height, width) array. uint16 stands for bfloat16."""
    for patch in patches:
        (top, left, height, width), values = patch.box, patch.values(len(planes))
        if planes.dtype == np.uint16:
            bits = values.view(np.uint32)
            values = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16  # type: ignore[assignment]
        planes[:, top : top + height, left : left + width] = values
