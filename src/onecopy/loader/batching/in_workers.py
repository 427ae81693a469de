"""Batches that need the user's own code, made in a worker process or by the training loop itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch.utils.data import default_collate

from onecopy.fill.read_ahead import ReadAhead
from onecopy.identity import passes
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.loader.batching.batch import BatchWriter
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.collating import collate
from onecopy.loader.batching.fusing import FusingCaller, Pipelines
from onecopy.loader.batching.readers import BatchReads, Miss, SampleReader, read_ahead
from onecopy.loader.batching.routes import Routes
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.randomness.held import HeldGenerators, Verdicts
from onecopy.memory.stores.views import Views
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
    verdicts: Verdicts | None
    in_worker: bool = False
    worker_init_fn: Callable[[int], None] | None = None
    _initialized: dict[str, int] = field(default_factory=dict)
    _latest: tuple[bytes, int] = (b"", 0)  # the key and position of the last task

    def initialize(self, worker_id: int) -> None:
        """Call `worker_init_fn`, and note which generators it sets."""
        if self.worker_init_fn is not None:
            self._held, self._initialized = self._held.after(partial(self.worker_init_fn, worker_id))

    def __call__(self, task: BatchTask | None) -> Any:
        """Make a batch. All that it draws follows from the task, whichever process makes it.

        With no task, return the states of the generators that `worker_init_fn` has set.
        """
        if task is None:
            return self._initialized
        key, position = self._latest
        if task.key != key or task.position <= position:  # Another pass has begun.
            if self.in_worker:
                passes.reach_worker(self.dataset)
            self._routes = Routes(self.dataset, self.pipelines)
        self._latest = task.key, task.position
        is_plain = self.is_batched and self.collate_fn is default_collate and self._routes.rows.is_plain
        if is_plain and (taken := self._routes.rows.take([task], Views())) is not None:
            return taken.batch()
        RandomSource(task.key, task.position).seed_globals()
        self._held.seed(task.held_keys, task.position)
        with FusingCaller(self.pipelines).in_place():
            return self._batch(task) if self.is_batched else self.collate_fn(self.dataset[task.indices[0]])

    def inline(self, task: BatchTask) -> Any:
        """Make a batch in the training process, whose own sequences of random numbers go on."""
        with GeneratorWatch(), self._held.all.restored():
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
        return read_ahead(self._routes)

    @cached_property
    def _held(self) -> HeldGenerators:
        return HeldGenerators(self.dataset, self.collate_fn, verdicts=self.verdicts)
