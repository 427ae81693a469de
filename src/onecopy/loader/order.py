"""Which indices a pass of `Loader` reads, how far it has come, and going on from a saved position."""

from __future__ import annotations

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from onecopy.datasets.leaf import Indices
from onecopy.errors import ArgumentError
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.samplers.distributed import DistributedSampler


class Order(ABC):
    """One pass over a sampler. The position moves with `advance`, not with reading ahead."""

    def __init__(self, batches: Iterable[Sequence[Any]], position: int, count: int = 0) -> None:
        self.position, self.count = position, count  # in samples, and in batches
        self._batches = batches

    def tasks(self) -> Iterator[BatchTask]:
        position = self.position
        for indices in self._batches:
            yield BatchTask(indices, position)
            position += len(indices)

    def advance(self, task: BatchTask) -> None:
        self.position += len(task.indices)
        self.count += 1

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """Return what the loader's state holds of the position."""


class ComputedOrder(Order):
    """Over one of our samplers, which can start anywhere."""

    def __init__(self, sampler: DistributedSampler, batch_size: int, drop_last: bool) -> None:
        self._sampler = sampler
        self._progress = sampler._begin()
        start = self._progress.steps
        super().__init__(
            _grouped(sampler._blocks(start), batch_size, drop_last), start, -(-start // batch_size)
        )

    def advance(self, task: BatchTask) -> None:
        super().advance(task)
        self._progress.end = self.position

    def state(self) -> dict[str, Any]:
        return {"sampler": self._sampler.state_dict()}


class ReplayedOrder(Order):
    """Over any other sampler. To resume, it is run again from the same random state, and checked."""

    def __init__(
        self, batches: Iterable[Any], samplers: list[Any], saved: dict[str, Any] | None, rank: int
    ) -> None:
        self._rank = rank
        self._digest = 0
        if saved is None:
            self._start: dict[str, Any] = {"samplers": [_sampler_state(sampler) for sampler in samplers]}
            before, source = _global_states(), iter(batches)
            first = list(islice(source, 1))  # Samplers draw their shuffle for the first index.
            self._start["globals"] = {
                k: v for (k, v), now in zip(before.items(), _global_states().values()) if v != now
            }
            super().__init__(map(list, chain(first, source)), 0)
            return
        self._start = saved["start"]
        for sampler, state in zip(samplers, self._start["samplers"]):
            _restore_sampler(sampler, state)
        with GeneratorWatch():
            _restore_globals(self._start["globals"])
            source = map(list, batches)
            super().__init__(source, 0)
            for indices in islice(source, saved["batches"]):
                self.advance(BatchTask(indices, 0))
            self._batches = chain(list(islice(source, 1)), source)
        if self.count != saved["batches"] or (rank == saved["rank"] and self._digest != saved["digest"]):
            raise ArgumentError(
                "cannot resume in mid-epoch: the sampler does not repeat the order that it had when the "
                "state was saved.",
                remedy="Load each rank's own state, seed the sampler, or use onecopy.DistributedSampler.",
            )

    def advance(self, task: BatchTask) -> None:
        super().advance(task)
        indices = task.indices
        if set(map(type, indices)) != {int}:
            indices = [
                int(i) if isinstance(i, np.integer | torch.Tensor) and not i.shape else i for i in indices
            ]
        self._digest = xxh3_64_intdigest(repr(indices).encode(), self._digest) >> 1

    def state(self) -> dict[str, Any]:
        position = {"batches": self.count, "digest": self._digest, "rank": self._rank}
        return {"replay": {"start": self._start, **position}}


def _grouped(blocks: Iterator[Indices], size: int, drop_last: bool) -> Iterator[Sequence[int]]:
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        if count >= size:
            indices = np.concatenate(waiting, dtype=np.int64)
            batches, count = divmod(count, size)
            waiting = [indices[batches * size :]]
            view = indices.data
            for start in range(0, batches * size, size):
                yield view[start : start + size]
    if count and not drop_last:
        yield np.concatenate(waiting, dtype=np.int64).data


def _sampler_state(sampler: object) -> dict[str, Any]:
    state = {"own": sampler.state_dict()} if hasattr(sampler, "state_dict") else {}
    if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        state["generator"] = generator.get_state().tolist()
    return state


def _restore_sampler(sampler: Any, state: dict[str, Any]) -> None:
    if "own" in state:
        sampler.load_state_dict(state["own"])
    if "generator" in state:
        sampler.generator.set_state(torch.tensor(state["generator"], dtype=torch.uint8, device="cpu"))


def _global_states() -> dict[str, Any]:
    """As lists of numbers, which any checkpoint format takes."""
    numpy: Any = np.random.get_state(legacy=False)["state"]
    return {
        "python": list(random.getstate()[1]),
        "numpy": [*numpy["key"].tolist(), int(numpy["pos"])] if "key" in numpy else None,
        "torch": torch.get_rng_state().tolist(),
    }


def _restore_globals(states: dict[str, Any]) -> None:
    if "python" in states:
        random.setstate((3, tuple(states["python"]), None))
    if "numpy" in states:
        np.random.set_state(
            ("MT19937", np.array(states["numpy"][:-1], np.uint32), states["numpy"][-1], 0, 0.0)
        )
    if "torch" in states:
        torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))
