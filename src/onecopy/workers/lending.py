"""Buffers that a process lends to its parent with no channel between them, and gets back from the kernel.

A buffer is a memfd. The parent opens it through /proc, locks it, and writes a receipt behind its last byte.

1. The lock belongs to the open file, so it lasts while any descriptor or mapping of that does: in the parent,
   in its forks, and in whichever process it was passed to.
2. The lender uses a buffer again only when it has a receipt, no lock, and no view in the lender itself.
3. The lender keeps a buffer open until it has a receipt. The parent keeps nothing but what it was given.
"""

from __future__ import annotations

import fcntl
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from onecopy.memory.libc import MappedFile, closing_fd, is_dumpable, map_file, memfd_create
from onecopy.memory.pages import fill_with_huge_pages
from onecopy.system.recycling import Bytes, Lease, Recycler

_DYING_SECONDS = 2.0


class Loan(NamedTuple):
    """What the parent needs to find a buffer."""

    pid: int
    fd: int
    inode: int
    receipt_at: int
    nbytes: int

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Give a descriptor. The bytes stay as they are while a copy or a mapping of it is left."""
        try:
            fd = os.open(f"/proc/{self.pid}/fd/{self.fd}", os.O_RDWR)
        except (FileNotFoundError, PermissionError, ProcessLookupError):
            # A killed worker's files go before its parent is told. That news makes the better error.
            time.sleep(_DYING_SECONDS)
            raise
        with closing_fd(fd):
            if os.fstat(fd).st_ino != self.inode:
                raise ProcessLookupError(f"worker {self.pid} has ended before its batch was read")
            fcntl.flock(fd, fcntl.LOCK_SH)
            os.pwrite(fd, b"\1", self.receipt_at)
            yield fd


class NoBuffer(Exception):
    """One more buffer would take descriptors or memory that the process cannot spare."""


class Lender:
    """Hands out buffers and lends them, for one thread.

    Raises:
        OSError: This system cannot lend, for instance because /proc hides the process from its parent.
    """

    def __init__(self, results_at_once: int) -> None:
        self._recycler = Recycler(self._allocate)
        self._results_at_once = results_at_once
        self._most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self._taken: dict[int, Lease] = {}  # for the result that is being made, by address
        self._lent: list[tuple[Lease, Loan]] = []
        self._result_bytes = 0
        self._try_out()

    def take(self, nbytes: int) -> Bytes:
        """Return memory that `lend` need not copy."""
        if not self._result_bytes:
            self._take_back()
        self._result_bytes += nbytes
        wanted = self._results_at_once * _with_room(self._result_bytes)
        self._recycler.limit_bytes = max(self._recycler.limit_bytes, wanted)
        lease = self._recycler.take(nbytes)
        self._taken[lease.memory.ctypes.data] = lease
        return np.asarray(lease)

    def lend(self, data: Bytes) -> Loan:
        if data.ctypes.data not in self._taken:
            data, original = self.take(len(data)), data
            data[:] = original
        lease = self._taken.pop(data.ctypes.data)
        fd, end = lease.memory.base.owner.fileno(), len(lease.memory)  # type: ignore[union-attr]
        os.pwrite(fd, b"\0", end)
        loan = Loan(os.getpid(), fd, os.fstat(fd).st_ino, end, len(data))
        self._lent.append((lease, loan))
        return loan

    def finish(self) -> int:
        """End a result, and return how many bytes it took."""
        nbytes, self._taken, self._result_bytes = self._result_bytes, {}, 0
        return nbytes

    def drop_idle(self) -> None:
        self._take_back()
        self._recycler.drop_idle()

    def _take_back(self) -> None:
        reusable = self._recycler.addresses()
        self._lent = [
            (lease, loan)
            for lease, loan in self._lent
            if os.pread(loan.fd, 1, loan.receipt_at) == b"\0"
            or (lease.memory.ctypes.data in reusable and _is_locked(loan.fd))
        ]

    def _allocate(self, nbytes: int) -> Bytes:
        room = _with_room(nbytes)
        try:
            file = MappedFile(memfd_create("batch"), "r+")
            if file.fileno() > self._most_files and len(self._recycler.addresses()) > self._results_at_once:
                raise NoBuffer
            file.truncate(room + 1)
            fill_with_huge_pages(file.fileno(), nbytes)
            return map_file(file.fileno(), 0, room, "write", owner=file)
        except OSError as error:
            raise NoBuffer from error

    def _try_out(self) -> None:
        if not is_dumpable():
            raise PermissionError("/proc hides the files of a worker that has changed its user")
        os.readlink(f"/proc/{os.getppid()}/exe")  # This takes the same right as the parent needs.
        with closing_fd(memfd_create("batch")) as own:
            with Loan(os.getpid(), own, os.fstat(own).st_ino, 0, 1).opened() as fd:
                _mapping = map_file(fd, 0, 1, "private")
            if not _is_locked(own):
                raise OSError("a mapping does not keep its file's lock")


def _with_room(nbytes: int) -> int:
    """A slightly larger result then fits too. Pages cost nothing until they are written."""
    return nbytes + nbytes // 8


def _is_locked(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(fd, fcntl.LOCK_UN)
    return False
