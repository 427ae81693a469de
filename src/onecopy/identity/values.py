"""One value that a memoized function reads besides its arguments, such as `self.size` or a global table."""

from __future__ import annotations

import io
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from onecopy.attributes import ATOMS, attributes, is_a, package_of
from onecopy.identity.draws.generators import is_generator_type
from onecopy.identity.hashing import Hasher, UnstableValueError, qualified_name
from onecopy.identity.snapshots import Snapshot
from onecopy.system.open_files import file_behind

ABSENT = ...  # the value of a name that is not there
_PATIENCE = 50  # A value that cannot be watched in full is hashed again, for 1/50 of the time at most.
_LEAST_SECONDS = 0.1
_UNWATCHED_PACKAGES = {
    "onecopy",
    "logging",
    "threading",
    "multiprocessing",
    "queue",
    "_thread",
    "albumentations",
}

Read = Callable[[Any], object]  # It takes the method's instance.


class WatchedValue:
    """A value's digest, and a quick way to tell that the digest still holds."""

    def __init__(self, label: str, read: Read, value: object, *, is_data: bool, is_assigned: bool) -> None:
        """Code is watched by its identity alone. `is_assigned` says that the function may assign the name."""
        self.label = label
        self.value = value
        self.digest = b""
        self.texts: list[str] = []
        self.hidden: str | None = None  # the class of a part whose state cannot be told
        self.snapshot: Snapshot | None = None
        self.rows: list[Callable[[Any], object]] = []
        self.holds_objects = False
        self.expires: float | None = None  # when to hash it again, on the monotonic clock
        self._read = read
        self._may_be_made = is_assigned and (value is None or value is ABSENT)
        if is_data:
            self._take_digest()

    def is_intact(self, instance: object) -> bool:
        try:
            now = self._read(instance)
        except AttributeError:
            now = ABSENT
        if now is self.value:
            return self.snapshot is None or self.snapshot.is_intact()
        return type(now) is type(self.value) and type(now) in ATOMS and now == self.value

    def accept_own_change(self, instance: object) -> bool:
        """After a call, keep the digest if it only opened a file lazily, or added to a cache of its own."""
        now: object = ABSENT
        with suppress(AttributeError):
            now = self._read(instance)
        if now is self.value and (self.snapshot is None or self.snapshot.has_only_grown()):
            self.snapshot = Snapshot(now, _is_watchable) or None
        elif self._may_be_made:
            self.value, self.snapshot, self.holds_objects = now, None, True
        else:
            return False
        # What it holds now is no longer what the digest stands for.
        self.rows, self.expires = [], None
        return True

    def _take_digest(self) -> None:
        started = time.monotonic()
        snapshot = Snapshot(self.value, _is_watchable)  # First, so that an edit during the hashing shows.
        hasher = _ValueHasher()
        try:
            self.digest = hasher.digest(self.value)
        except UnstableValueError:
            hasher.hidden = f"{type(self.value).__name__} that holds itself"
        self.hidden, self.texts = hasher.hidden, snapshot.texts + hasher.files
        self.snapshot, self.rows, self.holds_objects = snapshot or None, snapshot.rows, snapshot.holds_objects
        if not snapshot.is_complete:
            now = time.monotonic()
            self.expires = now + max(_PATIENCE * (now - started), _LEAST_SECONDS)


class _ValueHasher(Hasher):
    def __init__(self) -> None:
        super().__init__(strict=False)
        self.files: list[str] = []
        self.hidden: str | None = None

    def canonical(self, value: object) -> object:
        # A generator's state bears only on the calls that draw from it, and those are watched.
        if is_generator_type(type(value)):
            return "generator"
        if is_a(value, Iterator) and not is_a(value, io.IOBase):  # A hit would not move it on.
            self.hidden = qualified_name(type(value))
            return self.hidden
        if is_a(value, np.lib.npyio.NpzFile):  # It holds a proxy that answers no question about itself.
            return self.unpicklable(value, TypeError())
        if package_of(type(value)) == "albumentations" and "params" in (held := attributes(value)):
            return type(value), held | {"params": None}  # Each call leaves its own there.
        return super().canonical(value)

    def unpicklable(self, value: object, cause: Exception) -> object:
        kind = type(value)
        if path := file_behind(value):
            self.files.append(path)
            return qualified_name(kind), path, str(getattr(value, "name", ""))  # An HDF5 dataset has both.
        if package_of(kind) != "_thread" and kind.__module__ != "multiprocessing.synchronize":  # Not a lock.
            self.hidden = qualified_name(kind)
        return qualified_name(kind)


def _is_watchable(value: object) -> bool:
    return package_of(type(value)) not in _UNWATCHED_PACKAGES and not is_generator_type(type(value))
