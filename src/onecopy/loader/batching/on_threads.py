"""Batches that need none of the user's code, made on threads of the training process.

They are rendered from views of the caches, and again from copies if a cache has dropped records meanwhile.
"""

from __future__ import annotations

import concurrent.futures
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from onecopy.errors import SampleError
from onecopy.loader.batching.batch import BatchWriter
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.fusing import FusingCaller
from onecopy.loader.batching.readers import BatchReads, Detour, SampleReader, ThreadReader, read_ahead
from onecopy.loader.batching.routes import Routes
from onecopy.loader.batching.rows.forms import Columns
from onecopy.loader.batching.swaps import PassTransforms, Settings
from onecopy.loader.batching.tables.drawing import Tables
from onecopy.loader.batching.tables.rendering import RenderTable, TableBatch
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.randomness.held import HeldGenerators
from onecopy.memory.stores.views import Dropped, Views
from onecopy.system.threads import ThreadPool
from onecopy.transforms.imaging.decode import DecodeError
from onecopy.transforms.sample import NotFused

T = TypeVar("T")

# Samples that one thread takes at a time: few enough to spread a batch, enough to hide the handover.
CHUNK = 32
# Kernels get through this many bytes of pixels while Python holds the GIL for one sample. So a sample keeps
# one more thread busy for each such amount, and any further thread would only fight for the GIL.
_BYTES_PER_THREAD = 120_000
# NumPy's cost for each call is small beside its cost for so many samples. The threads wait for the first.
_LEAST_TABLE, _MOST_TABLE = 512, 2048

Job = Callable[[], Any]  # Waits for a batch that is under way and returns it. The training thread calls it.


class ThreadedBatches:
    """The batches of one pass. With no threads, each is made when it is asked for.

    `in_workers` starts a batch in a worker process, for when samples are lost that no thread may load.
    """

    def __init__(
        self,
        routes: Routes,
        transforms: PassTransforms,
        relabelling: Settings,
        held: HeldGenerators,
        threads: int,
        memory: BatchMemory,
        timeout: float,
        in_workers: Callable[[BatchTask], Job],
    ) -> None:
        self._in_workers = in_workers
        self._routes = routes
        self._transforms = transforms
        self._relabelling = relabelling
        self._held = held
        self._memory = memory
        self._timeout = timeout or None
        self._threads = threads
        self._pool = ThreadPool(1)
        self._ahead = read_ahead(routes)
        self._rows = routes.rows

    def jobs(self, tasks: Iterator[BatchTask], most_rows: int) -> Iterator[Job]:
        """Start each task's batch as its job is taken. Samples are taken up to `most_rows` ahead."""
        if self._rows.may_serve:
            for group in _groups(tasks, partial(self._rows.has_enough, most_rows)):
                yield from self._gather(group)
                if not self._rows.may_serve:
                    break
        enough = _LEAST_TABLE
        for group in _groups(tasks, lambda samples: samples >= enough or not self._tables.may_serve):  # noqa: B023
            self._confirm(group)
            yield from self._start(group)
            enough = max(_LEAST_TABLE, min(_MOST_TABLE, most_rows))

    def close(self) -> None:
        self._pool.stop()
        self._ahead.close()
        self._pool.close()

    @cached_property
    def _tables(self) -> Tables:
        return Tables(self._routes)

    def _confirm(self, tasks: list[BatchTask]) -> None:
        if self._routes.checked:
            self._routes.confirm(*[task.indices for task in tasks])

    def _gather(self, tasks: list[BatchTask]) -> Iterator[Job]:
        self._confirm(tasks)
        views, rows, first = Views(), self._rows, tasks[0]
        if len(tasks) == 1 and self._threads and rows.is_large(len(first.indices)):
            self._pool.grow(self._threads)
            results = self._spread([partial(rows.take, tasks, views)])
            yield lambda: self._whole(first, results()[0], views)
        elif rows.is_live:
            yield lambda: self._whole(first, rows.take(tasks, views), None)
        elif (taken := rows.take(tasks, views)) is not None:
            start = 0
            for task in tasks:
                yield partial(self._part, task, taken, start, views)
                start += len(task.indices)
        elif len(tasks) > 1:
            for task in tasks:
                yield from self._gather([task])
        else:
            yield from self._start(tasks)

    def _whole(self, task: BatchTask, taken: Columns | None, views: Views | None) -> Any:
        if taken is None or (views is not None and not views.are_whole):
            return self._one_by_one(task, None)()
        return taken.batch()

    def _part(self, task: BatchTask, taken: Columns, start: int, views: Views) -> Any:
        # The rows are copies by now, but a check that drops them has found that they may be wrong.
        return taken.batch_of(start, len(task.indices)) if views.are_whole else self._one_by_one(task, None)()

    def _start(self, tasks: list[BatchTask]) -> Iterator[Job]:
        views = Views()
        table = self._tables.of(tasks, views) if tasks[-1].indices else None
        start = 0
        for task in tasks:
            if table is not None:
                yield partial(self._or_from_copies, task, self._from_table(task, table, start, views))
            elif len(tasks) > 1:
                yield from self._start([task])
            else:
                yield partial(self._or_from_copies, task, self._one_by_one(task, Views()))
            start += len(task.indices)

    def _or_from_copies(self, task: BatchTask, job: Job) -> Any:
        with suppress(Dropped):
            return job()
        return self._one_by_one(task, None)()

    def _from_table(self, task: BatchTask, table: RenderTable, start: int, views: Views) -> Job:
        batch = TableBatch(table, start, start + len(task.indices), self._memory, self._threads)
        if not batch.is_short:
            self._pool.grow(self._threads)
        calls = [partial(views.run, call) for call in batch.calls]
        results = self._spread(calls, on_threads=not batch.is_short)

        def finish() -> Any:
            if not all(results()):  # Only a dataset can name the file that failed, or substitute another.
                return self._one_by_one(task, None)()
            with self._as_in_worker(task) if table.has_target_transforms else nullcontext():
                return views.run(batch.finish)

        return finish

    def _one_by_one(self, task: BatchTask, views: Views | None) -> Job:
        if self._threads and self._routes.has_lost_samples:
            return self._in_workers(task)
        count, run = len(task.indices), (views or Views()).run
        batch, reads = BatchWriter(count, self._memory), BatchReads(task, self._routes, self._ahead)
        size = max(1, min(CHUNK, -(-count // max(1, self._threads))))
        chunks = (range(at, min(at + size, count)) for at in range(0, count, size))
        calls = [partial(run, self._read, ThreadReader(reads, views), batch, chunk) for chunk in chunks]
        results = self._spread(calls)

        def finish() -> Any:
            with closing(reads):
                left = [position for positions in results() for position in positions]
                if left and self._threads and self._routes.has_lost_samples:
                    return self._in_workers(task)()
                return run(self._finish, reads, batch, left)

        return finish

    def _read(self, reader: ThreadReader, batch: BatchWriter, positions: range) -> list[int]:
        """Read samples into their batch, and return the positions of those that a thread cannot."""
        left = []
        for position in positions:
            if self._pool.closed:
                break
            try:
                batch.put(position, reader.read(position))
            except (Detour, NotFused, DecodeError):
                left.append(position)
            if position == positions.start:
                helpful = 1 + (reader.work_bytes + batch.sample_bytes) // _BYTES_PER_THREAD
                self._pool.grow(min(helpful, self._threads))
        return left

    def _finish(self, reads: BatchReads, batch: BatchWriter, left: list[int]) -> Any:
        """Run what needs the user's code."""
        if left or self._routes.target_transforms:
            reader, whole = SampleReader(reads), set(left)
            as_begun = self._transforms.in_place() if left else nullcontext()
            with self._as_in_worker(reads.task), as_begun, FusingCaller(self._routes.pipelines).in_place():
                for position, address in enumerate(reads.addresses):
                    if position in whole:
                        reader.give(position, batch.put)
                    elif address and (transform := address[0].target_transform) is not None:
                        batch.put_label(position, transform(reads.labels[position]))
        return batch.finish()

    @contextmanager
    def _as_in_worker(self, task: BatchTask) -> Iterator[None]:
        """Give the user's code the settings that it would have in a worker, and the numbers."""
        with self._relabelling.in_place(), self._held.restored():
            self._held.seed(task.key, task.held_keys, task.position)
            yield

    def _spread(self, calls: Sequence[Callable[[], T]], on_threads: bool = True) -> Callable[[], list[T]]:
        """Start calls on the threads, and return the function that waits for their results."""
        if not (self._threads and on_threads):
            return lambda: [call() for call in calls]
        return partial(self._results, [self._pool.submit(call) for call in calls])

    def _results(self, futures: list[Future[T]]) -> list[T]:
        deadline = self._timeout and time.monotonic() + self._timeout
        try:
            for future in reversed(futures):  # The last ends last, so this thread wakes only once.
                future.exception(deadline and deadline - time.monotonic())
        except concurrent.futures.TimeoutError:
            raise SampleError(
                f"a batch has timed out after {self._timeout} s.",
                remedy="Check the storage, or raise timeout.",
            ) from None
        return [future.result() for future in futures]


def _groups(tasks: Iterator[BatchTask], is_enough: Callable[[int], bool]) -> Iterator[list[BatchTask]]:
    """Join consecutive tasks until they have enough samples. An empty task ends its group."""
    group: list[BatchTask] = []
    samples = 0
    try:
        for task in tasks:
            group.append(task)
            samples += len(task.indices)
            if is_enough(samples) or not task.indices:
                yield group
                group, samples = [], 0
    except Exception:  # A sampler's error comes after the batches that it gave before.
        if group:
            yield group
        raise
    if group:
        yield group
