"""Giving back the RAM of results whose settings have changed, in a cache that belongs to one job.

An edition is all results of one state of the code, the values and the files that calls read.

1. When an instance moves on to another edition, the old one is removed, by the first process that notices.
2. An edition that returns, as a mode for training does, is never removed again.
3. An instance whose editions are never hit makes the whole cache give up.
"""

from __future__ import annotations

import os
import struct
import sys
from dataclasses import dataclass, field
from typing import Literal

from xxhash import xxh3_128_digest

from onecopy.errors import warn
from onecopy.memory.segments.header import MOST_DROPS, State
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.system.processes import is_worker

_MOST_WASTED, _MOST_REFUSALS = 4, 3
_DROPS = int(State.DROPS)
_LATEST = struct.Struct("<8sI")  # an instance's edition, and how many in a row before it were never hit

Mark = Literal[b"stored", b"hit", b"removed", b"returned"]


@dataclass
class History:
    """What stays with an instance while its settings change. A forked worker inherits it."""

    token: bytes = field(default_factory=lambda: os.urandom(16))
    pid: int = field(default_factory=os.getpid)
    refusals: int = 0  # calls that were not stored, for a reason that will recur


class Editions:
    def __init__(self, store: KeyedStore, table: KeyedStore) -> None:
        """The marks that processes leave for each other lie in `table`, which other stores may use too."""
        self._store, self._table = store, table
        self.are_followed = bool(store.segment.identity.call)

    def has_given_up(self, history: History | None) -> bool:
        """Tell whether calls run as written: all, or those of one instance."""
        is_refused = history is not None and history.refusals >= _MOST_REFUSALS
        return is_refused or self._store.state[_DROPS] >= MOST_DROPS

    def mark(self, edition: bytes, mark: Mark) -> None:
        if self.are_followed and not self._has(edition, mark):
            self._table.put(self._key(edition, mark), [mark], 1)

    def move(self, history: History, old: bytes | None, new: bytes) -> None:
        """Note that an instance has another edition. `old` is None if another instance still has that."""
        if history.pid == os.getpid():
            key, outdated = self._key(history.token, b""), old
        else:  # The parent may still use the old one. This worker follows the last one with its number.
            number = sys.modules["torch.utils.data"].get_worker_info().id if is_worker() else -os.getpid()
            key, outdated = self._key(history.token, b"%d" % number), None
        wasted = 0
        if (latest := self._table.get(key)) is not None:
            outdated, wasted = _LATEST.unpack(latest.tobytes())
        if outdated == new:
            return
        if self._has(new, b"removed"):
            self.mark(new, b"returned")
        if old and outdated and self._has(outdated, b"stored") and not self._has(outdated, b"returned"):
            wasted = 0 if self._has(outdated, b"hit") else wasted + 1
            if not self._has(outdated, b"removed"):
                self.mark(outdated, b"removed")
                self._store.purge(outdated)
        self._table.put(key, [_LATEST.pack(new, wasted)], (self._table.stamp(key) or 0) + 1)
        if wasted >= _MOST_WASTED and self._store.drop(MOST_DROPS):
            warn(
                f"{self._store.segment.identity.name} is not memoized any more: a value or file that it "
                f"reads has changed {wasted} times before any result was used. Memoize only the part that "
                "stays the same, or pass what changes as an argument."
            )

    def _has(self, edition: bytes, mark: Mark) -> bool:
        return self._table.has(self._key(edition, mark))

    def _key(self, subject: bytes, about: bytes) -> bytes:
        return xxh3_128_digest(b"%d %s %s" % (self._store.state[State.RUN], about, subject))
