"""Which files a process on this machine has rewritten, told by inotify and so with no look at the storage.

1. A process and its workers share one inotify instance, since a user may have only 128. Whoever finds events
   there notes them in memory that they share too: a time for each of many cells, which paths hash to.
2. A folder's watch is added once, and entered in a journal behind the cells.
3. A change to a folder or link on the way to a file outdates everything, the watches included. The journal
   has their paths in full, since other programs often make folders beside them.
4. A deleted file is no change, and is noted in cells of its own. What cannot be watched has always changed.
5. When the user's watches run out, ours are given back, since other programs need some too.
"""

from __future__ import annotations

import errno
import fcntl
import io
import marshal
import multiprocessing
import os
import stat
import termios
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import context, reduction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import warn
from onecopy.identity.files import path_digest
from onecopy.memory import libc
from onecopy.system import inotify, locks

_CELLS = 1 << 16
_BUSY, _ALL, _LATEST, _BLIND, _JOURNAL_END, _ALL_GONE, _LATEST_GONE = range(7)  # the first words
_FIRST_CELL, _FIRST_GONE_CELL = 8, 8 + _CELLS
# A byte for each cell says whether it may be a link or its target.
_LINKS_OFFSET = 8 * (_FIRST_GONE_CELL + _CELLS)
_JOURNAL_OFFSET = _LINKS_OFFSET + _CELLS

_NO_BYTES = bytes(4)
_MOST_LINKS = 40
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_CAUSES = {
    errno.ENOSPC: "no inotify watches are left (sysctl fs.inotify.max_user_watches)",
    errno.EMFILE: "no inotify instances are left (sysctl fs.inotify.max_user_instances)",
}

_current: weakref.ref[FileChanges] | None = None


class _Folder(NamedTuple):
    path: str  # as it was spelled
    real: str
    watch: int  # negative if the folder is not there
    since: int  # on the monotonic clock, as all times here. 0 if it cannot be watched.
    has_files: bool  # False if it only lies on the way to some


class FileChanges:
    """Use `file_changes`."""

    def __init__(self, events: int, memory: int) -> None:
        """Take over two descriptors. `events` is minus the error's number if there is no inotify."""
        self._events, self._memory = events, memory
        weakref.finalize(self, _close, events, memory).atexit = False
        mapped = libc.map_file(memory, 0, _JOURNAL_OFFSET, "write")
        self._words, self._links = mapped[:_LINKS_OFFSET].data.cast("Q"), mapped[_LINKS_OFFSET:].data
        self._lock = locks.FileLock(lambda: locks.reopen(memory), 0, name="the list of changed files")
        self._folders: dict[str, _Folder] = {}
        self._by_watch: dict[int, dict[str, bool]] = {}  # each real path of a folder, with `has_files`
        self._ways: set[str] = set()  # the folders and links on the way to a file, each in its real folder
        self._journal_read = 0
        self.token = os.fstat(memory).st_ino  # equal in the processes that share it

    def __reduce__(self) -> tuple[object, ...]:
        return file_changes, ()

    @property
    def is_blind(self) -> bool:
        """Whether some folder cannot be watched."""
        return bool(self._words[_BLIND])

    @property
    def all_changed_at(self) -> int:
        return self._words[_ALL]

    def poll(self) -> int:
        """Take note of all that has happened so far, and return the time of the latest change."""
        words, waiting = self._words, bytearray(4)
        if self._events >= 0:
            fcntl.ioctl(self._events, termios.FIONREAD, waiting)
        if waiting != _NO_BYTES or words[_BUSY]:
            self._lock.call(self._drain)
        return words[_LATEST]

    def watch(self, path: str, *, is_link: bool = False) -> None:
        """Watch the folder of an absolute path and, for a link, its target. Call it before the file is read.

        A hard link counts as a link too.
        """
        for each in ways_to_change(path) if is_link else [path]:
            folder, _, name = each.rpartition("/")
            real = self._watch(folder, has_files=True).real
            if is_link:
                self._links[_cell(f"{real}/{name}")] = 1

    def is_unchanged(self, path: str, since: int) -> bool:
        """Tell whether a file has been watched since some time, and not changed up to the last `poll`."""
        spelled, _, name = path.rpartition("/")
        folder, all_changed = self._folders.get(spelled), self._words[_ALL]
        if folder is None or folder.since <= all_changed or not folder.has_files:
            self._read_journal()
            folder = self._folders.get(spelled)
        if folder is None or not (folder.has_files and all_changed < folder.since <= since):
            return False
        return (
            self._words[_LATEST] < since or self._words[_FIRST_CELL + _cell(f"{folder.real}/{name}")] < since
        )

    def is_still_there(self, path: str, since: int) -> bool:
        """Like `is_unchanged`, but a file that has been deleted or moved away counts as changed."""
        words = self._words
        if not self.is_unchanged(path, since) or words[_ALL_GONE] >= since:
            return False
        if words[_LATEST_GONE] < since:
            return True
        spelled, _, name = path.rpartition("/")
        return words[_FIRST_GONE_CELL + _cell(f"{self._folders[spelled].real}/{name}")] < since

    def may_have_changed(self, digests: NDArray[np.uint64], since: int) -> NDArray[np.bool_]:
        """Do the opposite for many watched files, given by the low halves of their real paths' digests."""
        times = np.asarray(self._words[_FIRST_CELL:])[digests % np.uint64(_CELLS)]
        return np.asarray((times >= since) | (self._words[_ALL] >= since) | self.is_blind)

    def _watch(self, path: str, *, has_files: bool = False, links: int = 0) -> _Folder:
        """`path` is that of a folder, and "" for the root."""
        for _ in range(2):
            known = self._folders.get(path)
            if (
                known
                and known.has_files >= has_files
                and (known.since > self._words[_ALL] or not known.since)
            ):
                return known
            self._read_journal()
        real = ""
        if path:
            above, _, name = path.rpartition("/")
            real = f"{self._watch(above, links=links).real}/{name}"
            if real not in self._ways:  # First, or a link could change unseen once it has been read.
                self._lock.call(self._enter, real)
            with suppress(OSError, ValueError):
                target = os.path.join(above or "/", os.readlink(path)).rstrip("/")
                real = self._watch(target, links=links + 1).real if links < _MOST_LINKS else real
            real = os.path.normpath(real).rstrip("/")
        self._lock.call(self._add, path, real, has_files)
        return self._folders[path]

    def _add(self, path: str, real: str, has_files: bool) -> None:
        words, watch = self._words, -1
        error = errno.ENOSPC if words[_BLIND] == errno.ENOSPC else max(0, -self._events)
        if not error:
            mask = inotify.ADD_TO_MASK | inotify.APPEARED | inotify.GONE | inotify.WRITTEN * has_files
            try:
                watch = inotify.add_watch(self._events, path or "/", mask)
                error = max(0, -watch)
            except UnicodeError:
                error = errno.ENOENT
        # A folder that the user cannot list matters only if files in it can be read.
        is_denied = error == errno.EACCES and not (has_files and os.access(path, os.X_OK))
        is_blind = error and error not in _MISSING and not is_denied
        self._enter((path, real, watch, 0 if is_blind else time.monotonic_ns(), has_files))
        if not is_blind or (earlier := words[_BLIND]) == errno.ENOSPC:
            return
        words[_BLIND] = error
        if error == errno.ENOSPC:
            for each in self._by_watch:
                inotify.libc.inotify_rm_watch(self._events, each)
            words[_ALL] = words[_LATEST] = time.monotonic_ns()
        if not earlier:
            warn(
                f"cannot watch {path or '/'!r} for changes: {_CAUSES.get(error, os.strerror(error))}. "
                "Files are looked at again instead, which is slower."
            )

    def _enter(self, entry: str | tuple[str | int, ...]) -> None:
        """Add one of `_ways` or the fields of a `_Folder` to the journal."""
        end = self._words[_JOURNAL_END]
        self._words[_JOURNAL_END] = end + os.pwrite(self._memory, marshal.dumps(entry), _JOURNAL_OFFSET + end)
        self._read_journal()

    def _read_journal(self) -> None:
        with self._lock.threads:
            start, end = self._journal_read, self._words[_JOURNAL_END]
            entries = io.BytesIO(
                os.pread(self._memory, end - start, _JOURNAL_OFFSET + start) if end > start else b""
            )
            while entries.tell() < end - start:
                if type(entry := marshal.load(entries)) is str:
                    self._ways.add(entry)
                    continue
                folder = _Folder(*entry)
                self._folders[folder.path] = folder
                if folder.watch >= 0:
                    reals = self._by_watch.setdefault(folder.watch, {})
                    reals[folder.real] = folder.has_files or reals.get(folder.real, False)
            self._journal_read = end

    def _drain(self) -> None:
        words = self._words
        is_lost, words[_BUSY] = words[_BUSY], 1  # Someone was killed between reading events and noting them.
        self._read_journal()
        events = list(inotify.events(self._events))
        now, has_changed = time.monotonic_ns(), False
        for watch, mask, name in events:
            is_lost |= mask & inotify.OVERFLOW
            is_lost |= mask & inotify.WRITTEN and not name  # a hard link
            for real, has_files in self._by_watch.get(watch, {}).items() if name else ():
                cell = _cell(path := f"{real}/{name}")
                if mask & inotify.GONE:
                    words[_ALL_GONE if path in self._ways else _FIRST_GONE_CELL + cell] = now
                    words[_LATEST_GONE] = now
                    continue
                if mask & inotify.APPEARED and path in self._ways:
                    is_lost |= mask & inotify.IS_FOLDER or os.path.islink(path)
                if has_files:
                    is_lost |= self._links[cell]
                    words[_FIRST_CELL + cell], has_changed = now, True
        if is_lost:
            words[_ALL] = now
        if is_lost or has_changed:  # Last, since who sees this time takes the cells for complete.
            words[_LATEST] = now
        words[_BUSY] = 0


def file_changes() -> FileChanges:
    """Return this process's watch. Hold on to it, and ask for it before workers are started."""
    changes = _current() if _current else None
    if changes is None:
        memory = libc.memfd_create("changed files")
        os.ftruncate(memory, _JOURNAL_OFFSET)
        changes = _make_current(inotify.start(), memory)
    return changes


def ways_to_change(path: str) -> Iterator[str]:
    """Yield a path, and the others that must be watched if it is a link."""
    yield path
    with suppress(OSError, ValueError):
        for _ in range(_MOST_LINKS):
            if not stat.S_ISLNK((status := os.lstat(path)).st_mode):
                if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                    yield path + "/"  # Only the file itself tells of a write under its other names.
                return
            yield (path := os.path.join(os.path.dirname(path), os.readlink(path)))


def _close(*fds: int) -> None:
    for fd in fds:
        if fd >= 0:
            os.close(fd)


def _cell(path: str) -> int:
    return int.from_bytes(path_digest(path)[:8], "little") % _CELLS


def _make_current(events: int, memory: int) -> FileChanges:
    global _current
    changes = FileChanges(events, memory)
    _current = weakref.ref(changes)
    # Each child of multiprocessing gets a copy of this table, even one that gets no cache in its arguments.
    multiprocessing.current_process()._config["onecopy"] = _ForChildren()  # type: ignore[attr-defined]
    return changes


class _ForChildren:
    def __init__(self, inherited: FileChanges | None = None) -> None:
        self._inherited = inherited

    def __reduce__(self) -> tuple[object, ...]:
        changes = _current and _current()
        return (_ForChildren, (changes,)) if changes else (tuple, ())


def _send(changes: FileChanges) -> tuple[Any, ...]:
    if context.get_spawning_popen() is None:
        return changes.__reduce__()
    events = changes._events
    return _receive, (events if events < 0 else reduction.DupFd(events), reduction.DupFd(changes._memory))


def _receive(*passed: Any) -> FileChanges:
    events, memory = (each if type(each) is int else each.detach() for each in passed)
    for fd in events, memory:
        if fd >= 0:
            os.set_inheritable(fd, False)
    return _make_current(events, memory)


reduction.ForkingPickler.register(FileChanges, _send)
