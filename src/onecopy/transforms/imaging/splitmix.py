"""splitmix64, whose random numbers are the hashes of a counter that advances by `STEP`."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

CONSTANTS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# As arrays with no axes, which NumPy takes sooner than its scalars.
STEP, _FIRST_FACTOR, _SECOND_FACTOR = (np.array(each, np.uint64) for each in CONSTANTS)
_30, _27, _31, _11 = (np.array(each, np.uint64) for each in (30, 27, 31, 11))


def mixed(counters: NDArray[np.uint64]) -> NDArray[np.uint64]:
    bits = counters ^ counters >> _30
    bits *= _FIRST_FACTOR
    bits ^= bits >> _27
    bits *= _SECOND_FACTOR
    bits ^= bits >> _31
    return bits


def uniform(counters: NDArray[np.uint64]) -> NDArray[np.float64]:
    """Return numbers in [0, 1)."""
    return np.multiply((mixed(counters) >> _11).view(np.int64), 2**-53, dtype=np.float64)
