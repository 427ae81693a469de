"""One iterator's use of the cache and of fused steps, in the loop's process and in its workers.

1. A feed is made in the loop's process. A worker gets a copy, by fork or by pickle.
2. Workers neither warn nor report. What they have to say travels with their next batch.
3. Only the user's own errors leave `call` and `send`.
"""

from __future__ import annotations

import itertools
import os
import pickle
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from time import perf_counter
from typing import Any, TypeVar

from torch.utils.data import IterableDataset, get_worker_info

from onecopy.hooks import loops, session
from onecopy.readers import libraries
from onecopy.readers.file_cache import FileCache
from onecopy.readers.reading import Reading
from onecopy.tally import Tally
from onecopy.transforms import everywhere
from onecopy.workers.transport import Transport, accompanied

T = TypeVar("T")

_feeds: weakref.WeakValueDictionary[tuple[int, int], Feed] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_progress: dict[int, Progress] = {}  # by the id of a loader, whose attributes are left as they are


@dataclass
class Progress:
    """How far a loader has got, over all of its iterators."""

    samples: int = 0
    passes: int = 0


class Feed:
    def __init__(self, owner: session.Session, loader: Any) -> None:
        """Call this before the loader's workers start."""
        now, dataset = perf_counter(), loader.dataset
        self._files: FileCache | bytes = owner.files()
        libraries.prepare()
        everywhere.prepare()
        self._length, self._prefetch_factor = _length(dataset), loader.prefetch_factor or 2
        self._name = os.getpid(), next(_numbers)
        _feeds[self._name] = self
        if id(loader) not in _progress:
            weakref.finalize(loader, _progress.pop, id(loader), None)
        self._progress = _progress.setdefault(id(loader), Progress())
        self._progress.passes += 1
        self.loop = _loop(owner, dataset, self._length)
        self.loop.workers = loader.num_workers
        self.loop.begin_pass(now)
        self._tally: _Tally | None = None  # until a pass begins in this process
        self._reading: Reading | None = None
        self._transport: Transport | None = None
        self._unsent_samples = 0
        self._share = self._first_share = 1  # how many samples the loader reads for each of this process's

    def __getstate__(self) -> dict[str, Any]:
        """The cache is pickled apart, so that a worker that cannot open it still starts."""
        files = b""
        with suppress(Exception):
            files = bytes(ForkingPickler.dumps(self._files))
        return {**vars(self), "_files": files}

    @property
    def is_in_worker(self) -> bool:
        return os.getpid() != self._name[0] and get_worker_info() is not None

    def begin_pass(self) -> None:
        """Call this in the process that makes the batches."""
        if self._tally is None:
            self._open()
        else:
            self._progress.passes += 1
        self.count(0)

    def _open(self) -> None:
        self._tally = _Tally(None if self.is_in_worker else self.loop.counts)
        try:
            if isinstance(self._files, bytes):
                self._files = pickle.loads(self._files)
            assert isinstance(self._files, FileCache)
            self._fusing = everywhere.Fusing(is_exact=True, tally=self._tally)
            self._reading = Reading(self._files, self._length, self._tally)
            if self.is_in_worker and (worker := get_worker_info()):
                self._share, self._first_share = worker.num_workers, worker.num_workers + worker.id
                self._transport = Transport(self._tally, prefetch_factor=self._prefetch_factor)
        except Exception as error:
            self._tally.problem(session.fault_message("cannot serve a loader", error))

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Call the user's code, with its readers served and its transforms fused."""
        if self._reading is None:
            return function(*args)
        with self._reading.serving(), self._fusing.in_place():
            return function(*args)

    def count(self, samples: int) -> None:
        """Note that this process has read samples. A worker takes it that the others have kept pace."""
        progress, length = self._progress, self._length
        if samples:
            self._unsent_samples += samples
            progress.samples += samples * self._first_share
            self._first_share = self._share
        if self._reading is not None:
            self._reading.is_first_epoch = (
                progress.passes < 2 if length is None else progress.samples < length
            )

    def send(self, fetch: Callable[[T], object], indices: T) -> object:
        """In a worker, return what goes on the loader's queue in place of `fetch(indices)`."""
        return self.with_news(
            fetch(indices) if self._transport is None else self._transport.send(fetch, indices)
        )

    def with_news(self, batch: object) -> object:
        """Return what unpickles as a worker's batch, and tells the loop what has been counted."""
        tally = self._tally
        if tally is None or not (tally.counts or tally.unsent):
            return batch
        news = self._unsent_samples, dict(tally.counts), tally.unsent
        self._unsent_samples, tally.unsent = 0, []
        tally.counts.clear()
        return accompanied(batch, _receive, self._name, *news)


class _Tally(Tally):
    """The loop's process counts straight into its loop. A worker holds all back for its next batch."""

    def __init__(self, counts_of_loop: Counter[tuple[str, str]] | None) -> None:
        super().__init__()
        self._is_in_worker = counts_of_loop is None
        self.counts = self.counts if counts_of_loop is None else counts_of_loop
        self.unsent: list[str] = []

    def problem(self, message: str) -> None:
        if not self._is_in_worker:
            session.say(message)
        elif message not in self.unsent:
            self.unsent.append(message)


def _receive(
    name: tuple[int, int], samples: int, counts: dict[tuple[str, str], int], problems: list[str]
) -> None:
    if (feed := _feeds.get(name)) is not None:
        feed._progress.samples += samples
        feed.loop.counts.update(counts)
    for message in problems:
        session.say(message)


def _loop(owner: session.Session, dataset: object, length: int | None) -> loops.Loop:
    name, place = loops.dataset_name(dataset), loops.callers_place()
    if (key := (name, place, length)) not in owner.loops:
        owner.add(key, loops.Loop(name, place, loops.longest_list(dataset)))
    owner.is_reporter = loops.is_first_rank()
    return owner.loops[key]


def _length(dataset: Any) -> int | None:
    with suppress(Exception):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None
