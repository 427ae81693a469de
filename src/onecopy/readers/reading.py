"""Which cache serves the readers that this thread calls, and what is worth storing. It imports no library."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from onecopy.system.patches import switch
from onecopy.tally import Tally

if TYPE_CHECKING:
    from onecopy.readers.file_cache import Entry, FileCache
    from onecopy.readers.pillow.opened_file import OpenedFile

current: ContextVar[Reading | None] = switch("reading")
placement_of_run: dict[str, Any] = {}  # what `run` or `install` has been given, for `open` to follow

_USABLE_SHARE = 0.8  # of the room, since validation needs some too


class Reading:
    """One dataset's use of a cache of files, in one process.

    Its tally counts, for each reader's name, each read as a "hit", as "stored" or as "unstored". It counts
    the images of each reader as "decoded" whole, "cropped" out of a JPEG, served "resized" or "resized anew",
    and the "pixels" of the first two. A read that finds no room also counts as "full".
    """

    def __init__(self, files: FileCache, samples: int | None = None, tally: Tally | None = None) -> None:
        """`samples` is the dataset's length, if it has one."""
        self.files, self.samples, self.tally = files, samples, tally or Tally()
        self.is_first_epoch = True  # Its owner clears this once as many samples have been read as there are.
        self.samples_begun = 0
        self.has_encoded = False  # An encoder has run since bytes were last decoded.
        self.unfinished: dict[int, Callable[[], None]] = {}  # what is to be stored when `serving` ends
        self.resizes: dict[object, Any] = {}  # what has been seen of the resizes by each filter
        self.images: list[weakref.ref[OpenedFile]] = []  # those that were opened lately
        self._began_ns, self._misses = time.time_ns(), 0
        self._being_written: set[bytes] | None = None

    def begin_pass(self) -> None:
        self._being_written = None

    @contextmanager
    def serving(self, samples: int = 1) -> Iterator[None]:
        """Serve this thread's readers while it loads some samples. `PATCHES` must be held."""
        self.samples_begun += samples
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
            while self.unfinished:
                self.unfinished.popitem()[1]()
            if self.images:
                self.images = [each for each in self.images if (image := each()) and image.outlive()]

    def fits(self, nbytes: int) -> bool:
        """Tell whether the cache has room for so many bytes of each of the dataset's files."""
        files_per_sample = max(1, self._misses / max(1, self.samples_begun))
        return self.samples is None or self.samples * files_per_sample * nbytes <= self._room

    def is_being_written(self, entry: Entry) -> bool:
        """Tell whether an array's file was open for writing as this pass began. No watch sees a mapping."""
        if self._being_written is None:
            from onecopy.identity.files import path_digest
            from onecopy.system.processes import files_open_for_writing

            self._being_written = set(map(path_digest, files_open_for_writing(".npy")))
        return entry.files[0][1].place in self._being_written

    def admits(self, entry: Entry) -> bool:
        """Tell whether to store what has been missed, which is a waste if it never comes again.

        An input that the dataset may have made itself is only noted, and stored if it comes a second time:
        a file that is newer than this loader, and bytes that the first epoch did not bring.
        """
        self._misses += 1
        if self.files.full:
            self.count("full", "")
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
