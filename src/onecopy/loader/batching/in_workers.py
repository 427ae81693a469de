"""Batches that need the user's own code, made in a worker process or by the training loop itself."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from onecopy.fill.read_ahead import ReadAhead
from onecopy.identity import passes
from onecopy.loader.batching.batch import BatchWriter
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.collating import collate
from onecopy.loader.batching.fusing import FusingCaller, Pipelines
from onecopy.loader.batching.readers import BatchReads, Miss, SampleReader, read_ahead
from onecopy.loader.batching.routes import Routes
from onecopy.loader.batching.tables.samples import TableSamples
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.randomness.held import HeldGenerators, Verdicts
from onecopy.memory.stores.views import Views
from onecopy.readers.libraries import allow_lazy_images
from onecopy.transforms.lazy_image import finished
from onecopy.workers.in_place import Columns, InPlace, MirroredColumn, PlainColumn
from onecopy.workers.joining import Joining
from onecopy.workers.worker import check_cancelled, result_sender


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
    _in_place: InPlace = field(default_factory=InPlace)
    _joining: Joining | None = None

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
            vars(self).pop("_from_tables", None)
        self._latest = task.key, task.position
        is_plain = self.is_batched and self.collate_fn is default_collate and self._routes.rows.is_plain
        if is_plain and (taken := self._routes.rows.take([task], Views())) is not None:
            return taken.batch()
        self._held.seed(task.key, task.held_keys, task.position)
        with FusingCaller(self.pipelines).in_place():
            return self._batch(task) if self.is_batched else self.collate_fn(self.dataset[task.indices[0]])

    def inline(self, task: BatchTask) -> Any:
        """Make a batch in the training process, whose own sequences of random numbers go on."""
        with self._held.restored():
            return self(task)

    def close(self) -> None:
        if "_ahead" in vars(self):
            self._ahead.close()

    def _batch(self, task: BatchTask) -> Any:
        count = len(task.indices)
        if self.collate_fn is default_collate:
            return self._in_place.make(count, self._plain_column, partial(self._by_default, task))
        if self.in_worker and (sender := result_sender()):
            joining = self._joining = self._joining or Joining(sender, self.collate_fn)
            return self._in_place.make(
                count,
                partial(MirroredColumn, sender),
                lambda columns: joining.collate(self._samples(task), count, columns),
            )
        return self.collate_fn(self._samples(task))

    def _plain_column(self, nbytes: int, count: int) -> PlainColumn:
        return PlainColumn(self.memory.take((nbytes,), np.uint8)[1].untyped_storage(), count)

    def _by_default(self, task: BatchTask, columns: Columns) -> Any:
        if self._routes.reads_batches:
            return collate(default_collate, self._samples(task), columns)
        self._routes.confirm(task.indices)
        batch = BatchWriter(len(task.indices), self.memory, columns)
        self._read(task, batch.put)
        return batch.finish()

    def _samples(self, task: BatchTask) -> Any:
        if self._routes.reads_batches:
            return self.dataset.__getitems__(task.indices)
        self._routes.confirm(task.indices)
        if samples := self._from_tables.of(task):
            return samples
        samples = [None] * len(task.indices)
        self._read(task, lambda position, sample: samples.__setitem__(position, finished(sample)))
        return samples

    def _read(self, task: BatchTask, put: Callable[[int, Any], None]) -> None:
        with closing(BatchReads(task, self._routes, self._ahead)) as reads:
            reader = SampleReader(reads, has_lazy_images=self.in_worker and allow_lazy_images())
            for position in range(len(task.indices)):
                check_cancelled()
                reader.give(position, put)

    @cached_property
    def _ahead(self) -> ReadAhead[Miss]:
        return read_ahead(self._routes)

    @cached_property
    def _from_tables(self) -> TableSamples:
        return TableSamples(self._routes, keeps_mappings=not self.in_worker)

    @cached_property
    def _held(self) -> HeldGenerators:
        return HeldGenerators(self.dataset, self.collate_fn, verdicts=self.verdicts)
