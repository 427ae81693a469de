"""Batches that need the user's own code, made in a worker process or by the training loop itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils.data import default_collate

from onecopy.fill.read_ahead import ReadAhead
from onecopy.identity import passes
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.loader.batching.batch import BatchWriter
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.collating import collate
from onecopy.loader.batching.fusing import FusedAttributes, Pipelines
from onecopy.loader.batching.readers import BatchReads, Miss, SampleReader, read_ahead
from onecopy.loader.batching.routes import Routes
from onecopy.loader.batching.task import BatchTask
from onecopy.transforms.lazy_image import finished
from onecopy.transforms.random_source import RandomSource
from onecopy.workers.worker import check_cancelled


@dataclass
class BatchMaker:
    """It pickles until it is first called, and looks at the dataset only then, after `worker_init_fn`."""

    dataset: Any
    collate_fn: Callable[[Any], Any]
    is_batched: bool
    pipelines: Pipelines
    memory: BatchMemory
    in_worker: bool = False
    _latest: tuple[bytes, int] = (b"", 0)  # the key and position of the last task

    def __call__(self, task: BatchTask) -> Any:
        """Make a batch. All that it draws follows from the task, whichever process makes it."""
        key, position = self._latest
        if task.key != key or task.position <= position:  # Another pass has begun.
            if self.in_worker:
                passes.reach_worker(self.dataset)
            self._routes = Routes(self.dataset, self.pipelines)
        self._latest = task.key, task.position
        random = RandomSource(task.key, task.position)
        random.seed_globals()
        if self._generators:
            self._generators.seed(random.below(2**53))
        with self._fused.in_place():
            return self._batch(task) if self.is_batched else self.collate_fn(self.dataset[task.indices[0]])

    def inline(self, task: BatchTask) -> Any:
        """Make a batch in the training process, whose own sequences of random numbers go on."""
        with GeneratorWatch(), self._generators.restored():
            return self(task)

    def close(self) -> None:
        if "_ahead" in vars(self):
            self._ahead.close()

    def _batch(self, task: BatchTask) -> Any:
        count = len(task.indices)
        if self._routes.reads_batches:
            return collate(self.collate_fn, self.dataset.__getitems__(task.indices))
        if self.collate_fn is default_collate:
            batch = BatchWriter(count, self.memory)
            self._read(task, batch.put)
            return batch.finish()
        samples: list[Any] = [None] * count
        self._read(task, lambda position, sample: samples.__setitem__(position, finished(sample)))
        return collate(self.collate_fn, samples)

    def _read(self, task: BatchTask, put: Callable[[int, Any], None]) -> None:
        self._routes.confirm(task.indices)
        with closing(BatchReads(task, self._routes, self._ahead)) as reads:
            reader = SampleReader(reads)
            for position in range(len(task.indices)):
                check_cancelled()
                reader.give(position, put)

    @cached_property
    def _ahead(self) -> ReadAhead[Miss]:
        return read_ahead()

    @cached_property
    def _fused(self) -> FusedAttributes:
        users = [route.leaf for route in self._routes.all if route.is_users]
        return FusedAttributes(users if self.is_batched else [self.dataset], self.pipelines)

    @cached_property
    def _generators(self) -> PrivateGenerators:
        return PrivateGenerators(self.dataset, self.collate_fn)
