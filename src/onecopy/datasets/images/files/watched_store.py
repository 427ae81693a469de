"""The slots of local files, which follow what processes on this machine write.

1. A folder is watched before a stamp of its files is trusted. A list starts on that when it is first used.
2. Each process looks for changes itself: when a pass begins, and at reads if that costs little time.
   A read that leaves some changes for later looks at its own file.
3. A file is read before its record is stored, so it is looked at again if it may have changed in between.
4. A link may change anywhere. Whoever meets one tells the others, and all then watch where each file leads.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.images.files.table import FileTable, decoded, local_info
from onecopy.identity import passes
from onecopy.identity.file_changes import FileChanges, file_changes
from onecopy.identity.probes import probe_indices
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import State
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.memory.stores.keyed.index import KEY, WORD
from onecopy.memory.stores.log import EMPTY, FAILED, UNPROVEN, Integers, Words
from onecopy.storage.base import MISSING, map_in_tasks
from onecopy.storage.urls import is_url

_TIME_SHARE = 0.02
_LINKS = int(State.LINKS)

_open_stores: weakref.WeakSet[WatchedStore] = weakref.WeakSet()


@dataclass
class _Progress:
    """How far a process has followed changes. The handles of one store share it."""

    changes: FileChanges = field(default_factory=file_changes)
    token: int = 0  # of `changes`, once the folders are watched
    first: int = 0  # the time of the last change before that
    latest: int = -1  # and of the last that has been followed
    links: int = 0  # `State.LINKS`, as it was then
    not_before: float = 0.0
    turn: object = None  # see `passes`
    is_local: bool = True  # False if every row is a URL
    keys_are_paths: bool = True  # so that a key tells whether its file may have changed


class WatchedStore(ListedStore):
    entries: FileTable

    def __init__(
        self, keyed: KeyedStore, segment: Segment, entries: FileTable, progress: _Progress | None = None
    ) -> None:
        super().__init__(keyed, segment, entries)
        # One that came through a queue meets another watch.
        self._progress = progress if progress and progress.token == progress.changes.token else _Progress()
        self._changes = self._progress.changes
        self._tell_of_links()
        _open_stores.add(self)
        passes.notice_data_loaders()

    def __reduce__(self) -> tuple[object, ...]:
        return WatchedStore, (self.keyed, self.segment, self.entries, self._progress)

    def duplicate(self) -> WatchedStore:
        twin = WatchedStore(self.keyed.duplicate(), self.segment.duplicate(), self.entries)
        twin._progress = self._progress
        return twin

    def close(self) -> None:
        _open_stores.discard(self)
        super().close()

    def trust_listing(self, since: int) -> None:
        """Start to watch a folder that has just been listed. `since` is from a `poll` before that."""
        self._watch()
        progress = self._progress
        progress.first, progress.latest, progress.token = since, since, self._changes.token

    def read(self, index: int) -> Bytes | None:
        changes, progress = self._changes, self._progress
        is_blind = changes.is_blind and not passes.in_worker  # A worker's parent has looked at all files.
        if changes.poll() != progress.latest or self.state[_LINKS] != progress.links or is_blind:
            if time.monotonic() >= progress.not_before:
                self._catch_up()
            if self._may_have_changed(index):
                self._look_again(index)
        return ListedStore.read(self, index)  # Quicker than `super`.

    def count(self, indices: Integers | None = None, *, look: bool = True) -> tuple[int, int]:
        if look:
            self._catch_up()
        return super().count(indices, look=look)

    def put(self, index: int, parts: Sequence[Buffer], stamp: int | None = None) -> bool:
        self._tell_of_links()
        is_stored = super().put(index, parts, stamp)
        if self._changes.poll() != self._progress.first or self._changes.is_blind:
            self._look_again(index)
        return is_stored

    def _look_up(self, index: int) -> int:
        if not self._progress.token:
            self._catch_up()
        return super()._look_up(index)

    def _look_up_all(self, indices: Integers | None) -> None:
        if not self._progress.token:
            self._catch_up()
        super()._look_up_all(indices)

    def _are_current(self, slots: Integers, stored: Words) -> NDArray[np.bool_]:
        current = super()._are_current(slots, stored)
        self._tell_of_links()
        return current

    def _tell_of_links(self) -> None:
        if self.entries.has_links:
            self.state[_LINKS] = 1

    def _may_have_changed(self, index: int) -> bool:
        progress = self._progress
        if self.state[_LINKS] != progress.links or not progress.keys_are_paths:
            return True
        digests = self.entries.keys(np.array([index]))[:, 0]
        return bool(self._changes.may_have_changed(digests, progress.latest + 1)[0])

    def _look_again(self, index: int) -> None:
        if self._changes.is_blind or self._changes.all_changed_at > self._progress.latest:
            self.entries.root.forget_links()
        key = self._key(index)
        _, stamp, word = self.keyed.index.find(*KEY.unpack(key))
        if word > FAILED and _is_outdated(self.entries.location(index), stamp):
            self.keyed.remove(key, word)
            word = EMPTY
        if (held := self._slots[index]) > FAILED and held | UNPROVEN != word | UNPROVEN:
            self._slots[index] = EMPTY

    def _catch_up(self, *, doubts_all: bool = False) -> None:
        with self._log.lock.threads:
            changes, progress, started = self._changes, self._progress, time.monotonic()
            latest, since = changes.poll(), progress.latest + 1
            if not doubts_all and (latest, self.state[_LINKS]) == (progress.latest, progress.links):
                return
            doubts_all |= changes.all_changed_at >= since or not progress.keys_are_paths
            if doubts_all := doubts_all or self.state[_LINKS] != progress.links:
                self.entries.root.forget_links()
                progress.links = self._watch_with_links()
            if not doubts_all:
                self._remove_outdated(lambda digests: changes.may_have_changed(digests, since))
                self._forget_removed()
            elif progress.is_local or not progress.token:
                if self.entries.listing is not None:  # A list looks at a file when its slot is empty.
                    self._remove_outdated(None)
                self.recheck()
            if not progress.token:
                progress.first = latest
            progress.latest, progress.token = latest, changes.token
            progress.not_before = started + (time.monotonic() - started) / _TIME_SHARE

    def _watch(self) -> None:
        files, root = self.entries, self.entries.root
        one_per_folder = (
            {} if self._changes.is_blind else {path.rpartition("/")[0]: path for path in files.paths}
        )
        local = [path for path in one_per_folder.values() if not is_url(path)]
        for path in local:
            self._changes.watch(root.locate(path))
            self._changes.watch(root.absolute(path))
        self._progress.is_local = bool(local) or self._changes.is_blind
        self._progress.keys_are_paths = all(files.key_name(path) == root.locate(path) for path in local)

    def _watch_with_links(self) -> int:
        """Return `State.LINKS`, as far as it has been followed."""
        self._watch()
        files = self.entries
        probed = (files.location(slot) for slot in probe_indices(len(self)))
        if not (self.state[_LINKS] or any(local_info(path).is_link for path in probed)):
            return 0
        self.state[_LINKS] = 1
        paths = (path for path in map(files.root.locate, files.paths) if not is_url(path))
        for _ in map_in_tasks(lambda path: self._changes.watch(path, is_link=True), paths):
            if self._changes.is_blind:
                break
        return 1

    def _remove_outdated(self, among: Callable[[Words], NDArray[np.bool_]] | None) -> None:
        def judge(entry: tuple[bytes, int, bytes]) -> bytes | None:
            key, stamp, note = entry
            return key if _is_outdated(decoded(note), stamp) else None

        for key in list(filter(None, map_in_tasks(judge, self.keyed.notes(among)))):
            self.keyed.remove(key)

    def _forget_removed(self) -> None:
        """Empty the slots whose entries anyone has removed or replaced."""
        words, unproven = self._words(), np.uint64(UNPROVEN)
        slots = np.flatnonzero(words > FAILED)
        held = words[slots] | unproven
        current = [cells[:, WORD] | unproven for cells in self.keyed.index.entries()]
        if len(gone := slots[~np.isin(held, np.concatenate([held[:0], *current]))]):
            words[gone] = EMPTY
            self.state[State.STORED] = 0
            self.state[State.RECHECKS] += 1


def _is_outdated(path: str, stamp: int) -> bool:
    """A file that cannot be seen is served as it was cached."""
    info = local_info(path) if path.startswith("/") else MISSING
    return info != MISSING and not info.has_stamp(stamp)


def _begin_pass(datasets: object) -> None:
    """Serve every open store. A dataset may lie hidden in another, and its workers would each do this."""
    for store in list(_open_stores):
        is_new, store._progress.turn = store._progress.turn is not passes.turn, passes.turn
        if store._changes.is_blind:
            store.entries.root.forget_links()
        store._catch_up(doubts_all=is_new and store._changes.is_blind and not passes.in_worker)


passes.listeners.append(_begin_pass)
