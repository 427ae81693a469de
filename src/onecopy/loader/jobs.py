"""Having the batches of a pass made: on threads, in worker processes, or by the loop's own thread."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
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
from onecopy.loader.batching.swaps import PassTransforms, Settings
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.pools import Pool, Pools, Submit, new_pool, submitting
from onecopy.loader.prefetch import Prefetch, batches_for_threads, batches_for_workers, rows_ahead
from onecopy.loader.randomness.held import HeldGenerators
from onecopy.loader.randomness.origins import Origins
from onecopy.loader.randomness.seeds import follow_held, has_workers
from onecopy.system.cpus import cpus_for_process
from onecopy.system.recycling import Recycler
from onecopy.system.threads import ThreadPool, ahead
from onecopy.transforms.imaging import deferred

HandOver = Callable[[], Any]  # Gives a batch to the training thread.


@dataclass
class PassSetup:
    """What a pass began with, and starts from again after a batch has failed."""

    loader: DataLoader[Any]
    origins: Origins
    transforms: PassTransforms | None = None
    routes: Routes | None = None  # if it runs on threads
    relabelling: Settings = field(default_factory=Settings)  # of the target transforms, likewise

    def keep(self, routes: Routes) -> None:
        """Run on threads, which must see later edits of the dataset no more than workers would."""
        self.routes = routes
        routes.pipelines = Pipelines.of_copies(each for route in routes.all for _, each in route.transforms)
        if has_workers(self.loader):
            routes.rows.freeze()
            self.relabelling = Settings(routes.target_transforms)
        if routes.target_transforms:
            follow_held(self.loader, self.origins)


class Jobs:
    """Holds what outlasts a pass: buffers, compiled transforms and persistent workers."""

    def __init__(self, destination: Destination) -> None:
        deferred.import_now()
        self.destination = destination
        self._recycler = Recycler(page_aligned)
        self._cpus = cpus_for_process()
        self._pipelines = Pipelines()
        self._prefetch = Prefetch(self._recycler, destination)
        self._pools = Pools()

    def explain(self, loader: DataLoader[Any]) -> str:
        passes.look_at(loader.dataset)
        routes = Routes(loader.dataset, self._pipelines)
        return explanation(loader, routes, self.destination)

    def batches(self, setup: PassSetup, tasks: Iterator[BatchTask], stack: ExitStack) -> Iterator[Any]:
        """Start what the tasks need, which `stack` ends, and yield their batches in order."""
        loader = setup.loader
        as_begun = nullcontext() if setup.transforms is None else setup.transforms.as_begun()
        with as_begun, passes.starting(loader.dataset, loader):
            sent = self._start(setup, tasks, stack)
        return map(lambda hand_over: hand_over(), sent)  # noqa: C417 (it keeps none)

    def _start(self, setup: PassSetup, tasks: Iterator[BatchTask], stack: ExitStack) -> Iterator[HandOver]:
        loader, origins = setup.loader, setup.origins
        self._pipelines.begin_pass()
        transforms = setup.transforms or PassTransforms(loader.dataset, with_settings=has_workers(loader))
        setup.transforms = transforms
        routes = setup.routes or Routes(loader.dataset, self._pipelines)
        on_threads = routes is setup.routes or not obstacle_to_threads(loader, routes)
        if on_threads and routes.checked and (first := next(tasks, None)) is not None:
            tasks = itertools.chain([first], tasks)
            on_threads = routes.confirm(first.indices)  # Otherwise all samples are misses again.
        reads_caches = on_threads and not routes.rows.is_plain
        self._prefetch.begin(
            batches_for_threads(loader, CHUNK) if reads_caches else batches_for_workers(loader)
        )
        tasks = self._prefetch.noting(tasks if on_threads else map(BatchTask.listed, tasks))
        if on_threads:
            threads = stack.enter_context(closing(self._threads(setup, routes, transforms, stack)))
            return self._sent(threads.jobs(_keyed(tasks, origins), rows_ahead(loader)))
        follow_held(loader, origins)
        if loader.num_workers:
            pool = self._pools.for_pass(loader, self._maker(setup, in_workers=True), origins, stack)
            return self._from_workers(pool, _keyed(tasks, origins), stack)
        inline = transforms.in_place()(stack.enter_context(closing(self._maker(setup))).inline)
        return self._sent(partial(inline, task) for task in _keyed(tasks, origins))

    def _threads(
        self, setup: PassSetup, routes: Routes, transforms: PassTransforms, stack: ExitStack
    ) -> ThreadedBatches:
        loader, origins = setup.loader, setup.origins
        self._pools.forget_persistent()
        if setup.routes is None:
            setup.keep(routes)
            self._pools.try_initializer(loader, self._maker(setup, in_workers=True), origins)
        held = HeldGenerators(*routes.target_transforms, verdicts=origins.verdicts)
        count = min(loader.num_workers, self._cpus)  # They never wait for storage, so more gain nothing.

        @cache
        def workers() -> tuple[Pool, Submit]:
            self._prefetch.begin(batches_for_workers(loader))
            with transforms.as_begun():
                pool = new_pool(loader, self._maker(setup, in_workers=True), origins)
            return stack.enter_context(pool), submitting(pool, self._prefetch, stack)

        def in_workers(task: BatchTask) -> Job:
            pool, submit = workers()
            return partial(pool.result, submit(task.listed()))

        return ThreadedBatches(
            routes, transforms, setup.relabelling, held, count, self._memory(), loader.timeout, in_workers
        )

    def _memory(self, *, in_workers: bool = False) -> BatchMemory:
        layout = self.destination.memory_format == torch.channels_last, not self.destination.is_host
        if in_workers:
            return BatchMemory(*layout)
        return BatchMemory(*layout, self._recycler, self.destination.pin_for())

    def _maker(self, setup: PassSetup, *, in_workers: bool = False) -> BatchMaker:
        loader = setup.loader
        return BatchMaker(
            loader.dataset,
            loader.collate_fn,
            loader.batch_sampler is not None,
            self._pipelines,
            self._memory(in_workers=in_workers),
            setup.origins.verdicts,
            in_workers,
            loader.worker_init_fn,
        )

    def _send(self, job: Job) -> HandOver:
        try:
            batch = job()
        except StopIteration as error:  # It would end the pass as if all were well.
            raise SampleError(
                "making a batch raised StopIteration.",
                remedy="Look for a call of next() in the dataset or its transforms.",
            ) from error
        return self.destination.send(self._prefetch.measured(batch))

    def _sent(self, jobs: Iterator[Job]) -> Iterator[HandOver]:
        """Finish jobs on the training thread, where any code of the user's that they hold must run."""
        if self.destination.is_host:
            return map(self._send, ahead(jobs, self._prefetch.depth))
        return self._one_more_ahead(self._send, jobs)

    def _one_more_ahead(self, send: Callable[[Any], HandOver], jobs: Iterator[object]) -> Iterator[HandOver]:
        """Of the batches that are under way, have the next one already on its way to the loop."""
        depth = self._prefetch.depth
        return ahead(map(send, ahead(jobs, lambda: max(0, depth() - 1))), lambda: min(1, depth()))

    def _from_workers(self, pool: Pool, tasks: Iterator[BatchTask], stack: ExitStack) -> Iterator[HandOver]:
        futures = map(submitting(pool, self._prefetch, stack), tasks)
        if self.destination.pin_for() is None:
            return self._sent(map(partial(partial, pool.result), futures))  # A generator would keep a batch.

        # One thread pins and sends what workers have made, so that the loop never does.
        sender = stack.enter_context(closing(ThreadPool(1)))
        sender.submit(torch.set_num_threads, 1)  # as DataLoader does for the thread that pins

        def send(made: Future[Any]) -> HandOver:
            sent = sender.submit(self._send, made.result)
            return lambda: pool.result(sent)()

        return self._one_more_ahead(send, futures)


def _keyed(tasks: Iterator[BatchTask], origins: Origins) -> Iterator[BatchTask]:
    keys = origins.keys()
    return (BatchTask(task.indices, task.position, *keys) for task in tasks)
