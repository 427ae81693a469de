"""How many batches a `Loader` keeps under way: enough to keep its workers busy, within a bound in bytes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch.utils.data import DataLoader

from onecopy.fill.window import bytes_held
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
_MOST_PARTS_MEASURED = 100_000  # A batch may be a list of ragged samples.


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


class Prefetch:
    """Learns how large a loader's batches are, and claims room for those under way from the budget.

    The claim also covers the buffers that wait to be used again, so it lasts as long as the loader does.
    """

    def __init__(self, recycler: Recycler) -> None:
        self._recycler = recycler
        self._wanted: Wanted = lambda *_: 0
        self._claim: InFlight | None = None
        self._batch_size = self._batches_seen = 0
        self._measured_bytes = 0  # of the largest batch that was looked at in this pass
        self._last_pass_bytes = 0
        self._planned_for: tuple[int, int] | None = None  # a batch's samples and bytes
        self._depth = 0
        # Each worker holds the samples of a batch and some buffers, so with little room only a few get tasks.
        self.most_workers = sys.maxsize

    def begin(self, wanted: Wanted) -> None:
        """Start a pass."""
        self._wanted = wanted
        self._last_pass_bytes, self._measured_bytes = self._measured_bytes or self._last_pass_bytes, 0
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
        """Pass a batch on, and look at the first, second, fourth, eighth and so on of each pass."""
        self._batches_seen += 1
        if self._batches_seen.bit_count() == 1:
            self._measured_bytes = max(self._measured_bytes, bytes_held(batch, _MOST_PARTS_MEASURED))
            self._plan()
        return batch

    def _plan(self) -> None:
        batch_bytes = self._measured_bytes or self._last_pass_bytes
        if self._planned_for == (self._batch_size, batch_bytes):
            return
        self._planned_for = self._batch_size, batch_bytes
        self._depth = wanted = self._wanted(self._batch_size, batch_bytes)
        if batch_bytes:
            fitting = (
                self._claimed((wanted + _BESIDE) * batch_bytes, (1 + _BESIDE) * batch_bytes) // batch_bytes
            )
            if fitting < wanted + _BESIDE:
                # Each batch under way may now have a worker of its own, which holds its samples as well.
                # Without one ahead, loading and training would take turns. That is the last thing to give up.
                self._depth = min(wanted, max((fitting - _WITH_THE_LOOP) // 2, min(fitting // 2, 1)))
            if fitting <= _BESIDE:
                return_large_blocks_at_once()
            self._recycler.limit_bytes = (self._depth + _BESIDE) * batch_bytes
        elif wanted:
            with InFlight(wanted * _UNSEEN_BATCH_BYTES) as trial:
                self._depth = trial.nbytes // _UNSEEN_BATCH_BYTES
        self.most_workers = sys.maxsize if self._depth == wanted else max(1, self._depth)

    def _claimed(self, wanted_bytes: int, needed_bytes: int) -> int:
        if self._claim is None or self._claim.nbytes != wanted_bytes:
            if self._claim is not None:
                self._claim.close()
            self._claim = InFlight(wanted_bytes, needed_bytes)
        return self._claim.nbytes
