"""`DistributedSampler`: torch's, without a list of indices in every rank, and resumable in mid-epoch."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils import data

from onecopy.datasets.leaf import Indices
from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.loading.permutation import Permutation

_BLOCK = 8192  # Indices at a time: the arrays of one round stay in the core's cache.


class Progress:
    """How many indices a pass has given out, at no cost for each."""

    def __init__(self, steps: int = 0) -> None:
        self.end = steps
        self.block: Iterator[int] = iter(())

    @property
    def steps(self) -> int:
        return self.end - operator.length_hint(self.block)


class DistributedSampler(data.DistributedSampler[int]):
    """Gives each rank its part of a shuffle that is computed block by block.

    `order="torch"` gives exactly the indices of torch's sampler. `pad=False` gives each sample exactly
    once, for evaluation; ranks may then differ by a step, which hangs a collective in every step.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
        order: str = "computed",
    ) -> None:
        if order not in ("computed", "torch"):
            raise ArgumentError(f"order is {order!r}. It must be 'computed' or 'torch'.")
        if isinstance(dataset, data.IterableDataset) or not isinstance(dataset, Sized):
            raise UnsupportedError(
                f"a sampler needs a map-style dataset with a length, not a {type(dataset).__name__}."
            )
        super().__init__(dataset, *resolve_ranks(num_replicas, rank), shuffle, seed, drop_last)  # type: ignore[arg-type]
        self.pad = pad
        self.order = order
        self._length = len(dataset)
        self.num_samples = self._steps_from(0)
        if not pad and not drop_last:
            self.total_size = self._length
        # Where the epoch's order was when the number of ranks last changed; what is before it is seen.
        self._base = 0
        self._progress = Progress()
        self._resuming = False
        self._told_epoch = False
        self._used_epoch: int | None = None  # set by a Loader that has started a pass with it

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's shuffle. A loaded position stays if it lies in that epoch."""
        if not (self._resuming and epoch == self.epoch):
            self._base, self._progress, self._resuming = 0, Progress(), False
        self.epoch, self._told_epoch, self._used_epoch = epoch, True, None

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._lists(self._begin()))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last index that was given out."""
        position = {"epoch": int(self.epoch), "base": self._base, "steps": self._progress.steps}
        return {**self._settings(), "seed": int(self.seed), "num_replicas": self.num_replicas, **position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from any rank's state. With another number of ranks, the unseen samples are dealt anew."""
        check_state(
            state, self._settings(), "sampler", also=("seed", "num_replicas", "epoch", "base", "steps")
        )
        base, steps = state["base"], state["steps"]
        if state["num_replicas"] != self.num_replicas:
            base, steps = min(base + steps * state["num_replicas"], self._length), 0
        self.seed, self._used_epoch = state["seed"], None
        # StatefulDataLoader loads late, after the loop has already named the epoch that follows.
        if not (self._told_epoch and self.epoch > state["epoch"] and steps >= self._steps_from(base)):
            self.epoch, self._base, self._progress, self._resuming = (
                state["epoch"],
                base,
                Progress(steps),
                True,
            )

    def _settings(self) -> dict[str, Any]:
        """What a state must have in common with the sampler that loads it."""
        names = "shuffle", "drop_last", "pad", "order"
        return {"length": self._length, **{name: getattr(self, name) for name in names}}

    def _begin(self) -> Progress:
        """Start a pass. A loaded position is used up only by a pass that is really read."""
        if not self._resuming:
            self._base = 0
        self._progress = Progress(self._progress.steps if self._resuming else 0)
        return self._progress

    def _lists(self, progress: Progress) -> Iterator[Iterator[int]]:
        for block in self._blocks(progress.end):
            progress.block = iter(block.tolist())
            progress.end += len(block)
            yield progress.block

    def _blocks(self, start: int) -> Iterator[Indices]:
        self._resuming = self._told_epoch = False
        end, index_at = self._steps_from(self._base), self._epoch_order()
        for first in range(start, end, _BLOCK):
            yield index_at(np.arange(first, min(first + _BLOCK, end)))

    def _steps_from(self, base: int) -> int:
        rest = self._length - base
        if self.drop_last:
            return rest // self.num_replicas
        return len(range(0 if self.pad else self.rank, rest, self.num_replicas))

    def _epoch_order(self) -> Callable[[Indices], Indices]:
        """Return the function from this rank's steps to its indices."""
        base, rest, rank, ranks = self._base, self._length - self._base, self.rank, self.num_replicas

        def positions(steps: Indices) -> Indices:
            ahead = steps * ranks + rank
            # Padding starts over at the beginning, as torch's does.
            return base + (ahead % rest if len(ahead) and ahead[-1] >= rest else ahead)

        if not self.shuffle:
            return positions
        if self.order == "computed":
            permutation = Permutation(self._length, int(self.seed), int(self.epoch))
            return lambda steps: permutation(positions(steps))
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        dtype = torch.int32 if self._length < 2**31 else torch.int64
        shuffled = torch.randperm(self._length, generator=generator, dtype=dtype, device="cpu").numpy()
        own = shuffled[positions(np.arange(self._steps_from(base)))]
        return lambda steps: own[steps]


def resolve_ranks(num_replicas: int | None, rank: int | None) -> tuple[int, int]:
    if num_replicas is None or rank is None:
        if dist.is_available() and dist.is_initialized():
            world, own = dist.get_world_size(), dist.get_rank()
        elif num_replicas == 1 or (num_replicas is None and os.environ.get("WORLD_SIZE", "1") in ("", "1")):
            world, own = 1, 0
        else:
            told = (
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}"
                if num_replicas is None
                else f"num_replicas is {num_replicas}"
            )
            raise ArgumentError(
                f"{told}, but there is no process group, so every rank would read the same samples. "
                "Call torch.distributed.init_process_group first, or pass num_replicas and rank."
            )
        num_replicas, rank = world if num_replicas is None else num_replicas, own if rank is None else rank
    if not 0 <= rank < num_replicas:
        raise ArgumentError(
            f"rank is {rank}, and num_replicas {num_replicas}. Ranks count from 0 to num_replicas - 1."
        )
    return num_replicas, rank


def check_state(state: Any, settings: Mapping[str, Any], what: str, *, also: tuple[str, ...]) -> None:
    if not isinstance(state, Mapping) or not {*settings, *also} <= state.keys():
        raise ArgumentError(
            f"this is not the state of a onecopy {what}. Pass what its state_dict() returned."
        )
    for name, value in settings.items():
        if state[name] != value:
            label = "dataset length" if name == "length" else name
            raise ArgumentError(
                f"the state was saved with {label} {state[name]!r}, and this {what} has {value!r}. "
                "Resume with the same dataset and settings, or start the epoch anew with set_epoch."
            )
