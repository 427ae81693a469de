"""Having the batches of a pass made: on threads, in worker processes, or by the loop's own thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, starmap
from typing import Any

import torch
from torch.utils.data import DataLoader

from onecopy.errors import SampleError
from onecopy.identity import passes
from onecopy.loader.batching.buffers import BatchMemory, page_aligned
from onecopy.loader.batching.device import Destination
from onecopy.loader.batching.explanation import explanation
from onecopy.loader.batching.fusing import Pipelines
from onecopy.loader.batching.in_workers import BatchMaker
from onecopy.loader.batching.on_threads import CHUNK, Job, ThreadedBatches
from onecopy.loader.batching.routes import Routes, obstacle_to_threads
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.prefetch import Prefetch, batches_for_threads, batches_for_workers
from onecopy.system.cpus import cpus_for_process
from onecopy.system.recycling import Recycler
from onecopy.system.threads import ThreadPool, ahead
from onecopy.workers.pool import WorkerPool

HandOver = Callable[[], Any]  # Gives a batch to the training thread.


class Jobs:
    """Holds what outlasts a pass: buffers, compiled transforms and persistent workers."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self._recycler = Recycler(page_aligned)
        self._cpus = cpus_for_process()
        self._pipelines = Pipelines()
        self._prefetch = Prefetch(self._recycler)
        self._workers: WorkerPool[BatchTask, Any] | None = None

    def explain(self, loader: DataLoader[Any]) -> str:
        passes.look_at(loader.dataset)
        routes = Routes(loader.dataset, self._pipelines)
        return explanation(routes, obstacle_to_threads(loader, routes), loader.num_workers, self.destination)

    def batches(
        self, loader: DataLoader[Any], tasks: Iterator[BatchTask], key: bytes, stack: ExitStack
    ) -> Iterator[Any]:
        """Start what the tasks need, which `stack` ends, and yield their batches in order."""
        with passes.starting(loader.dataset):
            return self._start(loader, tasks, key, stack)

    def _start(
        self, loader: DataLoader[Any], tasks: Iterator[BatchTask], key: bytes, stack: ExitStack
    ) -> Iterator[Any]:
        self._pipelines.begin_pass()
        routes = Routes(loader.dataset, self._pipelines)
        stack.enter_context(routes.viewing())
        on_threads = not obstacle_to_threads(loader, routes)
        if on_threads and routes.checked and (first := next(tasks, None)) is not None:
            tasks = chain([first], tasks)
            on_threads = routes.confirm(first.indices)  # Otherwise all samples are misses again.
        self._prefetch.begin(
            batches_for_threads(loader, CHUNK) if on_threads else batches_for_workers(loader)
        )
        tasks = self._prefetch.noting(tasks)
        if on_threads:
            self._workers = None
            count = min(loader.num_workers, self._cpus)  # They never wait for storage, so more gain nothing.
            threads = ThreadedBatches(routes, count, self._memory(), loader.timeout)
            sent = self._sent(stack.enter_context(closing(threads)).jobs(tasks))
        elif loader.num_workers:
            sent = self._from_workers(self._pool(loader, key, stack), tasks, stack)
        else:
            maker = stack.enter_context(closing(self._maker(loader)))
            sent = self._sent(partial(maker.inline, task) for task in tasks)
        return map(lambda hand_over: self._prefetch.measured(hand_over()), sent)  # noqa: C417 (it keeps none)

    def _memory(self, *, in_workers: bool = False) -> BatchMemory:
        layout = self.destination.memory_format == torch.channels_last, not self.destination.is_host
        if in_workers:
            return BatchMemory(*layout)
        return BatchMemory(*layout, self._recycler, self.destination.pin_for())

    def _maker(self, loader: DataLoader[Any], *, in_workers: bool = False) -> BatchMaker:
        return BatchMaker(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            self._pipelines,
            self._memory(in_workers=in_workers),
            in_workers,
        )

    def _send(self, job: Job) -> HandOver:
        try:
            batch = job()
        except StopIteration as error:  # It would end the pass as if all were well.
            raise SampleError(
                "making a batch raised StopIteration.",
                remedy="Look for a call of next() in the dataset or its transforms.",
            ) from error
        return self.destination.send(batch)

    def _sent(self, jobs: Iterator[Job]) -> Iterator[HandOver]:
        """Finish jobs on the training thread, where any code of the user's that they hold must run."""
        if self.destination.is_host:
            return map(self._send, ahead(jobs, self._prefetch.depth))
        return self._one_more_ahead(self._send, jobs)

    def _one_more_ahead(self, send: Callable[[Any], HandOver], jobs: Iterator[object]) -> Iterator[HandOver]:
        """Of the batches that are under way, have the next one already on its way to the loop."""
        depth = self._prefetch.depth
        return ahead(map(send, ahead(jobs, lambda: max(0, depth() - 1))), lambda: min(1, depth()))

    def _pool(self, loader: DataLoader[Any], key: bytes, stack: ExitStack) -> WorkerPool[BatchTask, Any]:
        if self._workers is not None and self._workers.is_usable:
            pool = self._workers
        else:
            pool = WorkerPool(
                self._maker(loader, in_workers=True),
                loader.num_workers,
                seed=int.from_bytes(key[:7], "little"),
                dataset=loader.dataset,
                worker_init_fn=loader.worker_init_fn,
                multiprocessing_context=loader.multiprocessing_context,
                timeout=loader.timeout,
            )
        if not loader.persistent_workers:
            return stack.enter_context(pool)
        self._workers = pool
        stack.callback(lambda: None if pool.is_usable else pool.close())
        return pool

    def _from_workers(
        self, pool: WorkerPool[BatchTask, Any], tasks: Iterator[BatchTask], stack: ExitStack
    ) -> Iterator[HandOver]:
        running: set[Future[Any]] = set()
        stack.callback(lambda: [future.cancel() for future in list(running)])

        def submit(number: int, task: BatchTask) -> Future[Any]:
            future = pool.submit(task, number % min(pool.num_workers, self._prefetch.most_workers))
            running.add(future)
            future.add_done_callback(running.discard)
            return future

        futures = starmap(submit, enumerate(tasks))
        if self.destination.pin_for() is None:
            return self._sent(map(partial(partial, pool.result), futures))  # A generator would keep a batch.

        # One thread pins and sends what workers have made, so that the loop never does.
        sender = stack.enter_context(closing(ThreadPool(1)))
        sender.submit(torch.set_num_threads, 1)  # as DataLoader does for the thread that pins

        def send(made: Future[Any]) -> HandOver:
            sent = sender.submit(self._send, made.result)
            return lambda: pool.result(sent)()

        return self._one_more_ahead(send, futures)
