"""`DistributedSampler`: torch's, without a list of indices in every rank, and resumable in mid-epoch.

An epoch is one sequence of indices, computed from the seed and the epoch's number. A *position* counts along
that sequence. The ranks take its positions in turn, and a *step* counts the indices of one rank.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils import data

from onecopy.datasets.leaf import Indices
from onecopy.errors import ArgumentError, warn
from onecopy.identity.hashing import qualified_name
from onecopy.loader.samplers.checks import State, check_dataset, check_order, check_state
from onecopy.loader.samplers.permutation import Permutation
from onecopy.loader.samplers.ranks import Ranks
from onecopy.loader.samplers.weights import WeightTable
from onecopy.stored_names import public

_BLOCK = 8192  # Indices at a time: the arrays of one round stay in the core's cache.
_ARGUMENTS = "num_replicas", "rank", "shuffle", "seed", "drop_last", "pad", "order", "num_samples"
_NOT_PICKLED = (
    *("total_size", "_length", "_epoch_length", "_weights", "_ranks", "_share", "_told_length"),
    *("_base", "_progress", "_loaded", "_resuming", "_told_epoch"),
)


class Progress:
    """How many indices a pass has given out, at no cost for each."""

    def __init__(self, steps: int = 0) -> None:
        self.end = steps
        self.block: Iterator[int] = iter(())

    @property
    def steps(self) -> int:
        return self.end - operator.length_hint(self.block)


class _OfShare:
    """An attribute of torch's sampler that depends on the ranks, and is brought up to date as it is read."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, sampler: DistributedSampler | None, _: type) -> Any:
        if sampler is None:
            return self
        sampler._follow_ranks()
        return vars(sampler)[self._name]

    def __set__(self, sampler: DistributedSampler, value: int) -> None:
        vars(sampler)[self._name] = value
        if self._name in ("num_replicas", "rank"):  # Assigning one is as good as passing it.
            sampler._ranks = Ranks(*(vars(sampler)[name] for name in ("num_replicas", "rank")))


@public
class DistributedSampler(data.DistributedSampler[int]):
    """Gives each rank its part of an epoch, like torch's, but stores no indices and resumes in mid-epoch.

    Args:
        dataset: Anything with a length.
        num_replicas: The number of ranks. The default is the process group's, even if that is made later.
            Until then it is the launcher's, or 1.
        rank: This process's rank. The default is found in the same way.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides the order, together with the epoch. All ranks must pass the same.
        drop_last: Leave out the last few samples, rather than repeat some, to give all ranks equally many.
        pad: `False` neither repeats nor drops a sample, for evaluation. Ranks may then differ by a step,
            which hangs a collective that runs in every step.
        order: `"torch"` gives exactly the indices of torch's sampler, and stores them as it does.
        weights: One number for each sample, the same on all ranks. Samples are then drawn with replacement,
            in proportion to their weights, as by `WeightedRandomSampler`.
        num_samples: How many samples an epoch has over all ranks. The default is the dataset's length.
            Without weights, a sample comes again only after all the others.

    Example:
        >>> labels = torch.tensor(train.targets)
        >>> balanced = onecopy.DistributedSampler(train, weights=1 / labels.bincount()[labels])
        >>> loader = onecopy.Loader(train, batch_size=256, sampler=balanced)
    """

    num_replicas = _OfShare()
    rank = _OfShare()
    num_samples = _OfShare()
    total_size = _OfShare()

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
        weights: ArrayLike | torch.Tensor | None = None,
        num_samples: int | None = None,
    ) -> None:
        check_dataset(dataset)
        check_order(order, shuffle, weights is not None, num_samples, len(dataset))
        # torch's constructor would fix the ranks for good. The order of attributes counts in keys.
        self.dataset = dataset  # type: ignore[assignment]
        vars(self).update(num_replicas=0, rank=0, epoch=0, drop_last=drop_last, num_samples=0)
        self.shuffle, self.seed = shuffle, seed
        self.pad = pad
        self.order = order
        self._length = len(dataset)
        self._epoch_length = self._length if num_samples is None else int(num_samples)
        self._weights = None if weights is None else WeightTable.of(weights, self._length)
        # Where the epoch's order was when the number of ranks last changed; what is before it is seen.
        self._base = 0
        self._progress = Progress()
        self._loaded = 1, 0, 0  # The ranks, base and steps of the position that was loaded last.
        self._resuming = False  # A position has been loaded, and no pass has used it yet.
        self._told_epoch = False  # `set_epoch` has been called since the last pass began.
        self._told_length = False
        self._ranks = Ranks(num_replicas, rank)
        self._share = 0, 0  # The number of ranks and this one's, as they were last found.
        self._follow_ranks()

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass. A loaded position stays if it lies in that epoch.

        Args:
            epoch: The same number on all ranks. `Loader` counts on by itself.
        """
        if not (self._resuming and epoch == self.epoch):
            self._base, self._progress, self._resuming = 0, Progress(), False
        self.epoch, self._told_epoch = epoch, True

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self._lists(self._begin()))

    def __len__(self) -> int:
        length: int = self.num_samples
        self._told_length = True
        return length

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last index that was given out, in numbers and text."""
        self._follow_ranks()
        position = {"epoch": int(self.epoch), "base": self._base, "steps": self._progress.steps}
        return {**self._settings(), "seed": int(self.seed), "num_replicas": self.num_replicas, **position}

    def load_state_dict(self, state: State) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned on any rank. With another number of ranks, the rest of the
                epoch is dealt anew.
        """
        self._check_state(state, "sampler")
        self._follow_ranks()
        loaded = state["num_replicas"], state["base"], state["steps"]
        base, steps = self._dealt_anew(*loaded)
        self.seed = state["seed"]
        # StatefulDataLoader loads late, after the loop has already named the epoch that follows.
        if not (self._told_epoch and self.epoch > state["epoch"] and steps >= self._steps_from(base)):
            self.epoch, self._base, self._progress = state["epoch"], base, Progress(steps)
            self._loaded, self._resuming = loaded, True

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments, the position, and any attributes that others have added."""
        self._follow_ranks()
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        state["position"] = {
            "length": self._length,
            "base": self._base,
            "steps": self._progress.steps,
            "resuming": self._resuming,
        }
        if not self._ranks.are_given:  # A copy finds the rank of the process that reads it.
            state["asked"] = {"num_replicas": self._ranks.num_replicas, "rank": self._ranks.rank}
        state["num_samples"] = self._settings()["num_samples"]
        if self._weights is not None:
            state["weight_sums"] = self._weights.digest, self._weights.sums
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_progress" in state:
            from onecopy.migrations import loader_pickles

            state = loader_pickles.sampler_state(state)
        state = dict(state)
        position, weights = state.pop("position"), state.pop("weight_sums", None)
        arguments = {name: state.pop(name) for name in _ARGUMENTS}
        # The dataset may refer to this sampler, and then has no length yet.
        DistributedSampler.__init__(self, range(position["length"]), **arguments)
        self._base, self._resuming = position["base"], position["resuming"]
        self._progress = Progress(position["steps"])
        self._loaded = self._share[0], self._base, self._progress.steps
        if asked := state.pop("asked", None):
            self._ranks = Ranks(asked["num_replicas"], asked["rank"])
        if weights is not None:
            self._weights = WeightTable(weights[0], self._length, [weights[1]])
        vars(self).update(state)

    def _fingerprint_(self) -> object:
        """In a key it counts by its pickle, but the same whether its ranks were given or found."""
        reduced: Any = self.__reduce_ex__(4)
        maker, *parts = reduced
        parts = [{k: v for k, v in p.items() if k != "asked"} if type(p) is dict else p for p in parts]
        return qualified_name(type(self)), qualified_name(maker), parts

    def _follow_ranks(self) -> None:
        if (share := self._ranks.current()) == self._share:
            return
        old_size, old_length = self._share[0], vars(self)["num_samples"]
        size, rank = self._share = share
        length = self._steps_from(0)
        total = length * size if self.pad or self.drop_last else self._epoch_length
        vars(self).update(num_replicas=size, rank=rank, num_samples=length, total_size=total)
        if size != old_size:
            self._base, steps = self._dealt_anew(*self._loaded) if self._resuming else (0, 0)
            self._progress = Progress(steps)
        if self._told_length and length != old_length and not self._ranks.are_given:
            self._told_length = False
            warn(
                f"the sampler's length was read as {old_length:,}, and is {length:,} now that it is rank "
                f"{rank} of {size}. If a schedule depends on it, compute that after init_process_group."
            )

    def _dealt_anew(self, ranks: int, base: int, steps: int) -> tuple[int, int]:
        """Return this sampler's base and steps for a position that some number of ranks have reached."""
        if ranks == self._share[0]:
            return base, steps
        return min(base + steps * ranks, self._epoch_length), 0

    def _settings(self) -> dict[str, Any]:
        """What a state must have in common with the sampler that loads it."""
        return {
            "length": self._length,
            **{name: getattr(self, name) for name in ("shuffle", "drop_last", "pad", "order")},
            "weights": None if self._weights is None else self._weights.digest,
            "num_samples": None if self._epoch_length == self._length else self._epoch_length,
        }

    def _check_state(self, state: State, what: str, *more: str) -> None:
        if isinstance(state, Mapping):  # Older states lack these.
            state = {"weights": None, "num_samples": None, **state}
        keys = "seed", "num_replicas", "epoch", "base", "steps", *more
        check_state(state, self._settings(), what, also=keys)

    def _begin(self) -> Progress:
        """Start a pass. A loaded position is used up only by a pass that is really read."""
        self._follow_ranks()
        self._ranks.check_sure()
        if len(self.dataset) != self._length:  # type: ignore[arg-type]
            warn(
                f"the dataset has {len(self.dataset):,} samples now, but the sampler still chooses among the "  # type: ignore[arg-type]
                f"first {self._length:,}. Make a new sampler, and a new loader with it."
            )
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
        self._follow_ranks()
        share, end, index_at = self._share, self._steps_from(self._base), self._epoch_order()
        for first in range(start, end, _BLOCK):
            if (now := self._ranks.current()) != share:
                raise ArgumentError(
                    f"this pass began as rank {share[1]} of {share[0]}, and the process is now rank {now[1]} "
                    f"of {now[0]}.",
                    remedy="Start the pass after init_process_group.",
                )
            yield index_at(np.arange(first, min(first + _BLOCK, end)))

    def _steps_from(self, base: int) -> int:
        """Return how many indices this rank gets of an epoch whose first `base` are seen."""
        (ranks, rank), rest = self._share, self._epoch_length - base
        return rest // ranks if self.drop_last else len(range(0 if self.pad else rank, rest, ranks))

    def _epoch_order(self) -> Callable[[Indices], Indices]:
        """Return the function from this rank's steps to its indices."""
        base, rest, (ranks, rank) = self._base, self._epoch_length - self._base, self._share

        def positions(steps: Indices) -> Indices:
            ahead = steps * ranks + rank
            # Padding starts over at the beginning, as torch's does.
            return base + (ahead % rest if len(ahead) and ahead[-1] >= rest else ahead)

        if self.order == "computed" or not self.shuffle:
            index_at = self._computed_order()
            return lambda steps: index_at(positions(steps))
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        dtype = torch.int32 if self._length < 2**31 else torch.int64
        shuffled = torch.randperm(self._length, generator=generator, dtype=dtype, device="cpu").numpy()
        own = shuffled[positions(np.arange(self._steps_from(base)))]
        return lambda steps: own[steps]

    def _computed_order(self) -> Callable[[Indices], Indices]:
        """Return the function from positions in the whole epoch to indices."""
        length, key = self._length, (int(self.seed), int(self.epoch))
        if self._weights is not None:
            return self._weights.draws(*key)
        if not self.shuffle:
            return lambda positions: positions % length
        if self._epoch_length <= length:
            return Permutation(length, *key)

        def several_shuffles(positions: Indices) -> Indices:
            rounds, indices = np.divmod(positions, length)
            for number in np.unique(rounds).tolist():
                indices[rounds == number] = Permutation(length, *key, number)(indices[rounds == number])
            return indices

        return several_shuffles
