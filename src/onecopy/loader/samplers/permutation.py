"""A shuffle that is computed, not stored: a keyed bijection of range(length)."""

import math
from collections.abc import Callable

import numpy as np
from xxhash import xxh3_128_intdigest

from onecopy.datasets.leaf import Indices

# A Feistel network over so few values is visibly far from uniform, and a table of them is tiny.
_MOST_TABLED = 4096
_ROUNDS = 6
_MULTIPLIERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)


class Permutation:
    """A Feistel network over a rectangle of about sqrt(length) a side, which barely exceeds the length."""

    def __init__(self, length: int, *key: object) -> None:
        self._length = length
        bits = np.random.PCG64(xxh3_128_intdigest(repr((length, *key)).encode()))
        self._table = bits.random_raw(length).argsort(kind="stable") if length <= _MOST_TABLED else None
        self._keys = bits.random_raw(_ROUNDS)
        rows = math.isqrt(length) + 1
        self._sides = np.uint64(rows), np.uint64(-(-length // rows))

    def __call__(self, positions: Indices) -> Indices:
        if self._table is not None:
            return self._table[positions]
        encrypt: Callable[[Indices], Indices] = self._encrypt
        area = math.prod(map(int, self._sides))
        if area <= len(positions) * 9 // 8:  # Looking values up then costs less than a second encryption.
            encrypt = self._encrypt(np.arange(area)).take
        values = encrypt(positions)
        # A value outside the range is encrypted again: its cycle leads back inside.
        outside = np.flatnonzero(values >= self._length)
        while len(outside):
            values[outside] = again = encrypt(values[outside])
            outside = outside[again >= self._length]
        return values

    def _encrypt(self, positions: Indices) -> Indices:
        values, (side, other_side) = positions.astype(np.uint64), self._sides
        half = values // other_side
        other = values - half * other_side
        for key in self._keys:
            mixed = other ^ key
            mixed *= _MULTIPLIERS[0]
            mixed ^= mixed >> _HALF
            mixed *= _MULTIPLIERS[1]
            mixed >>= _HALF
            mixed *= side
            mixed >>= _HALF
            half += mixed
            np.minimum(half, half - side, out=half)  # The sum modulo `side`, since a negative wraps high.
            half, other, side, other_side = other, half, other_side, side
        return (half * other_side + other).view(np.int64)
