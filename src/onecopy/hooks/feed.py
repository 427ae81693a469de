"""What one iterator takes from the session, in the loop's process and to its workers.

1. A feed is made in the loop's process. A worker gets a copy, by fork or by pickle.
2. Workers neither warn nor report. What they have to say travels with their next batch.
3. Once a feed is made, only the user's own errors get out of it.
"""

from __future__ import annotations

import os
import pickle
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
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
from onecopy.workers.transport import accompanied

T = TypeVar("T")

_progress: dict[int, _Progress] = {}  # by the id of a loader, whose attributes are left as they are
_addressees: weakref.WeakValueDictionary[int, _Progress] = weakref.WeakValueDictionary()  # by their own ids


@dataclass
class _Progress:
    """How far a loader has got, over all of its iterators."""

    samples: int = 0
    passes: int = 0
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # those of its latest loop


class _Tally(Tally):
    """A worker holds its problems back for its next batch."""

    def __init__(self, *, is_in_worker: bool) -> None:
        super().__init__()
        self._is_in_worker = is_in_worker
        self.unsent: list[str] = []

    def problem(self, message: str) -> None:
        if not self._is_in_worker:
            session.say(message)
        elif message not in self.unsent:
            self.unsent.append(message)


class Feed:
    def __init__(self, owner: session.Session, loader: Any) -> None:
        """Call this before the loader's workers start."""
        now, dataset = perf_counter(), loader.dataset
        self.files: FileCache | bytes = owner.files()
        libraries.prepare()
        everywhere.prepare()
        self.length, self.prefetch_factor = _length(dataset), loader.prefetch_factor or 2
        if id(loader) not in _progress:
            weakref.finalize(loader, _progress.pop, id(loader), None)
        self.progress = _progress.setdefault(id(loader), _Progress())
        self.progress.passes += 1
        self.pid, self.address = os.getpid(), id(self.progress)
        _addressees[self.address] = self.progress
        self.loop = _loop(owner, dataset, self.length)
        self.progress.counts = self.loop.counts
        self.loop.workers = loader.num_workers
        self.loop.begin_pass(now)
        self._service: Service | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The cache is pickled apart, so that a worker that cannot open it still starts."""
        files = b""
        with suppress(Exception):
            files = bytes(ForkingPickler.dumps(self.files))
        return {**vars(self), "files": files, "_service": None}

    def service(self) -> Service:
        """Return the one of this process."""
        if self._service is None or self._service.pid != os.getpid():
            self._service = Service(self)
        return self._service


class Service:
    """Serves the batches that one process makes for a feed."""

    def __init__(self, feed: Feed) -> None:
        self.pid, self._session = os.getpid(), session.current
        self._address, self._progress, self._length = feed.address, feed.progress, feed.length
        worker = get_worker_info() if self.pid != feed.pid else None
        self.is_in_worker = worker is not None
        # How many samples the loader reads for each of ours, until our next batch and from then on.
        self._pace = (worker.num_workers + worker.id, worker.num_workers) if worker else (1, 1)
        self._unsent_samples, self._has_begun, self._has_size = 0, False, False
        self.tally = _Tally(is_in_worker=self.is_in_worker)
        if not worker:
            self.tally.counts = feed.loop.counts
        self._reading: Reading | None = None
        try:
            files = pickle.loads(feed.files) if isinstance(feed.files, bytes) else feed.files
            self._fusing = everywhere.Fusing(is_exact=True, tally=self.tally)
            self._reading = Reading(files, feed.length, self.tally)
        except Exception as error:
            self.fault(error)
        self.count(0)

    def fault(self, error: Exception) -> None:
        self._reading = None
        self.tally.problem(session.fault_message("cannot serve a loader", error))

    def begin_pass(self) -> None:
        """The feed has counted the first pass. Persistent workers see more."""
        self._progress.passes += self._has_begun
        self._has_begun = True
        if self._reading is not None:
            self._reading.begin_pass()
        self.count(0)

    def call(self, function: Callable[..., T], *args: Any, samples: int = 0) -> T:
        """Call the user's code, with its readers served and its transforms fused."""
        if self._reading is None or session.current is not self._session:
            return function(*args)
        with self._reading.serving(samples), self._fusing.in_place():
            return function(*args)

    def note_size(self, batch: object) -> None:
        """Count the side of the first images that are made, to compare the originals with."""
        if not self._has_size and self.tally.counts:
            self._has_size = True
            with suppress(Exception):
                if side := loops.side_of_images(batch):
                    self.tally.counts["side", str(side)] += 1

    def count(self, samples: int) -> None:
        """Note that this process has read samples. A worker takes it that the others have kept pace."""
        progress, length = self._progress, self._length
        if samples:
            self._unsent_samples += samples
            progress.samples += samples * self._pace[0]
            self._pace = self._pace[1], self._pace[1]
        if self._reading is not None:
            is_first = progress.passes < 2 if length is None else progress.samples < length
            self._reading.is_first_epoch = is_first

    def with_news(self, batch: object) -> object:
        """Return what unpickles as a worker's batch, and tells the loop what has been counted."""
        tally = self.tally
        if not self.is_in_worker or not (tally.counts or tally.unsent):
            return batch
        news = self._unsent_samples, dict(tally.counts), tally.unsent
        self._unsent_samples, tally.unsent = 0, []
        tally.counts.clear()
        return accompanied(batch, _receive, self._address, *news)


def _receive(address: int, samples: int, counts: dict[tuple[str, str], int], problems: list[str]) -> None:
    if (progress := _addressees.get(address)) is not None:
        progress.samples += samples
        progress.counts.update(counts)
    for message in problems:
        session.say(message)


def _loop(owner: session.Session, dataset: object, length: int | None) -> loops.Loop:
    place = loops.callers_place()
    if (key := (type(dataset).__qualname__, place, length)) not in owner.loops:
        owner.add(key, loops.Loop(loops.dataset_name(dataset), place, length, loops.largest_list(dataset)))
        owner.loops[key].explains_itself = loops.has_cache(dataset)
        owner.is_reporter = loops.is_first_rank()
    return owner.loops[key]


def _length(dataset: Any) -> int | None:
    with suppress(Exception):
        return None if isinstance(dataset, IterableDataset) else len(dataset)
    return None
