"""Which cache serves the readers that this thread calls, if any does. It imports no library."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from onecopy.system.patches import switch
from onecopy.tally import Tally

if TYPE_CHECKING:
    from onecopy.readers.file_cache import FileCache

current: ContextVar[Reading | None] = switch("reading")


class Reading:
    """One dataset's use of a cache of files, in one process.

    Its tally counts, for each reader's name, each read as a "hit", as "stored" or as "unstored". It counts
    the images of each reader as "decoded" whole, "cropped" out of a JPEG, or served "resized".
    """

    def __init__(self, files: FileCache, samples: int | None = None, tally: Tally | None = None) -> None:
        """`samples` is the dataset's length, if it has one."""
        self.files, self.samples, self.tally = files, samples, tally or Tally()
        self.is_first_epoch = True  # Its owner clears this once as many samples have been read as there are.

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Serve this thread's readers for a while, as for one sample or batch. `PATCHES` must be held."""
        token = current.set(self)
        try:
            yield
        finally:
            current.reset(token)
