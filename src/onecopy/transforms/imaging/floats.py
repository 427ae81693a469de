"""The step from bytes to floats. A byte has 256 values, so a table holds the library's very results."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# It matches `ChannelFloats` in csrc/kernels.h.
CHANNEL = np.dtype([("scale", "f8"), ("mean", "f8"), ("gain", "f8"), ("values", "f4", 256)])


class Floats(NamedTuple):
    """What each byte becomes in each channel, before it is rounded to its image's dtype."""

    scale: tuple[float, ...]  # `byte * scale + bias` gives it to rounding.
    bias: tuple[float, ...]
    table: bytes  # a `CHANNEL` for each channel

    @property
    def channels(self) -> NDArray[np.void]:
        return np.frombuffer(self.table, CHANNEL)


def table_of(values: ArrayLike, scale: ArrayLike = 1, mean: ArrayLike = 0, gain: ArrayLike = 1) -> bytes:
    """Pack (channels, 256) values, with a guess at their formula: `(byte * scale - mean) * gain` in float32.

    The kernel tries the formula on all bytes, and uses it if it gives the values, since it is quicker.
    """
    channels = np.empty(np.shape(values)[0], CHANNEL)
    channels["values"], channels["scale"], channels["mean"], channels["gain"] = values, scale, mean, gain
    return channels.tobytes()
