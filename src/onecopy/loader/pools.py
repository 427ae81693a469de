"""A loader's worker processes: starting them, keeping persistent ones, and asking what they have seeded."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from onecopy.loader.batching.in_workers import BatchMaker
from onecopy.loader.batching.task import BatchTask
from onecopy.loader.prefetch import Prefetch
from onecopy.loader.randomness.origins import Origins
from onecopy.loader.randomness.seeds import has_workers
from onecopy.transforms import everywhere
from onecopy.workers.pool import WorkerPool

Pool = WorkerPool[BatchTask | None, Any]
Submit = Callable[[BatchTask], Future[Any]]


class Pools:
    """Holds what workers leave from one pass to the next."""

    def __init__(self) -> None:
        self._persistent: Pool | None = None
        self._persistent_seed = 0  # the loader's when they started. Loading a state may change it.
        self._tried: tuple[object, int, dict[str, int]] = None, 0, {}  # see `try_initializer`

    def for_pass(
        self, loader: DataLoader[Any], maker: BatchMaker, origins: Origins, stack: ExitStack
    ) -> Pool:
        """Return the workers of a pass, and follow what their `worker_init_fn` has seeded."""
        pool = self._persistent
        if pool is None or not pool.is_usable or self._persistent_seed != origins.seed:
            pool = new_pool(loader, maker, origins)
        if loader.persistent_workers:
            self._persistent, self._persistent_seed = pool, origins.seed
            stack.callback(lambda: None if pool.is_usable else pool.close())
        else:
            stack.enter_context(pool)
        if _has_initializer(loader, origins):
            _follow(loader, origins, _initialized(pool))
        return pool

    def forget_persistent(self) -> None:
        self._persistent = None

    def try_initializer(self, loader: DataLoader[Any], maker: BatchMaker, origins: Origins) -> None:
        """Have one worker show what `worker_init_fn` seeds, since steps on threads follow those too.

        One that seeds nothing, or whose workers would persist, is not tried again.
        """
        if not _has_initializer(loader, origins):
            return
        seed = origins.seed_of_workers(is_persistent=loader.persistent_workers)
        function, tried_seed, states = self._tried
        is_current = not states or (loader.persistent_workers and seed == tried_seed)
        if function is not loader.worker_init_fn or not is_current:
            states = {}
            # Threads need no worker, so they go on if none can be started.
            with suppress(Exception), new_pool(loader, maker, origins, is_trial=True) as pool:
                states = _initialized(pool)
            self._tried = loader.worker_init_fn, seed, states
        _follow(loader, origins, states)


def new_pool(loader: DataLoader[Any], maker: BatchMaker, origins: Origins, *, is_trial: bool = False) -> Pool:
    everywhere.hold_for_good()  # In a worker, that would undo what has been recognised here.
    everywhere.prepare()
    return WorkerPool(
        maker,
        1 if is_trial else loader.num_workers,
        seed=origins.seed_of_workers(is_persistent=loader.persistent_workers),
        dataset=loader.dataset,
        worker_init_fn=maker.initialize,
        multiprocessing_context=loader.multiprocessing_context or ("fork" if is_trial else None),
        timeout=loader.timeout,
    )


def submitting(pool: Pool, prefetch: Prefetch, stack: ExitStack) -> Submit:
    """Return what gives tasks to the workers in turn. `stack` cancels the unfinished ones."""
    running, numbers = set[Future[Any]](), count()
    stack.callback(lambda: [future.cancel() for future in list(running)])

    def submit(task: BatchTask) -> Future[Any]:
        future = pool.submit(task, next(numbers) % min(pool.num_workers, prefetch.most_workers))
        running.add(future)
        future.add_done_callback(running.discard)
        return future

    return submit


def _has_initializer(loader: DataLoader[Any], origins: Origins) -> bool:
    return bool(loader.num_workers) and loader.worker_init_fn is not None and not origins.is_given


def _initialized(pool: Pool) -> dict[str, int]:
    """The first worker speaks for all, so that a batch's draws do not depend on which one makes it."""
    with suppress(Exception):  # Each batch will report it.
        return pool.result(pool.submit(None, 0))  # type: ignore[no-any-return]
    return {}


def _follow(loader: DataLoader[Any], origins: Origins, states: dict[str, int]) -> None:
    origins.follow_initializer(states, goes_on=loader.persistent_workers or not has_workers(loader))
