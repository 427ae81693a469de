"""One value that a call reads besides its arguments, such as `self.size` or a global table."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from onecopy.attributes import ATOMS, package_of
from onecopy.identity.contents import Contents, contents_of
from onecopy.identity.draws.generators import is_generator_type
from onecopy.identity.hashing import UnstableValueError, fingerprint
from onecopy.identity.places import ABSENT, Place
from onecopy.identity.snapshots import Row, Snapshot
from onecopy.system.patches import unhooked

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

Inspect = Callable[[Any, bool], Contents]  # as `contents_of`


class WatchedValue:
    """A value's digest, and a quick way to tell that the digest still holds."""

    def __init__(self, place: Place, inspect: Inspect | None = None, by_key: bool = False) -> None:
        """Without `inspect` it has no digest, and only another object in its place is noticed."""
        self.label, self.value, self.read, self.slot, _ = place
        self.contents, self.by_key = Contents(), by_key
        self.is_assigned = False  # whether the call's own code may assign it, or an item of it
        self.is_librarys = False  # whether it is a variable of a library's function
        self.texts: list[str] = []  # outside of its tables
        self.rows: list[Row] = []  # one for each table
        self.holds_objects = False
        self.expires: float | None = None  # when to hash it again, on the monotonic clock
        self.is_data = inspect is not None
        self.snapshot: Snapshot | None = None
        if inspect is not None:
            self._take_digest(inspect)

    @property
    def digest(self) -> bytes:
        return self.contents.digest

    @property
    def is_unset(self) -> bool:
        return self.value is None or self.value is ABSENT

    def is_intact(self, instance: object) -> bool:
        try:
            now = instance if self.read is None else self.read(instance)
        except Exception:  # What held it is gone.
            now = ABSENT
        if now is not self.value and unhooked(now) is unhooked(self.value):  # A hook has come or gone.
            self.value = now
        if now is self.value:
            return self.snapshot is None or self.snapshot.is_intact()
        return type(now) is type(self.value) and type(now) in ATOMS and now == self.value

    @property
    def is_handle(self) -> bool:
        """Whether it holds an open file, or another object that hides its state."""
        return bool(self.contents.files or self.contents.opaque)

    def again(self, instance: object, inspect: Inspect = contents_of) -> WatchedValue:
        """Return what is in its place now."""
        place = Place(self.label, self.now(instance), self.read, self.slot)
        is_data = self.is_data or (self.is_assigned and self.is_unset)  # A `cached_property` becomes that.
        inspect = _fingerprinted if self.contents.is_fingerprint else inspect
        later = WatchedValue(place, inspect if is_data else None, self.by_key)
        later.is_assigned = self.is_assigned
        return later

    def equals(self, other: WatchedValue) -> bool:
        ours, theirs = self.contents, other.contents
        is_same_code = list(map(unhooked, ours.code)) == list(map(unhooked, theirs.code))
        return bool(self.digest) and ours.digest == theirs.digest and is_same_code

    def accept_own_change(self, instance: object) -> bool:
        """After a call, keep the digest if it only opened a file lazily, or added to a cache of its own."""
        now = self.now(instance)
        if self.is_assigned and self.is_unset:
            self.value, self.snapshot, self.holds_objects = now, None, True
        elif now is self.value and (self.snapshot is None or self.snapshot.has_only_grown()):
            self.snapshot = Snapshot(now, _is_watchable) or None
        elif self.equals(later := self.again(instance)):  # It has moved parts that hold no data.
            self.value, self.snapshot = now, later.snapshot
            return True
        else:
            return False
        # What it holds now is no longer what the digest stands for.
        self.rows, self.expires = [], None
        return True

    def now(self, instance: object) -> Any:
        try:
            return instance if self.read is None else self.read(instance)
        except Exception:
            return ABSENT

    def _take_digest(self, inspect: Inspect) -> None:
        started = time.monotonic()
        snapshot = Snapshot(self.value, _is_watchable)  # First, so that an edit during the hashing shows.
        self.contents = inspect(self.value, self.by_key)
        self.texts = list(dict.fromkeys(snapshot.texts + self.contents.files))
        self.snapshot, self.rows = snapshot or None, snapshot.rows
        self.holds_objects = snapshot.holds_objects
        if not snapshot.is_complete:
            now = time.monotonic()
            self.expires = now + max(_PATIENCE * (now - started), _LEAST_SECONDS)


def _fingerprinted(value: object, by_key: bool) -> Contents:
    try:
        return Contents(fingerprint(value).encode(), is_fingerprint=True)
    except UnstableValueError:
        return contents_of(value, by_key)


def _is_watchable(value: object) -> bool:
    return package_of(type(value)) not in _UNWATCHED_PACKAGES and not is_generator_type(type(value))
