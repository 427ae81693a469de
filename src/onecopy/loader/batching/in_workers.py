"""Batches that need the user's own code, made in a worker process or by the training loop itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import Subset, default_collate

from onecopy.datasets.tree import read_as
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.loader.batching.batch import Batch
from onecopy.loader.batching.collating import collate
from onecopy.loader.batching.columns import BatchMemory
from onecopy.loader.batching.plan import Plan
from onecopy.loader.batching.read_ahead import ReadAhead
from onecopy.loader.batching.readers import FusingReader, Pipelines, finished
from onecopy.loader.batching.task import Task
from onecopy.loader.batching.user_datasets import FusedAttributes
from onecopy.transforms.random_source import RandomSource
from onecopy.workers.worker import check_cancelled, result_array


def take_for_result(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray[Any], torch.Tensor]:
    """Give memory that a worker sends back without a copy."""
    array = result_array(shape, dtype)
    return array, torch.from_numpy(array)


@dataclass
class BatchMaker:
    """It pickles until it is first called, and looks at the dataset only then, after `worker_init_fn`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    pipelines: Pipelines
    memory: BatchMemory

    def __call__(self, task: Task) -> Any:
        """Make a batch. All that it draws follows from the task, whichever process makes it."""
        random = RandomSource(task.key, task.position)
        random.seed_globals()
        if self._generators:
            self._generators.seed(random.below(2**53))
        with self._fused.in_place():
            return self._batch(task) if self.is_batched else self.collate_fn(self.dataset[task.indices[0]])

    def inline(self, task: Task) -> Any:
        """Make a batch in the training process, whose own sequences of random numbers go on."""
        with GeneratorWatch(), self._generators.restored():
            return self(task)

    def close(self) -> None:
        if "_ahead" in vars(self):
            self._ahead.close()

    def _batch(self, task: Task) -> Any:
        count = len(task.indices)
        if self._reads_batches:
            return collate(self.collate_fn, self.dataset.__getitems__(task.indices))
        if self.collate_fn is default_collate:
            batch = Batch(count, self.memory)
            self._read(task, batch.put)
            return batch.finish()
        samples: list[Any] = [None] * count
        self._read(task, lambda position, sample: samples.__setitem__(position, finished(sample)))
        return collate(self.collate_fn, samples)

    def _read(self, task: Task, put: Callable[[int, Any], None]) -> None:
        reader, reads = (
            FusingReader(self.pipelines, self._ahead),
            self._ahead.start(self.dataset, task.indices),
        )
        try:
            for position, index in enumerate(task.indices):
                check_cancelled()
                reader.give(partial(put, position), self.dataset, index, task.key, task.position + position)
        finally:
            self._ahead.forget(reads)

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self.dataset, self.pipelines)

    @cached_property
    def _reads_batches(self) -> bool:
        """Tell whether the user's dataset has a `__getitems__` that `DataLoader` would reach."""
        dataset = self.dataset
        while read_as(dataset) is Subset:
            dataset = dataset.dataset
        return read_as(dataset) is None and bool(getattr(dataset, "__getitems__", None))

    @cached_property
    def _ahead(self) -> ReadAhead:
        return ReadAhead(self._plan.caches)

    @cached_property
    def _fused(self) -> FusedAttributes:
        return FusedAttributes(
            self._plan.user_datasets if self.is_batched else [self.dataset], self.pipelines
        )

    @cached_property
    def _generators(self) -> PrivateGenerators:
        return PrivateGenerators(self.dataset, self.collate_fn)
