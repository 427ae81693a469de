"""`warm`: filling a dataset's caches ahead of training, at the storage's full speed."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import Subset

from onecopy.attributes import is_a
from onecopy.datasets.leaf import Indices
from onecopy.datasets.shards.shards import Shards, list_sparingly
from onecopy.datasets.shards.store import ShardStore
from onecopy.datasets.shards.streaming import StreamingFill
from onecopy.datasets.statistics import Stats, stats_of
from onecopy.datasets.tree import Selection, leaves, machine_indices, selections
from onecopy.errors import ArgumentError, UnsupportedError, warn
from onecopy.fill.calls import read_each
from onecopy.fill.cluster.agreement import agree
from onecopy.fill.cluster.exchange import Exchange
from onecopy.fill.cluster.machines import machine_id, number_machines
from onecopy.fill.cluster.rendezvous import join_rendezvous
from onecopy.fill.filler import Signals, fill
from onecopy.fill.progress import showing_count, showing_progress
from onecopy.fill.runners import check_workers
from onecopy.identity import passes
from onecopy.identity.hashing import fingerprint
from onecopy.storage.shards.listing import Contents
from onecopy.stored_names import public

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


@public
def warm(
    dataset: object,
    *,
    workers: int | None = None,
    background: bool = False,
    progress: bool | None = None,
    sampler: object = None,
    group: ProcessGroup | None = None,
) -> Stats | BackgroundFill:
    """Load every sample that is not cached yet, as fast as the storage allows.

    Ranks that call it together split the work. Where `cache` has fallen back to files, each sample is loaded
    for the sake of its files.

    Args:
        dataset: A cached dataset, or a `Subset` or `ConcatDataset` of them. Of any other dataset each
            sample is read once, so that the functions which it has memoized fill their caches.
        workers: How many loads run at once, if the memory allows. The default suits disks, network mounts
            and buckets. With 0, no process is started.
        background: Return at once, with a handle that has `wait(timeout=None)` and `stop()`.
        progress: False shows nothing. Otherwise there is a bar on a terminal, and plain lines elsewhere.
        sampler: Load only the samples that this sampler, or list of indices, can give this machine.
        group: A process group, all of whose ranks call `warm`. Each machine then reads a part of the
            dataset, and gets the rest from the others.

    Returns:
        The `stats` of the samples asked for, or with `background` the handle. For a dataset with no cache of
        its own, `cached` counts the samples that were read.

    Example:
        >>> onecopy.warm(train).cached
        1281167
    """
    check_workers(workers)
    if sampler is not None or group is not None:
        list_sparingly(dataset)
    elif is_a(dataset, Shards) and not background:
        _fill_while_listing(dataset, workers, progress)
    passes.look_at(dataset)
    if group is not None:
        if background:
            raise ArgumentError(
                "background=True and group= exclude each other: the machines must stay in step until the "
                "exchange ends. Leave one out."
            )
        return _warm_together(dataset, sampler, group, workers, progress)
    indices = _indices(dataset, sampler)
    work: Callable[[Signals], Stats]
    if not leaves(dataset):
        chosen = _readable_indices(dataset, indices)
        work = partial(read_each, dataset, chosen, workers, progress)
    elif indices is None and isinstance(sampler, list | tuple):
        for leaf in leaves(dataset):
            leaf._expect_other_indices()
        work = partial(_read_by_other_indices, Subset(dataset, sampler), workers, progress)  # type: ignore[arg-type]
    else:
        parts = selections(dataset, indices)
        if background:  # Handles of its own, so that closing the dataset cannot pull the cache from under it.
            parts = [replace(part, cache=part.cache.duplicate()) for part in parts]
        work = partial(_fill, parts, workers, progress)
    return BackgroundFill(work) if background else work(Signals())


def _fill_while_listing(shards: Any, workers: int | None, progress: bool | None) -> None:
    """Unless the shards have been listed, as by another rank, one pass over them does that too."""

    def list_all(store: ShardStore) -> Iterator[Contents]:
        one_pass, files = StreamingFill(store, workers, shards._on_error), store.files
        with showing_count(
            files.folder, len(files.shards), lambda: one_pass.shards_listed, progress, unit="shards"
        ):
            yield from one_pass.list_all()

    shards._shard_source.open_cache(list_all)


def _fill(parts: list[Selection], workers: int | None, progress: bool | None, signals: Signals) -> Stats:
    try:
        with showing_progress(parts, progress, bar=not signals.background):  # Training has a bar of its own.
            fill(parts, workers, signals)
        return stats_of(parts)
    finally:
        for part in parts if signals.background else ():
            part.cache.store.close()


def _read_by_other_indices(
    chosen: Subset[Any], workers: int | None, progress: bool | None, signals: Signals
) -> Stats:
    read = read_each(chosen, range(len(chosen)), workers, progress, signals)
    return replace(stats_of(selections(chosen.dataset)), total=read.total, cached=read.cached, failed=0)


def _warm_together(
    dataset: object, sampler: object, group: ProcessGroup, workers: int | None, progress: bool | None
) -> Stats:
    signals = Signals()
    with join_rendezvous(group, "warm(group=)", signals.stop) as rendezvous:

        def fill_here(*parts: Selection) -> bool:
            full = fill(list(parts), workers, signals)
            rendezvous.check()
            return full

        parts = selections(dataset, _indices(dataset, sampler))
        chosen = fingerprint([(part.total, part.slots) for part in parts])
        has_files = not all(part.cache.holds_samples for part in parts)
        ids, choices, with_files = zip(*rendezvous.gather((machine_id(dataset), chosen, has_files)))
        # Each machine names files in its own way, and so must read them itself.
        machines = [0] if any(with_files) else number_machines(ids)
        if max(machines):
            agree(rendezvous, dataset, machines)
        with showing_progress(parts, progress):
            if max(machines) and len(set(choices)) == 1:
                Exchange(rendezvous, machines, fill_here).run(parts)
            else:  # One machine, or a sampler that gives each its own samples.
                fill_here(*parts)
    return stats_of(parts)


def _indices(dataset: Any, sampler: Any) -> Indices | None:
    if hasattr(sampler, "machine_indices") and len(sampler.dataset) != len(dataset):
        raise ArgumentError(
            f"the sampler is over {len(sampler.dataset):,} samples, and the dataset has {len(dataset):,}. "
            "Pass the dataset that the sampler was made for."
        )
    return machine_indices(sampler)


def _readable_indices(dataset: object, indices: Indices | None) -> Indices | range:
    if callable(dataset) and hasattr(dataset, "warm"):
        raise UnsupportedError(
            "a memoized function does not know what it will be called with.",
            remedy="Call its own warm, as in read.warm(paths), or warm the dataset that uses it.",
        )
    if isinstance(dataset, str | bytes) or not (
        isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")
    ):
        raise UnsupportedError(
            f"this {type(dataset).__name__} holds no onecopy cache, and is no dataset with a length.",
            remedy="Pass what onecopy.cache, ImageFolder or ImageList returned, or a dataset that calls a "
            "memoized function.",
        )
    return range(len(dataset)) if indices is None else indices


class BackgroundFill(threading.Thread):
    """A fill that runs while training starts. It ends with the process at the latest."""

    def __init__(self, work: Callable[[Signals], Stats]) -> None:
        super().__init__(name="onecopy-warm", daemon=True)
        self._work = work
        self._signals = Signals(background=True)
        self._outcome: Stats | Exception | None = None
        atexit.register(self.stop)
        self.start()
        self._signals.launched.wait()  # So that the fork comes before the caller starts CUDA.

    def run(self) -> None:
        try:
            self._outcome = self._work(self._signals)
        except Exception as error:
            self._outcome = error
            if not self._signals.stop.is_set():
                warn(f"the background fill has stopped: {error}")
        finally:
            self._signals.launched.set()
            atexit.unregister(self.stop)
            del self._work  # The handle must not keep the dataset alive.

    def wait(self, timeout: float | None = None) -> Stats | None:
        """Return the stats once the fill has ended, or raise its error. None means that time ran out."""
        self.join(timeout)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def stop(self) -> None:
        """End the fill early. What it has cached stays."""
        self._signals.stop.set()
        self.join(1.0)
