"""Serving the fetcher through which a `DataLoader` reads and collates, in one process.

A served fetcher belongs to a subclass of its own class. Even the little that this costs would show in a loop
that slices tensors. So after some quick batches with nothing to serve, a fetcher in the loop's process rests:
it gets its own class back, and only a sample of its batches is timed. A slow one among those wakes it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from operator import length_hint
from typing import Any

from onecopy.hooks.feed import Feed
from onecopy.workers.in_place import InPlace
from onecopy.workers.transport import Transport

_QUICK_SECONDS = 1e-3  # Serving a batch costs up to 30 microseconds, which is 3% of this.
_TIMED_EVERY = 16  # batches, at rest


class Fetching:
    """Stands in for an iterator's `collate_fn`, which goes to each fetcher, in whichever process."""

    def __init__(self, collate_fn: Callable[[Any], Any], feed: Feed) -> None:
        self.collate_fn, self.feed, self.loop = collate_fn, feed, feed.loop
        self.untimed = 0  # how many of the next batches are not to be timed
        self._skipped = 0  # batches before the one that is timed next
        self._transport: Transport | None = None
        self._in_place = InPlace()
        self._resting: weakref.ref[Any] | None = None

    def __call__(self, samples: Any) -> Any:
        return self.collate_fn(samples)

    def create(
        self, create_fetcher: Callable[..., Any], kind: Any, dataset: Any, is_batched: bool, drop_last: bool
    ) -> Any:
        """Return the fetcher for a pass."""
        service = self._service = self.feed.service()
        service.begin_pass()
        # It calls an iterable dataset's `__iter__`.
        fetcher = service.call(create_fetcher, kind, dataset, is_batched, self.collate_fn, drop_last)
        try:
            self._is_batched = is_batched
            if service.is_in_worker and self._transport is None:
                self._transport = Transport(service.tally, prefetch_factor=self.feed.prefetch_factor)
            fetcher._onecopy_fetching = self
            self._resting = weakref.ref(fetcher) if self._may_rest() else None
            if self._resting is None:
                fetcher.__class__ = _served(fetcher.__class__)
        except Exception as error:
            service.fault(error)
        return fetcher

    def note(self, start: float, end: float) -> None:
        self.loop.note(start, end)
        self.loop.waited_seconds += self._skipped * min(end - start, _QUICK_SECONDS)
        if end - start > _QUICK_SECONDS:
            self.loop.idle_batches = 0
            if self._resting is not None and (fetcher := self._resting()) is not None:
                fetcher.__class__, self._resting = _served(fetcher.__class__), None
        self.untimed = self._skipped = 0 if self._resting is None else _TIMED_EVERY - 1

    def fetch(self, fetcher: Any, original: Callable[[Any, Any], Any], indices: Any) -> Any:
        samples = length_hint(indices, 1) if self._is_batched else 1
        try:
            batch = self._service.call(self._in_place.fetch, fetcher, original, indices, samples=samples)
            self._service.note_size(batch)
            return batch
        finally:
            self._service.count(samples)
            self.loop.idle_batches += 1
            if self._may_rest():
                fetcher.__class__, self._resting = type(fetcher).__base__, weakref.ref(fetcher)

    def send(self, fetcher: Any, original: Callable[[Any, Any], Any], indices: Any) -> Any:
        """Return what goes on a worker's queue in place of the batch."""
        if self._transport is None:
            return self.fetch(fetcher, original, indices)
        return self._service.with_news(self._transport.send(partial(self.fetch, fetcher, original), indices))

    def _may_rest(self) -> bool:
        return self.loop.is_resting and not self._service.is_in_worker


@cache
def _served(kind: Any) -> type:
    def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
        fetching: Fetching = fetcher._onecopy_fetching
        # Any other caller might look at the batch, and so must get it as it is.
        serve = fetching.send if sys._getframe(1).f_code.co_name == "_worker_loop" else fetching.fetch
        return serve(fetcher, kind.fetch, possibly_batched_index)

    return type(kind.__name__, (kind,), {"fetch": fetch, "__slots__": ()})
