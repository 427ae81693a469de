"""Giving RAM back: a thread that shrinks this process's caches when the machine or a cgroup runs short.

1. It runs from when a process opens a cache in RAM until it has closed the last. A forked child leaves the
   work to its parent, unless it stores samples or forks in turn.
2. Caches stop growing at the reserve, or at half of it. They shrink only below that, so they do not swing.
3. It looks again before any job could have used up the room that it saw, and so seldom where there is much.
4. It takes no lock that a reader or writer of records may hold, and never lets go of the GIL by itself.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from onecopy.memory.budget import reserve_bytes, reserved_bytes
from onecopy.system import forking
from onecopy.system.cgroups import group_folders, group_id, read_memory_limit
from onecopy.system.ram import machine_ram
from onecopy.system.stalls import stand_aside

# As shares of the reserve: below how much free RAM caches shrink, and how much they then restore.
_SHORT_SHARE, _RESTORED_SHARE = 0.45, 0.6
_FASTEST_BYTES_PER_SECOND = 8e9  # at which a job takes new pages
_LEAST_SECONDS, _MOST_SECONDS = 0.01, 1.0  # between looks
_HELPLESS_SECONDS = 0.25  # likewise, while nothing is left to give
_TURN_SECONDS = 0.05  # with the GIL while caches shrink. RAM is freed more quickly than it is taken.

Limit = Path | None  # a control group's folder, or None for the machine


class Shrinkable(Protocol):
    def weight(self, payer: int) -> int: ...

    def give_back(self, wanted_bytes: Callable[[], int]) -> None: ...


class _Watcher:
    """The thread of one process. `threading` does not list it, so no program waits for it or minds it."""

    def __init__(self) -> None:
        self.running = _thread.allocate_lock()
        self.unwoken = _thread.allocate_lock()  # The thread sleeps by waiting for this.
        self.unwoken.acquire()
        self.usual_interval = 0.0  # Python's switch interval, while a shrink has changed it

    def relax(self) -> None:
        if self.usual_interval:
            sys.setswitchinterval(self.usual_interval)
            self.usual_interval = 0.0

    def run(self) -> None:
        stand_aside()
        due: dict[Limit, float] = {}
        while True:
            self.unwoken.acquire(timeout=max(min(due.values(), default=0) - time.monotonic(), _LEAST_SECONDS))
            if not _caches:
                self.running.release()
                if not (_caches and self.running.acquire(blocking=False)):  # One may just have been opened.
                    return
            try:
                due = {limit: _look(limit, due.get(limit, 0)) for limit in _limits()}
            except Exception:  # Such as a lack of descriptors, which may pass.
                due = {None: time.monotonic() + _HELPLESS_SECONDS}


# By `id`, in a plain dict, since that can be copied in one step while other threads change it.
_caches: dict[int, weakref.ref[Shrinkable]] = {}
_watcher = _Watcher()


def watch(cache: Shrinkable) -> None:
    _caches[id(cache)] = weakref.ref(cache, partial(_remove, id(cache)))
    keep_watching()


def keep_watching() -> None:
    """Start the thread if this process has none, as after a fork."""
    if _caches and not forking.is_child and _watcher.running.acquire(blocking=False):
        try:
            _thread.start_new_thread(_watcher.run, ())
        except RuntimeError:  # Python is shutting down, or no thread is left.
            _watcher.running.release()


def forget(cache: Shrinkable) -> None:
    _remove(id(cache))


def make_room(nbytes: int) -> None:
    """Shrink this process's caches now, for something that cannot do without so many bytes."""
    for limit in _limits():
        _shrink(limit, nbytes + reserved_bytes())


def is_ram_short() -> bool:
    """Tell whether so little RAM is free that caches shrink."""
    return any(_lacking_bytes(limit, _SHORT_SHARE) > 0 for limit in _limits())


def _limits() -> list[Limit]:
    return [*group_folders("memory"), None]


def _remove(key: int, _: object = None) -> None:
    if _caches.pop(key, None) and not _caches:
        with suppress(RuntimeError):
            _watcher.unwoken.release()


def _look(limit: Limit, due: float) -> float:
    """Look at one limit if it is time to, and return when to do so next."""
    if (now := time.monotonic()) < due:
        return due
    if (lacking := _lacking_bytes(limit, _SHORT_SHARE)) <= 0:
        return now + min(-lacking / _FASTEST_BYTES_PER_SECOND, _MOST_SECONDS)
    _watcher.usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(_TURN_SECONDS)  # Or a thread that grows in long calls gets nearly all the time.
    try:
        return now + (_LEAST_SECONDS if _shrink(limit) else _HELPLESS_SECONDS)
    finally:
        _watcher.relax()


def _lacking_bytes(limit: Limit, reserve_share: float) -> int:
    found = machine_ram() if limit is None else read_memory_limit(limit)
    return int(reserve_bytes(found.limit_bytes) * reserve_share) - found.free_bytes if found else -sys.maxsize


def _shrink(limit: Limit, more_bytes: int = 0) -> bool:
    """Take from the largest caches that count against a limit. Returns False if all are empty."""

    def wanted_bytes() -> int:
        return _lacking_bytes(limit, _RESTORED_SHARE) + more_bytes

    payer = 0 if limit is None else group_id(limit)
    caches = filter(None, [reference() for reference in _caches.copy().values()])
    weighed = [(weight, cache) for cache in caches if (weight := cache.weight(payer)) > 0]
    for _, cache in sorted(weighed, key=lambda pair: -pair[0]):
        if wanted_bytes() <= 0:
            break
        cache.give_back(wanted_bytes)
    return bool(weighed)


def _after_fork_in_child() -> None:
    global _watcher
    _watcher.relax()
    _watcher = _Watcher()


os.register_at_fork(after_in_parent=keep_watching, after_in_child=_after_fork_in_child)
