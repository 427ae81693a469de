"""Finding a memfd that an unrelated process holds, through /proc.

Each holder locks a range of the user's folder. The high bits of its start come from the segment's name,
the low bits are the holder's PID, and its length gives the descriptor's number. That lock is both a hint
of where to look, and proof that the segment exists where /proc cannot show it. The kernel drops it with
its holder, so no file is left.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from onecopy.errors import StorageError
from onecopy.memory import libc
from onecopy.memory.segments import folder, header
from onecopy.memory.segments.header import Identity
from onecopy.system import locks
from onecopy.system.processes import open_files, own_pids

MEMFD_PREFIX = "/memfd:onecopy:"
_PID_BITS = 22  # PID_MAX_LIMIT


class Hint(NamedTuple):
    pid: int
    fd: int


class _Scan(NamedTuple):
    """The last search of every descriptor in /proc."""

    folder: tuple[int, int]  # the inode in which holders announced themselves then
    targets: frozenset[str]  # of the memfds that it saw
    good_until: float


_last_scan = _Scan((0, 0), frozenset(), 0.0)


def create(identity: Identity) -> int:
    fd = libc.memfd_create(f"onecopy:{identity.stem}")
    try:
        folder.enter(fd)
        header.initialize(fd, identity)
    except BaseException:
        os.close(fd)
        raise
    return fd


def announce(folder_fd: int, identity: Identity, memfd: int) -> int:
    """Return a descriptor that says "this process holds the segment" until it is closed."""
    fd = locks.reopen(folder_fd, os.O_RDONLY)
    locks.hold_shared(fd, _first_byte(identity.stem) + os.getpid(), 1 + memfd)
    if identity.lacks_some_probes:  # Those who have them all would look for another name.
        locks.hold_shared(fd, _first_byte(identity.key))
    if identity.call:
        locks.hold_shared(fd, _bytes_of_calls(identity)[1])
    return fd


def has_equal(folder_fd: int, identity: Identity) -> bool:
    """Tell whether another call holds a memfd with what `identity` describes."""
    first, own, end = _bytes_of_calls(identity)
    return any(locks.held_range(folder_fd, a, b - a) for a, b in [(first, own), (own + 1, end)] if a < b)


def _bytes_of_calls(identity: Identity) -> tuple[int, int, int]:
    """Equal calls hold a byte each of one range. Return its start, this call's byte and its end."""
    first, length = _first_byte(replace(identity, call="any").stem), 1 << _PID_BITS
    return first, first + xxh3_64_intdigest(identity.call.encode()) % length, first + length


def announced(folder_fd: int, identity: Identity) -> Hint | None:
    held = locks.held_range(folder_fd, _first_byte(identity.stem), 1 << _PID_BITS)
    return None if held is None else Hint(held[0] % (1 << _PID_BITS), held[1] - 1)


def find(folder_fd: int, identity: Identity, hint: Hint | None) -> int | None:
    """Open a memfd that matches."""
    prefix = MEMFD_PREFIX + identity.key
    for link, target in _candidates(folder_fd, identity, hint):
        if target.startswith(prefix) and (fd := open_link(link, target)) is not None:
            with suppress(StorageError):  # Half made, given up, or made by another release.
                # It is read again, since its last user may have left before this one had entered.
                if _matches(fd, link, identity) and folder.enter(fd) and _matches(fd, link, identity):
                    return fd
            os.close(fd)
    return None


def _matches(fd: int, link: str, identity: Identity) -> bool:
    return header.read_identity(fd, link).matches(identity)


def leave(announcement: int, fd: int) -> None:
    """Close a holder's two descriptors."""
    os.close(announcement)
    folder.leave(fd, None)


def _candidates(folder_fd: int, identity: Identity, hint: Hint | None) -> Iterator[tuple[str, str]]:
    """Yield the links where the memfd may be, and their targets: the likeliest first."""
    global _last_scan
    if hint is not None:
        yield from _links([hint.pid], hint.fd)
        yield from _links(own_pids(), hint.fd)  # A forked child has the lock and the number of its parent.
    # A holder is announced under another name if probes have failed, and not at all if the folder has
    # been deleted since. Otherwise a recent scan will do, which keeps opening many caches linear.
    status, started = os.fstat(folder_fd), time.monotonic()
    if (
        hint is not None
        or identity.lacks_some_probes
        or locks.held_byte(folder_fd, _first_byte(identity.key)) is not None
        or (status.st_dev, status.st_ino) != _last_scan.folder
        or started > _last_scan.good_until
        or f"{MEMFD_PREFIX}{identity.stem} (deleted)" in _last_scan.targets
    ):
        found = [pair for pid in own_pids() for pair in open_files(pid) if pair[1].startswith(MEMFD_PREFIX)]
        good_until = started + max(1.0, 200 * (time.monotonic() - started))
        _last_scan = _Scan((status.st_dev, status.st_ino), frozenset(pair[1] for pair in found), good_until)
        yield from found


def _links(pids: Iterable[int], fd: int) -> Iterator[tuple[str, str]]:
    for pid in pids:
        with suppress(OSError):
            yield (link := f"/proc/{pid}/fd/{fd}"), os.readlink(link)


def open_link(link: str, target: str) -> int | None:
    """Open another process's descriptor, if it still names `target` and the file is ours."""
    try:
        handle = locks.pin(link)  # The number may name a device or a pipe by now, which must not be opened.
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    with libc.closing_fd(handle):
        ours = os.readlink(f"/proc/self/fd/{handle}") == target and os.fstat(handle).st_uid == os.geteuid()
        return locks.reopen(handle) if ours else None


def _first_byte(name: str) -> int:
    return xxh3_64_intdigest(name.encode()) >> (_PID_BITS + 2) << _PID_BITS
