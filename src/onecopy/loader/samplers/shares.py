"""The fixed order of a dataset's samples, of which `MachineSampler` gives each machine one stretch."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onecopy.datasets.leaf import CachedLeaf, Indices
from onecopy.datasets.shards.shards import Shards
from onecopy.datasets.tree import descend, leaves
from onecopy.loader.samplers.permutation import Permutation


def order_of_shares(dataset: object, length: int, seed: int) -> Callable[[Indices], Indices]:
    """Return a shuffle in which the samples of a shard stay together."""
    if not length or not any(isinstance(leaf, Shards) for leaf in leaves(dataset)):
        return Permutation(length, seed, "shares")
    groups, count = np.arange(length), length  # Any other sample is a group of its own.
    for branch in descend(dataset, np.arange(length)):
        if branch.kind is CachedLeaf and isinstance(branch.dataset, Shards) and branch.indices is not None:
            listing = branch.dataset._machine_cache.listing
            groups[... if branch.positions is None else branch.positions] = count + listing.shards_of(
                branch.indices
            )
            count += len(listing.firsts)
    return Permutation(count, seed, "shares")(groups).argsort(kind="stable").take
