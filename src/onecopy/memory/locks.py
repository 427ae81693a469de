"""Locks between threads and processes, which the kernel releases when their holder dies.

1. A lock belongs to an open file description. Fork, dup and mmap all share one, so a `FileLock` opens a
   description of its own in each process, never maps it, and a forked child closes the one it inherits.
2. Threads share that description, so a thread lock stands in front of it, made anew after a fork.
3. Classic POSIX locks are never used: closing any other handle of the file drops them.
"""

import fcntl
import os
import struct
import sys
import threading
import weakref
from collections.abc import Callable

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid

_locks: "weakref.WeakSet[FileLock]" = weakref.WeakSet()
# Held across a fork, so that no child inherits a descriptor that is open but not yet on record.
_registry = threading.RLock()


def reopen(fd: int, flags: int = os.O_RDWR) -> int:
    """Open the same file again, with a description of its own. Works for deleted files too."""
    return os.open(f"/proc/self/fd/{fd}", flags)


def hold_shared(fd: int, byte: int) -> None:
    """Mark a byte until the last copy of `fd`, in any process, is closed."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, _FLOCK.pack(fcntl.F_RDLCK, 0, byte, 1, 0))


def try_exclusive(fd: int, byte: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, byte, 1, 0))
    except BlockingIOError:
        return False
    return True


def unlock(fd: int, byte: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, byte, 1, 0))


def held_byte(fd: int, start: int, length: int = 1) -> int | None:
    """Return a byte in the range that another description has locked, if there is one."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, start, length, 0))
    kind, _, byte, _, _ = _FLOCK.unpack(answer)
    return None if kind == fcntl.F_UNLCK else int(byte)


class FileLock:
    """A lock on one byte of a file or, with no byte, on a directory. Exclusive unless `shared`."""

    def __init__(self, opener: Callable[[], int], byte: int | None = None, *, shared: bool = False) -> None:
        self._kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        self._opener = opener
        self._byte = byte
        self._fd = -1
        self._threads = threading.Lock()
        with _registry:
            _locks.add(self)

    def acquire(self, *, wait: bool = True) -> bool:
        if not self._threads.acquire(wait):
            return False
        try:
            if self._fd < 0:
                with _registry:
                    self._fd = self._opener()
            if self._byte is None:
                fcntl.flock(self._fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            else:
                command = fcntl.F_OFD_SETLKW if wait else fcntl.F_OFD_SETLK
                fcntl.fcntl(self._fd, command, _FLOCK.pack(self._kind, 0, self._byte, 1, 0))
        except BaseException as error:
            self.release()
            if isinstance(error, BlockingIOError):
                return False
            raise
        return True

    def release(self) -> None:
        try:
            if self._fd >= 0 and self._byte is None:
                fcntl.flock(self._fd, fcntl.LOCK_UN)
            elif self._fd >= 0 and self._byte is not None:
                unlock(self._fd, self._byte)
        finally:
            if self._threads.locked():  # Not so in a child that was forked inside the lock.
                self._threads.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def close(self) -> None:
        """Give up the descriptor, once no thread of this process holds the lock."""
        with self._threads:
            self._drop_descriptor()

    def _drop_descriptor(self) -> None:
        with _registry:
            fd, self._fd = self._fd, -1
            if fd >= 0:
                os.close(fd)

    def __del__(self, finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._fd >= 0 and not finalizing():  # By then this module's globals may be gone.
            self._drop_descriptor()


def _after_fork_in_child() -> None:
    global _registry
    _registry = threading.RLock()
    for lock in _locks:
        lock._threads = threading.Lock()
        lock._drop_descriptor()


os.register_at_fork(
    before=lambda: _registry.acquire(),
    after_in_parent=lambda: _registry.release(),
    after_in_child=_after_fork_in_child,
)
