"""One cache's memory: a descriptor that any process of the user on this machine can open.

1. A segment is a memfd or, for `keep` and `directory`, a regular file. See docs/format.md for its layout.
2. It is found or created behind the folder's gate, so processes that start together end with one.
3. The main descriptor carries the "in use" lock. It is inherited and passed on, and never mapped,
   so the lock lasts exactly as long as some process has the segment open.
"""

from __future__ import annotations

import errno
import os
import resource
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import AuthenticationError, context, reduction, util
from typing import Protocol

from onecopy.errors import StorageError
from onecopy.memory import budget
from onecopy.memory.libc import Access, Buffer, Bytes, closing_fd, map_file
from onecopy.memory.segments import discovery, folder, header, pins
from onecopy.memory.segments.folder import Folder, open_folder
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.sizes import format_size
from onecopy.system import locks
from onecopy.system.mounts import mount_of
from onecopy.system.processes import anyone_is_exiting

# Bytes of the file that serve as locks. Byte 0 is the folder's.
WRITE_BYTE, BUILD_BYTE, REPORT_BYTE, WORKING_BYTE, READERS_BYTE, DROP_BYTE = 1, 2, 3, 4, 5, 6

_PATIENCE_SECONDS = 2.0
_EXIT_SECONDS = 30.0  # A process may also be stuck in its exit for good, in a driver.
_MOST_PASSED_DESCRIPTORS = 200  # The forkserver refuses more than 252.
_LARGE_INDEX_BYTES = 1 << 24
_IOV_MAX = 1024
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT, errno.ENOMEM)

_open_files: weakref.WeakSet[Segment] = weakref.WeakSet()
_used_directories: set[str | None] = set()


class _PassedDescriptor(Protocol):
    def detach(self) -> int: ...


class Segment:
    """A handle of one segment. `close` ends this handle alone."""

    def __init__(self, fd: int, placement: Placement) -> None:
        """Take over `fd`. Use `open` or `find`."""
        self.fd = fd
        self.placement = placement
        try:
            _allow_more_descriptors(fd)
            link = os.readlink(f"/proc/self/fd/{fd}")
            self.is_file = not link.startswith(discovery.MEMFD_PREFIX)
            self.identity = header.read_identity(fd, link)
            self.in_ram = not self.is_file or mount_of(link).in_ram
            if not self.is_file:
                with open_folder(None) as home:
                    announcement = discovery.announce(home.fd, self.identity, fd)
        except BaseException:
            os.close(fd)
            raise
        self._release: weakref.finalize[..., Segment]
        if self.is_file:
            # Not the identity's stem: a file that has adopted evidence keeps its old name.
            self._stem_path = os.path.splitext(link)[0]
            self._release = weakref.finalize(self, folder.leave, fd, self._stem_path)
            _open_files.add(self)
            _used_directories.add(placement.directory)
        else:
            self._release = weakref.finalize(self, discovery.leave, announcement, fd)
        self._release.atexit = False

    @classmethod
    def open(cls, identity: Identity, placement: Placement, *, or_in_ram: bool = False) -> Segment:
        """Find the machine's segment for `identity`, or create it.

        With `or_in_ram`, one that need not be kept becomes a memfd if its directory is full.
        """
        if or_in_ram and not placement.keep and _is_full(placement.directory, identity.body_offset):
            return cls.find(identity, placement) or cls.open(identity, replace(placement, directory=None))
        segment = cls._locate(identity, placement, create=True)
        assert segment is not None
        return segment

    @classmethod
    def find(cls, identity: Identity, placement: Placement) -> Segment | None:
        return cls._locate(identity, placement, create=False)

    @classmethod
    def find_kept(cls, identity: Identity, placement: Placement) -> Segment | None:
        with open_folder(placement.directory) as home, home.gate():
            fd = home.find(identity, keep=False, only_kept=True)
            return None if fd is None else cls(fd, placement)

    @staticmethod
    def has_equal(identity: Identity, placement: Placement) -> bool:
        """Tell whether another call, of any job, holds what `identity` describes."""
        with open_folder(placement.directory) as home:
            return home.has_equal(identity) if placement.directory else discovery.has_equal(home.fd, identity)

    @classmethod
    def _locate(cls, identity: Identity, placement: Placement, *, create: bool) -> Segment | None:
        as_file = placement.keep or placement.directory is not None
        started, last_try = time.monotonic(), False
        while True:
            with open_folder(placement.directory) as home, home.gate():
                fd, holder = home.find(identity, keep=placement.keep), None
                if fd is None and not as_file:
                    holder = discovery.announced(home.fd, identity)
                    fd = discovery.find(home.fd, identity, holder)
                if fd is None and holder is None and create:
                    _check_room_for_index(identity, home, as_file)
                    fd = home.create(identity, keep=placement.keep) if as_file else discovery.create(identity)
                if fd is not None:
                    return cls(fd, placement)
            if holder is None:
                return None
            waited = time.monotonic() - started
            if waited > _EXIT_SECONDS or last_try:
                raise StorageError(
                    f"another process holds the cache {identity.name!r}, but this one cannot see it: they "
                    "are in separate containers or namespaces.",
                    remedy="Set ONECOPY_DIR in both to a folder that they share, such as /dev/shm.",
                )
            last_try = waited > _PATIENCE_SECONDS and not anyone_is_exiting()
            time.sleep(0.02)

    def duplicate(self) -> Segment:
        return Segment(os.dup(self.descriptor()), self.placement)

    def close(self) -> None:
        self.fd = -1
        if pending := self._release.detach():  # Calling it would do nothing once the exit has begun.
            _, release, arguments, _ = pending
            release(*arguments)

    def discard(self) -> None:
        """Close, and remove a kept file too, unless others use it."""
        self.close()
        if self.is_file:
            with open_folder(self.placement.directory) as home:
                home.remove(os.path.basename(self._stem_path) + folder.KEPT)

    def descriptor(self) -> int:
        if self.fd < 0:
            raise StorageError(
                f"the cache {self.identity.name!r} is closed.", remedy="Construct it again to use it."
            )
        return self.fd

    def lock(self, byte: int, *, shared: bool = False) -> locks.FileLock:
        # Weakly, so that the lock does not keep its segment open.
        segment, flags = weakref.proxy(self), os.O_RDWR | os.O_APPEND
        name = f"the cache {self.identity.name!r}"
        return locks.FileLock(
            lambda: locks.reopen(segment.descriptor(), flags), byte, shared=shared, name=name
        )

    def map(self, offset: int, length: int, access: Access, *, owner: object = None) -> Bytes:
        with closing_fd(locks.reopen(self.descriptor())) as fd:
            return map_file(fd, offset, length, access, owner=owner)

    def map_front(self) -> tuple[memoryview, memoryview]:
        """Return the state words and the slots. A store to either is one aligned 8-byte write."""
        front = self.map(0, self.identity.body_offset, "write").data.cast("Q")
        first_slot = header.HEADER_BYTES // 8
        return front[header.STATE_OFFSET // 8 :], front[first_slot : first_slot + self.identity.slots]

    @property
    def path(self) -> str:
        """The name that a file has now."""
        return os.readlink(f"/proc/self/fd/{self.descriptor()}")

    def inode(self) -> tuple[int, int]:
        """Return what tells this segment from every other on the machine."""
        status = os.fstat(self.descriptor())
        return status.st_dev, status.st_ino

    def size(self) -> int:
        return os.fstat(self.descriptor()).st_size

    def spare_bytes(self, reserve_share: float) -> int:
        return budget.spare_bytes(self.descriptor(), in_ram=self.in_ram, reserve_share=reserve_share)

    def write(self, parts: Sequence[Buffer], offset: int) -> bool:
        """Write flat buffers one after another. Returns False if there is no room."""
        return self._write(self.descriptor(), parts, offset) == sum(map(len, parts))

    def append(self, fd: int, parts: Sequence[Buffer]) -> int:
        """Write flat buffers through a lock's descriptor. Returns the bytes for which there was room."""
        return self._write(fd, parts, None)

    def _write(self, fd: int, parts: Sequence[Buffer], offset: int | None) -> int:
        rest, written = [part for part in parts if len(part)], 0
        try:
            while rest:
                some: list[bytes] = rest[:_IOV_MAX]  # type: ignore[assignment]
                count = os.writev(fd, some) if offset is None else os.pwritev(fd, some, offset + written)
                written += count
                done = 0
                while done < len(rest) and count >= len(rest[done]):
                    count -= len(rest[done])
                    done += 1
                rest = rest[done:]
                if rest:
                    rest[0] = memoryview(rest[0])[count:]  # type: ignore[arg-type]
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise StorageError(
                    f"cannot write to the cache {self.identity.name!r}: {error.strerror}.",
                    remedy="Check its disk, or choose another directory.",
                ) from error
        return written

    def punch(self, offset: int, length: int) -> None:
        """Give back the room of a range that nobody will read again."""
        pins.punch_unpinned(self.descriptor(), offset, offset + length)

    def __reduce__(self) -> tuple[Callable[..., Segment], tuple[object, ...]]:
        return Segment.open, (self.identity, self.placement)


def _check_room_for_index(identity: Identity, home: Folder, as_file: bool) -> None:
    needed = identity.body_offset
    in_ram = not as_file or mount_of(home.path).in_ram
    if needed > _LARGE_INDEX_BYTES and in_ram and needed > (spare := budget.spare_ram_bytes(0.25)):
        raise StorageError(
            f"the index of {identity.name!r} ({identity.slots:,} samples) takes {format_size(needed)}, and "
            f"only {format_size(max(spare, 0))} of RAM is spare.",
            remedy="Pass directory= to hold it on a local disk.",
        )


def _is_full(directory: str | None, needed: int) -> bool:
    if directory is None:
        return False
    with open_folder(directory) as home:
        # Caches stop at half of the reserve or sooner, so they alone never bring this about.
        return (
            budget.spare_disk_bytes(home.fd, in_ram=mount_of(home.path).in_ram, reserve_share=0.25) < needed
        )


def _allow_more_descriptors(newest_fd: int) -> None:
    """Raise the soft limit on open files once half is used, since a job may hold thousands of caches."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * newest_fd and soft != hard:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * soft, hard), hard))


def _leave_files() -> None:
    """Close what is open, and remove the files whose last users were workers that have been ended."""
    for segment in list(_open_files):
        segment.close()
    for directory in list(_used_directories):
        if os.path.isdir(folder.folder_path(directory)):
            with suppress(StorageError), open_folder(directory) as home:
                home.sweep(always=True)


def _at_exit(function: Callable[[], None]) -> None:
    # Unlike atexit, this runs after multiprocessing has ended its children, and in those children too.
    util.Finalize(None, function, exitpriority=-1)


def _send(segment: Segment) -> tuple[Callable[..., Segment], tuple[object, ...]]:
    """Pass the descriptor along, since the sender may drop the segment before the receiver looks for it."""
    fd = segment.descriptor()
    if len(getattr(context.get_spawning_popen(), "_fds", ())) > _MOST_PASSED_DESCRIPTORS:
        return segment.__reduce__()
    return _receive, (reduction.DupFd(fd), segment.identity, segment.placement)


def _receive(passed: _PassedDescriptor, identity: Identity, placement: Placement) -> Segment:
    with suppress(OSError, EOFError, AuthenticationError):  # The sender of a queued message has ended.
        fd = passed.detach()
        os.set_inheritable(fd, False)
        return Segment(fd, placement)
    return Segment.open(identity, placement)


reduction.ForkingPickler.register(Segment, _send)
_at_exit(_leave_files)
util.register_after_fork(_leave_files, _at_exit)
