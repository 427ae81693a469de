"""Drawing indices by weight, from a table that the machine holds once.

The table is the running sum of the weights, in 8 bytes each. A draw is a function of a key and its position
alone, so ranks need no common state, and a resumed epoch starts anywhere at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from xxhash import xxh3_64_intdigest, xxh3_128

from onecopy.datasets.leaf import Indices
from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.transforms.random_source import uniform_at

Floats = NDArray[np.float64]

_CHUNK = 1 << 18  # Weights at a time, so that no rank needs a second copy of them all.
_MOST_BUCKETS = 1 << 18
_WEIGHTS_PER_BUCKET = 256


class WeightTable:
    """The machine's table for the weights with some digest. Only its first user asks for `chunks`."""

    def __init__(self, digest: str, length: int, chunks: Iterable[Floats]) -> None:
        def build(writer: BlobWriter) -> bytes:
            for chunk in chunks:
                writer.append(chunk.view(np.uint8), align=1)
            return b""

        blob = Blob.obtain(Identity("weights", "sampler weights", digest), Placement.of(), build)
        self.digest = digest
        self.sums: Floats = blob.data[: 8 * length].view(np.float64)

    @classmethod
    def of(cls, weights: ArrayLike | torch.Tensor, length: int) -> WeightTable:
        """Check a user's weights for a dataset of `length` samples, and return their table."""
        values, digest, largest = _one_for_each_sample(weights, length), xxh3_128(b"running sums"), 0.0
        for number, chunk in enumerate(_chunks(values)):
            if not (is_valid := np.isfinite(chunk) & (chunk >= 0)).all():
                position = int(is_valid.argmin())
                raise ArgumentError(
                    f"weights[{number * _CHUNK + position}] is {chunk[position]}.",
                    remedy="Each weight must be a finite number from 0 up. Give 0 to leave a sample out.",
                )
            digest.update(chunk.data)  # type: ignore[arg-type, unused-ignore]
            largest = max(largest, float(chunk.max()))
        if not largest:
            raise ArgumentError("all weights are zero.", remedy="Give at least one sample a positive weight.")
        return cls(digest.hexdigest(), length, _running_sums(_chunks(values), largest))

    def draws(self, *key: object) -> Callable[[Indices], Indices]:
        """Return the function from positions to the indices that are drawn there."""
        start = np.uint64(xxh3_64_intdigest(repr(key).encode()))
        return lambda positions: self.indices_at(uniform_at(positions, start))

    def indices_at(self, shares: Floats) -> Indices:
        """Return the sample on which each share of the total weight, from 0 to below 1, falls.

        `np.searchsorted` would wait for memory at each step of each search. Here the searches take their
        steps together, and each starts from the small range that its bucket gives.
        """
        buckets = (shares * (len(self._starts) - 1)).astype(np.int64)
        found, last, targets = self._starts[buckets], self._starts[buckets + 1], self._targets(shares)
        for power in reversed(range(int((last - found).max(initial=0)).bit_length())):
            probes = np.minimum(found + ((1 << power) - 1), last)
            found += (self.sums.take(probes) <= targets).astype(np.int64) << power
        return found

    @cached_property
    def _starts(self) -> Indices:
        """The sample at which each of some equal buckets of the total weight begins, and the last ends."""
        # With a power of two, a share's bucket is computed without rounding.
        count = min(1 << (len(self.sums) // _WEIGHTS_PER_BUCKET).bit_length(), _MOST_BUCKETS)
        return np.searchsorted(self.sums, self._targets(np.arange(count + 1) / count), "right")

    def _targets(self, shares: Floats) -> Floats:
        total = self.sums[-1]
        targets: Floats = np.minimum(shares * total, np.nextafter(total, 0))
        return targets


def _one_for_each_sample(
    weights: ArrayLike | torch.Tensor, length: int
) -> NDArray[np.generic] | torch.Tensor:
    try:
        values = weights.detach() if isinstance(weights, torch.Tensor) else np.asarray(weights)
        if isinstance(values, np.ndarray) and values.dtype.kind == "O":
            values = values.astype(np.float64)
    except (TypeError, ValueError):
        values = None
    if values is None or (
        values.is_complex() if torch.is_tensor(values) else values.dtype.kind not in "biuf"
    ):
        raise UnsupportedError(
            f"weights is a {type(weights).__name__} that does not hold plain numbers.",
            remedy="Pass a list, array or tensor with one number for each sample.",
        )
    if tuple(values.shape) != (length,):
        found = f"{len(values):,} weights" if values.ndim == 1 else f"weights of shape {tuple(values.shape)}"
        raise ArgumentError(
            f"there are {found} for {length:,} samples.",
            remedy="Give one for each sample. With one for each class, pass class_weights[labels].",
        )
    return values


def _chunks(values: NDArray[np.generic] | torch.Tensor) -> Iterator[Floats]:
    for start in range(0, len(values), _CHUNK):
        chunk = values[start : start + _CHUNK]
        yield np.ascontiguousarray(chunk.cpu().double() if torch.is_tensor(chunk) else chunk, np.float64)


def _running_sums(chunks: Iterator[Floats], largest: float) -> Iterator[Floats]:
    so_far = 0.0
    for chunk in chunks:
        sums = chunk / largest  # so that the total cannot overflow
        sums[0] += so_far
        so_far = np.cumsum(sums, out=sums)[-1]
        yield sums
