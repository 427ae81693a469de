"""Which cache serves the readers that this thread calls, and what is worth storing. It imports no library."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onecopy.system.patches import switch
from onecopy.tally import Tally

if TYPE_CHECKING:
    from onecopy.readers.file_cache import Entry, FileCache

current: ContextVar[Reading | None] = switch("reading")

_USABLE_SHARE = 0.8  # of the room, since a sample may have a second file, and validation more


class Reading:
    """One dataset's use of a cache of files, in one process.

    Its tally counts, for each reader's name, each read as a "hit", as "stored" or as "unstored". It counts
    the images of each reader as "decoded" whole, "cropped" out of a JPEG, or served "resized",
    and the "pixels" of those that were not resized.
    """

    def __init__(self, files: FileCache, samples: int | None = None, tally: Tally | None = None) -> None:
        """`samples` is the dataset's length, if it has one."""
        self.files, self.samples, self.tally = files, samples, tally or Tally()
        self.is_first_epoch = True  # Its owner clears this once as many samples have been read as there are.
        self.has_encoded = False  # An encoder has run since bytes were last decoded.
        self.unfinished: dict[int, Callable[[], None]] = {}  # what is to be stored when `serving` ends
        self.resizes: dict[object, Any] = {}  # what has been seen of the resizes by each filter
        self._began_ns = time.time_ns()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Serve this thread's readers for a while, as for one sample or batch. `PATCHES` must be held."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            while self.unfinished:
                self.unfinished.popitem()[1]()

    def fits(self, nbytes: int) -> bool:
        """Tell whether the cache has room for so many bytes of each sample."""
        return self.samples is None or self.samples * nbytes <= self._room

    def admits(self, entry: Entry) -> bool:
        """Tell whether to store what has been missed, which is a waste if it never comes again.

        An input that the dataset may have made itself is only noted, and stored if it comes a second time:
        a file that is newer than this loader, and bytes that the first epoch did not bring.
        """
        if self.files.full:
            return False
        if entry.files:
            is_lasting = all(found.changed < self._began_ns for _, found in entry.files)
        else:
            is_lasting = self.is_first_epoch
        if is_lasting or self.files.store.has(entry.key):
            return True
        self.files.put(entry, [])
        return False

    def of_bytes(self, library: bytes, data: Any) -> Entry | None:
        """Return None for bytes that an augmentation has just compressed, which never come again."""
        is_made_here, self.has_encoded = self.has_encoded, False
        return None if is_made_here else self.files.of_bytes(library, data)

    def count(self, outcome: str, reader: str) -> None:
        self.tally.counts[outcome, reader] += 1

    def count_original(self, outcome: str, reader: str, pixels: int) -> None:
        self.count(outcome, reader)
        self.tally.counts["pixels", reader] += pixels

    def fault(self, reader: str, error: Exception) -> None:
        self.tally.problem(
            f"onecopy could not serve {reader} ({type(error).__name__}), so it reads such files itself."
        )

    @cached_property
    def _room(self) -> float:
        return self.files.most_bytes() * _USABLE_SHARE


@contextmanager
def unserved() -> Iterator[None]:
    """Leave this thread's readers to their libraries for a while."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
