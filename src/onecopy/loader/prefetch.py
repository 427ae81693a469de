"""How many batches a `Loader` keeps under way: enough to keep its workers busy, within a bound in bytes."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.utils.data import DataLoader

from onecopy.attributes import package_of
from onecopy.loader.batching.device import Destination, HostBytes
from onecopy.loader.batching.task import BatchTask
from onecopy.memory.budget import InFlight
from onecopy.memory.libc import return_large_blocks_at_once
from onecopy.system.recycling import Recycler
from onecopy.system.threads import READS_IN_FLIGHT

T = TypeVar("T")

# From a batch's samples and bytes (0 where unknown) to the number of batches worth having under way.
Wanted = Callable[[int, int], int]

_WITH_THE_LOOP = 2  # The loop still holds one batch while it is given the next.
_BESIDE = _WITH_THE_LOOP + 1  # And one batch's samples are not yet stacked.
_UNSEEN_BATCH_BYTES = 256 << 20  # What a worker is thought to need until a batch has been measured.
_READ_AHEAD_SAMPLES = 4 * READS_IN_FLIGHT
_READ_AHEAD_BYTES = 64 << 20
_GATHERED_ROWS = 8192  # NumPy's cost for each call is then small beside its cost for each row.
_STEADY_PACKAGES = "torch", "numpy", "onecopy", "accelerate"
_PINNED_COPIES = _WITH_THE_LOOP + 1  # Only the next batch is sent ahead, and torch recycles the blocks.


def batches_for_threads(loader: DataLoader[object], chunk: int) -> Wanted:
    """Want a chunk for each thread and, where samples are small, enough of them to keep the storage busy."""
    threads, least = loader.num_workers, loader.prefetch_factor or 1

    def wanted(batch_size: int, batch_bytes: int) -> int:
        for_threads = math.ceil((threads + 2) / math.ceil(batch_size / chunk))
        for_storage = math.ceil(_READ_AHEAD_SAMPLES / batch_size)
        return (
            max(least, for_threads, min(for_storage, _READ_AHEAD_BYTES // batch_bytes)) if batch_bytes else 0
        )

    return wanted


def batches_for_workers(loader: DataLoader[object]) -> Wanted:
    """Want what `DataLoader` does, but only one batch for each worker until the size of one is known."""
    workers, each = loader.num_workers, loader.prefetch_factor or 1
    return lambda _, batch_bytes: workers * each if batch_bytes else max(0, workers - 1)


def rows_ahead(loader: DataLoader[object]) -> int:
    """Return how many small rows to gather at once. A user's sampler may choose by the latest losses."""
    sampler: object = loader.batch_sampler
    while package_of(type(sampler)) in _STEADY_PACKAGES:
        if (inner := getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))) is None:
            return _GATHERED_ROWS
        sampler = inner
    return _GATHERED_ROWS if type(sampler) in (list, tuple, range) else _READ_AHEAD_SAMPLES


class Prefetch:
    """Learns how large a loader's batches are, and claims room for those under way from the budget.

    The claim also covers the buffers that wait to be used again, so it lasts as long as the loader does.
    """

    def __init__(self, recycler: Recycler, destination: Destination) -> None:
        self._destination = destination
        self._lock = threading.Lock()  # The thread that sends batches measures them too.
        self._recycler = recycler
        self._wanted: Wanted = lambda *_: 0
        self._claim: InFlight | None = None
        self._batch_size = self._batches_seen = 0
        self._measured = HostBytes()  # of the largest batch that was looked at in this pass
        self._last_pass = HostBytes()
        self._planned_for: tuple[int, HostBytes] | None = None  # a batch's samples and bytes
        self._depth = 0
        # Each worker holds the samples of a batch and some buffers, so with little room only a few get tasks.
        self.most_workers = sys.maxsize

    def begin(self, wanted: Wanted) -> None:
        """Start a pass."""
        self._wanted = wanted
        self._last_pass, self._measured = self._known(), HostBytes()
        self._batch_size = self._batches_seen = self._depth = 0
        self._planned_for = None

    def depth(self) -> int:
        """Return how many batches may be under way beside the one that the loop waits for."""
        return self._depth

    def noting(self, tasks: Iterator[BatchTask]) -> Iterator[BatchTask]:
        """Pass tasks on. Only they tell how many samples a batch has."""
        for task in tasks:
            if max(1, len(task.indices)) > self._batch_size:
                self._batch_size = max(1, len(task.indices))
                self._plan()
            yield task

    def measured(self, batch: T) -> T:
        """Pass on a batch that is yet to be sent. Look at a pass's first, second, fourth and so on."""
        self._batches_seen += 1
        if self._batches_seen.bit_count() == 1:
            self._measured = HostBytes(*map(max, self._measured, self._destination.host_bytes(batch)))
            self._plan()
        return batch

    def _known(self) -> HostBytes:
        return self._measured if self._measured.made else self._last_pass

    def _plan(self) -> None:
        with self._lock:
            if self._planned_for == (plan := (self._batch_size, self._known())):
                return
            self._planned_for = plan
            wanted = self._wanted(plan[0], plan[1].made)
            self._depth = depth = self._fitting_depth(wanted, *plan[1])
            self.most_workers = sys.maxsize if depth == wanted else max(1, depth)

    def _fitting_depth(self, wanted: int, batch_bytes: int, copied_bytes: int) -> int:
        if not batch_bytes:
            if not wanted:
                return 0
            with InFlight(wanted * _UNSEEN_BATCH_BYTES) as trial:
                return trial.nbytes // _UNSEEN_BATCH_BYTES
        depth, copies = wanted, _PINNED_COPIES * copied_bytes
        claimed = self._claimed(
            (wanted + _BESIDE) * batch_bytes + copies, (1 + _BESIDE) * batch_bytes + copies
        )
        fitting = max(0, claimed - copies) // batch_bytes
        if fitting < wanted + _BESIDE:
            # Each batch under way may now have a worker of its own, which holds its samples as well.
            # Without one ahead, loading and training would take turns. That is the last thing to give up.
            depth = min(wanted, max((fitting - _WITH_THE_LOOP) // 2, min(fitting // 2, 1)))
        if fitting <= _BESIDE:
            return_large_blocks_at_once()
        self._recycler.limit_bytes = (depth + _BESIDE) * batch_bytes
        return depth

    def _claimed(self, wanted_bytes: int, needed_bytes: int) -> int:
        if self._claim is None or self._claim.nbytes != wanted_bytes:
            if self._claim is not None:
                self._claim.close()
            self._claim = InFlight(wanted_bytes, needed_bytes)
        return self._claim.nbytes
