"""Locks between threads and processes, which the kernel releases when their holder dies.

1. A lock belongs to an open file description. Fork, dup and mmap all share one, so a `FileLock` opens a
   description of its own in each process, never maps it, and a forked child closes the one it inherits.
2. Threads share that description, so a thread lock stands in front of it, made anew after a fork.
3. Classic POSIX locks are never used: closing any other handle of the file drops them.
4. A stopped process keeps its locks, so a waiter goes on without it. What a lock guards must therefore
   stay correct, if less thrifty, when that process resumes in the middle of its work.
"""

import ctypes
import errno
import fcntl
import os
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from onecopy.system.urgent_calls import libc
from onecopy.system.waiting import Waiter

T = TypeVar("T")

# Linux's numbers wherever torch runs. Pythons that were built against old headers lack the names.
_OFD_GETLK, _OFD_SETLK, _O_PATH = 36, 37, 0o10000000
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_UNLOCK_ALL = _FLOCK.pack(fcntl.F_UNLCK, 0, 0, 0, 0)
# While the holder of a byte is stopped, the others agree on the byte this much further on.
_SPARE_BYTE_STEP = 64

_locks: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
# Held across a fork, so that no child inherits a descriptor that is open but not yet on record.
_registry = threading.RLock()


def reopen(fd: int, flags: int = os.O_RDWR) -> int:
    """Open the same file again, with a description of its own. Works for deleted files too."""
    return os.open(f"/proc/self/fd/{fd}", flags)


def pin(path: str, flags: int = 0, *, dir_fd: int | None = None) -> int:
    """Return a descriptor that holds on to a file without opening it, for `fstat` and `reopen`."""
    return os.open(path, _O_PATH | flags, dir_fd=dir_fd)


def hold_shared(fd: int, start: int, length: int = 1) -> bool:
    """Mark bytes until the last copy of `fd`, in any process, is closed. Fails if one is held exclusively."""
    return _try_lock(fd, fcntl.F_RDLCK, start, length)


def try_exclusive(fd: int, byte: int) -> bool:
    return _try_lock(fd, fcntl.F_WRLCK, byte)


def unlock(fd: int, start: int, length: int = 1) -> None:
    fcntl.fcntl(fd, _OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, start, length, 0))


def held_range(fd: int, start: int, length: int) -> tuple[int, int] | None:
    """Return the start and length of any one lock that another description holds in a range.

    A length of 0 reaches to the file's end. It keeps the GIL.
    """
    answer = ctypes.create_string_buffer(_FLOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
    if libc.fcntl(fd, _OFD_GETLK, answer):
        raise OSError(errno.ENOLCK, "cannot look at the locks of a file")
    kind, _, start, length, _ = _FLOCK.unpack_from(answer)
    return None if kind == fcntl.F_UNLCK else (start, length)


def held_ranges(fd: int, start: int, end: int) -> list[tuple[int, int]]:
    """Return starts and lengths of locks that cover all that other descriptions hold in a range, in order."""
    ranges, found = [(start, end)], []
    while ranges:  # The kernel tells of one lock at a time, in no order.
        start, end = ranges.pop()
        if start < end and (held := held_range(fd, start, end - start)) and held[1]:
            found.append(held)
            ranges += [(start, held[0]), (sum(held), end)]
    return sorted(found)


def held_byte(fd: int, byte: int) -> int | None:
    """Return where the lock begins that another description holds on a byte, if there is one."""
    held = held_range(fd, byte, 1)
    return None if held is None else held[0]


def _try_lock(fd: int, kind: int, start: int, length: int = 1) -> bool:
    try:
        fcntl.fcntl(fd, _OFD_SETLK, _FLOCK.pack(kind, 0, start, length, 0))
    except BlockingIOError:
        return False
    return True


def call_if_free(fd: int, byte: int, function: Callable[[int], None]) -> None:
    """Lock a byte unless another has, and call a function with the lock's descriptor. It keeps the GIL."""
    with _registry:  # No child may inherit the lock.
        if (own := libc.open(b"/proc/self/fd/%d" % fd, os.O_RDWR | os.O_CLOEXEC)) >= 0:
            try:
                if not libc.fcntl(own, _OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0)):
                    function(own)
            finally:
                libc.fcntl(own, _OFD_SETLK, _UNLOCK_ALL)
                libc.close(own)


class FileLock:
    """A lock on one byte of a file or, with no byte, on a directory. Exclusive unless `shared`.

    One thread holds it for a while with `acquire` and `close`. Threads that share it use `call`.
    `name` says in warnings what it guards.
    """

    def __init__(
        self, opener: Callable[[], int], byte: int | None = None, *, shared: bool = False, name: str = ""
    ) -> None:
        self._fd = -1
        self._opener = opener
        self._byte = byte
        self._kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        self._name = name
        self.threads = threading.RLock()
        with _registry:
            _locks.add(self)

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a quick function under the lock of a byte. It excludes every holder that is not stopped."""
        # Only C code releases here. Ctrl-C can strike on entering any Python function, an `__exit__`
        # included, and would leave every process that uses the file waiting for this one.
        # Nor is `with` safe: in Python 3.14 it can strike between taking a lock and entering the block.
        try:
            self.threads.acquire()
            fd, byte = self.descriptor(), self._byte or 0
            try:
                while not _try_lock(fd, self._kind, byte) and not self._wait(byte, brief=True):
                    byte += _SPARE_BYTE_STEP
                return function(*arguments)
            finally:
                fcntl.fcntl(fd, _OFD_SETLK, _UNLOCK_ALL)
        finally:
            try:  # noqa: SIM105
                self.threads.release()
            except RuntimeError:  # It struck while this thread was still waiting.
                pass

    def acquire(self, *, wait: bool = True, brief: bool = False) -> bool:
        """Take the lock. Returns False if its holder is stopped or, without `wait`, if it has a holder.

        `brief` says that nobody holds it for long, so that a holder which cannot be seen counts as stopped
        after a while.
        """
        acquired = False
        try:
            acquired = self._try(self._byte) or (wait and self._wait(self._byte, brief=brief))
        finally:
            if not acquired:
                self.close()
        return acquired

    def close(self) -> None:
        """Release the lock and give up the descriptor, once no thread of this process is in `call`."""
        with self.threads:
            try:  # Closing alone would wait for a child that has just been forked to close its copy.
                if self._fd >= 0 and self._byte is None:
                    fcntl.flock(self._fd, fcntl.LOCK_UN)
                elif self._fd >= 0:
                    fcntl.fcntl(self._fd, _OFD_SETLK, _UNLOCK_ALL)
            finally:
                self._drop_descriptor()

    def descriptor(self) -> int:
        """Return this process's own descriptor of the file."""
        if self._fd < 0:
            with _registry:
                self._fd = self._opener()
        return self._fd

    def _try(self, byte: int | None) -> bool:
        if byte is not None:
            return _try_lock(self.descriptor(), self._kind, byte)
        try:
            fcntl.flock(self.descriptor(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _wait(self, byte: int | None, *, brief: bool) -> bool:
        # By polling, since the kernel's own wait has no time limit.
        for seconds in Waiter(self.descriptor(), byte, self._name, brief=brief).pauses():
            time.sleep(seconds)
            if self._try(byte):
                return True
        return False

    def _drop_descriptor(self) -> None:
        with _registry:
            fd, self._fd = self._fd, -1
            if fd >= 0:
                os.close(fd)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._fd >= 0 and not finalizing():  # By then this module's globals may be gone.
            self._drop_descriptor()


def _after_fork_in_child() -> None:
    for lock in _locks:
        lock.threads = threading.RLock()
        lock._drop_descriptor()


# The lock's own methods: Ctrl-C during a fork would end a Python function before it had released anything.
os.register_at_fork(
    before=_registry.acquire, after_in_parent=_registry.release, after_in_child=_registry.release
)
os.register_at_fork(after_in_child=_after_fork_in_child)
