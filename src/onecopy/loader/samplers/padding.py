"""The samples that a distributed sampler repeats, so that all ranks get equally many."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Sequence, Sized
from functools import cache
from itertools import product
from typing import Any

from torch.utils import data

from onecopy.loader.samplers.distributed import DistributedSampler


def real_samples(sampler: Any) -> int | None:
    """Return how many samples all ranks get in this pass, without the padding. None if that is not known."""
    if isinstance(sampler, DistributedSampler):
        rest = sampler._epoch_length - sampler._base
        return rest - rest % sampler.num_replicas if sampler.drop_last else rest
    if type(sampler).__iter__ is data.DistributedSampler.__iter__:
        return int(min(len(sampler.dataset), sampler.total_size))
    is_whole = isinstance(sampler, Sized) and (getattr(sampler, "num_replicas", 1) or 1) == 1
    return len(sampler) if is_whole else None


def padding_last(sampler: Any, indices: list[Any]) -> list[Any]:
    """Return this rank's last batch, such that the padding comes last when all ranks' are joined.

    A sampler pads the end of each of its last ranks' batches, but what is gathered can only be cut short.
    """
    if not isinstance(sampler, data.DistributedSampler) or (real := real_samples(sampler)) is None:
        return indices
    ranks, size = sampler.num_replicas, len(indices)
    first_padded = real % ranks
    if not 0 < first_padded <= sampler.rank or not getattr(sampler, "pad", True):
        return indices

    @cache
    def last_batch(rank: int) -> Sequence[Any]:
        if rank == sampler.rank:
            return indices
        other = copy.copy(sampler)
        other.rank = rank
        if isinstance(other, DistributedSampler):
            other._resuming = True  # It keeps the part of the epoch that was dealt anew.
        return deque(other, size)

    places = sorted(product(range(first_padded, ranks), range(size)), key=lambda place: place[1] == size - 1)
    start = (sampler.rank - first_padded) * size
    return [last_batch(rank)[place] for rank, place in places[start : start + size]]
