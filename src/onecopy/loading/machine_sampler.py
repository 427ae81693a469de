"""`MachineSampler`: each machine keeps a fixed share of the dataset, so that the cluster's RAM adds up."""

from __future__ import annotations

import os
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from onecopy.datasets.leaf import Indices
from onecopy.errors import ArgumentError
from onecopy.loading.permutation import Permutation
from onecopy.loading.samplers import DistributedSampler


class MachineSampler(DistributedSampler):
    """Gives each machine a fixed random share of the samples, which its ranks reshuffle every epoch."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        ranks_per_machine: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(dataset, num_replicas, rank, seed=seed)
        if ranks_per_machine is None:
            ranks_per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", self.num_replicas))
        if ranks_per_machine < 1:
            raise ArgumentError(f"ranks_per_machine is {ranks_per_machine}. It must be at least 1.")
        self._machines = [rank // ranks_per_machine for rank in range(self.num_replicas)]

    def machine_indices(self) -> Indices:
        """Return this machine's share."""
        start, size = self._share()
        return Permutation(self._length, int(self.seed), "shares")(np.arange(start, start + size))

    def _share(self) -> tuple[int, int]:
        """Return where this machine's share starts in the fixed order, and its size."""
        own, ranks = self._machines[self.rank], self.num_replicas
        sizes = [len(range(rank, self._length, ranks)) for rank in range(ranks)]
        start = sum(size for size, machine in zip(sizes, self._machines) if machine < own)
        size = sum(size for size, machine in zip(sizes, self._machines) if machine == own)
        return (start, size) if size else (0, min(1, self._length))  # With no share, it pads.

    def _settings(self) -> dict[str, Any]:
        return {**super()._settings(), "machines": self._machines}

    def _epoch_order(self) -> Callable[[Indices], Indices]:
        own = self._machines[self.rank]
        peers = [rank for rank, machine in enumerate(self._machines) if machine == own]
        start, size = self._share()
        fixed = Permutation(self._length, int(self.seed), "shares")
        shuffle = Permutation(size, int(self.seed), int(self.epoch), own)
        return lambda steps: fixed(start + shuffle((steps * len(peers) + peers.index(self.rank)) % size))
