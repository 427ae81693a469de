"""Finding a memfd that an unrelated process holds, through /proc.

Each holder locks one byte of the user's folder: the high bits of its offset come from the segment's
name, and the low bits are the holder's PID. That lock is both a hint of where to look, and proof that
the segment exists where /proc cannot show it. The kernel drops it with its holder, so no file is left.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_intdigest

from onecopy.errors import StorageError
from onecopy.memory import header, libc, locks
from onecopy.memory.header import Identity

MEMFD_PREFIX = "/memfd:onecopy:"
_PID_BITS = 22  # PID_MAX_LIMIT
_PF_EXITING = 0x4


def create(identity: Identity) -> int:
    fd = libc.memfd_create(f"onecopy:{identity.stem}")
    try:
        header.initialize(fd, identity)
    except BaseException:
        os.close(fd)
        raise
    return fd


def announce(folder_fd: int, identity: Identity) -> int:
    """Return a descriptor that says "this process holds the segment" until it is closed."""
    fd = locks.reopen(folder_fd, os.O_RDONLY)
    locks.hold_shared(fd, _first_byte(identity) + os.getpid())
    return fd


def announced_pid(folder_fd: int, identity: Identity) -> int | None:
    byte = locks.held_byte(folder_fd, _first_byte(identity), 1 << _PID_BITS)
    return None if byte is None else byte % (1 << _PID_BITS)


def find(identity: Identity, hint: int | None) -> int | None:
    """Open a memfd that matches. Searches even with no hint, since the folder may have been deleted."""
    prefix = MEMFD_PREFIX + identity.key
    for pid in _hinted_first(hint):
        for link, target in open_files(pid):
            if target.startswith(prefix) and (fd := open_link(link, target)) is not None:
                with suppress(StorageError):  # Half made, or made by another release.
                    if header.read_identity(fd, link).matches(identity):
                        return fd
                os.close(fd)
    return None


def own_pids() -> Iterator[int]:
    uid = os.geteuid()
    for name in os.listdir("/proc"):
        with suppress(OSError):
            if name.isdigit() and os.stat(f"/proc/{name}").st_uid == uid:
                yield int(name)


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor's link and its target. A process that has gone or is hidden has none."""
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            try:
                target = os.readlink(link)
            except FileNotFoundError:
                continue
            yield link, target


def open_link(link: str, target: str) -> int | None:
    """Open another process's descriptor, if it still names `target` and the file is ours."""
    try:
        # The number may name a device or a pipe by now. O_PATH pins the file without opening it.
        handle = os.open(link, os.O_PATH)
    except (FileNotFoundError, PermissionError, ProcessLookupError):
        return None
    try:
        ours = os.readlink(f"/proc/self/fd/{handle}") == target and os.fstat(handle).st_uid == os.geteuid()
        return locks.reopen(handle) if ours else None
    finally:
        os.close(handle)


def anyone_is_exiting() -> bool:
    """Tell whether a process is still giving back its memory, which for a large cache takes a while.

    It holds its locks meanwhile, but shows no descriptors. It need not be the process that a lock names,
    since children inherit the lock, and the thread at work need not be its first.
    """
    for pid in own_pids():
        with suppress(OSError):
            for task in os.listdir(f"/proc/{pid}/task"):
                fields = Path(f"/proc/{pid}/task/{task}/stat").read_bytes().rpartition(b")")[2].split()
                if fields[0] != b"Z" and int(fields[6]) & _PF_EXITING:
                    return True
    return False


def _hinted_first(hint: int | None) -> Iterator[int]:
    if hint is not None:
        yield hint
    yield from own_pids()


def _first_byte(identity: Identity) -> int:
    return xxh3_64_intdigest(identity.stem.encode()) >> (_PID_BITS + 2) << _PID_BITS
