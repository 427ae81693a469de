"""The part of a call's key that is the same for all calls on one instance, and keeping it up to date."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterable

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.identity.arguments import plain
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.evidence import opaque_among
from onecopy.identity.files import NOTHING, Look, NamedFile, could_be_path, named_by, working_directory
from onecopy.identity.guard import Guard
from onecopy.identity.values import WatchedValue

_MOST_TEXTS = 128


class Context:
    """A function's code, the values that it reads, and the files and folders that those name."""

    def __init__(self, found: Dependencies, instance: object, *, allow_random: bool) -> None:
        self._kind, self._pid = type(instance), os.getpid()
        self._values, self._digest = found.values, found.digest.encode()
        self._texts = list(filter(could_be_path, found.texts))[:_MOST_TEXTS]
        self._directory = working_directory()
        self._is_relative = not all(map(os.path.isabs, self._texts))
        self.gather()
        self.opaque = opaque_among(self._values)
        holders = [*(value.value for value in self._values), *found.functions]
        self.guard = Guard(found.functions, holders, allow_random=allow_random)
        self.has_run = False  # whether a call has shown which of the files it writes
        self.files: dict[str, NamedFile] = {}
        self.key, self.stamp = b"", 0

    @property
    def is_thread_safe(self) -> bool:
        """Whether it reads only plain data, and no object that may have a position or a buffer."""
        return not any(value.holds_objects for value in self._values)

    def look_at_files(self, look: Look, ignored: Collection[str]) -> dict[str, NamedFile]:
        found: dict[str, NamedFile] = {}
        for text in self._texts:
            if (path := os.path.join(self._directory, text)) not in ignored:
                found.update(named_by(text, path, look))
        return found

    def set_files(self, files: dict[str, NamedFile]) -> None:
        present = [found for found in files.values() if found != NOTHING]
        self.files = files
        self.key = xxh3_128_digest(b"".join([self._digest, *(found.place for found in present)]))
        self.stamp = xxh3_64_intdigest(repr([found.stamp for found in present]).encode())

    def is_current(self, instance: object) -> bool:
        for value in self._values:
            if not value.is_intact(instance):
                return False
        if self._is_relative and self._directory != working_directory():
            return False
        return type(instance) is self._kind and (not self._expires or self._is_recent())

    def selected_rows(self, arguments: Iterable[object], texts: list[str]) -> list[object]:
        """Return the rows that arguments may select, as `self.paths[index]`. Add their text to `texts`."""
        found = []
        for argument in arguments:
            for read_row in self.rows if isinstance(argument, int | str | np.integer) else ():
                try:
                    if (row := read_row(argument)) is not None:  # None is a place for the user's own cache.
                        found.append(plain(row, texts, [], strict=False))
                except (LookupError, TypeError, OverflowError):
                    pass
        return found

    def changed_by_call(self, instance: object) -> str | None:
        """After a call, name a value that has changed in a way that could bear on results."""
        changed = (each for each in self._values if not each.is_intact(instance))
        return next((each.label for each in changed if not each.accept_own_change(instance)), None)

    def gather(self) -> None:
        """Take note of the tables anew, since a call may have changed one."""
        self.rows = [row for value in self._values for row in value.rows]
        self._expires = min((value.expires for value in self._values if value.expires), default=None)

    def _is_recent(self) -> bool:
        # A new worker hashes large tables anew, and so sees any edit that was made between two epochs.
        return self._pid == os.getpid() and time.monotonic() < (self._expires or 0)

    def still_valid(self, instance: object) -> list[WatchedValue]:
        now = time.monotonic() if self._pid == os.getpid() else float("inf")
        return [
            value
            for value in self._values
            if value.is_intact(instance) and (not value.expires or now < value.expires)
        ]
