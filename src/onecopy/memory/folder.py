"""A user's private folder of segment files.

1. The folder and its files belong to the user alone. Anything else is refused, since records hold pickles.
2. `STEM.kept` stays until it is removed. `STEM.live` is removed by its last user or, after a kill, by
   the next process that opens any segment here.
3. Every user of a file holds a shared lock on its byte 0. Whoever removes an unused file holds that
   byte exclusively, so an opener checks that the file still has a name once it has its own lock.
4. Finding and creating happen behind the gate, a lock on the folder itself.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onecopy.errors import StorageError, warn
from onecopy.memory import header, locks
from onecopy.memory.header import DamagedError, Identity
from onecopy.memory.mounts import mount_of

KEPT, LIVE = ".kept", ".live"
_USERS_BYTE = 0


def default_directory() -> str:
    # Not TMPDIR or XDG_RUNTIME_DIR: ranks must agree, and schedulers set those per job or not at all.
    return "/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp"


def folder_path(directory: str | None) -> str:
    return os.path.join(directory or default_directory(), f"onecopy-{_outer_uid()}")


def _outer_uid() -> int:
    """Return the user's id outside a user namespace, where everyone may be root inside."""
    uid = os.geteuid()
    with suppress(FileNotFoundError), open("/proc/self/uid_map") as lines:
        for inside, outside, count in (map(int, line.split()) for line in lines):
            if inside <= uid < inside + count:
                return outside + uid - inside
    return uid


def in_use(fd: int) -> bool:
    return locks.held_byte(fd, _USERS_BYTE) is not None


class Folder:
    def __init__(self, directory: str | None) -> None:
        self.path = folder_path(directory)
        # A path below the directory, since only a look inside makes the automounter mount it.
        if directory is not None and (mount := mount_of(self.path)).on_network:
            raise StorageError(
                f"{directory!r} is on a network file system ({mount.kind}), where mappings of one file "
                "do not stay coherent. Choose a directory on a local disk, or in /dev/shm."
            )
        with self.explaining():
            _make_private(self.path)
            self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(self.fd)
                if status.st_uid != os.geteuid():
                    raise OSError(errno.EPERM, "it belongs to another user")
                if status.st_mode & 0o077:
                    os.fchmod(self.fd, 0o700)
            except OSError:
                self.close()
                raise

    def close(self) -> None:
        os.close(self.fd)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the system's errors into ones that name the way out."""
        try:
            yield
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise StorageError(
                    "cannot open another cache: this process has too many open files, and each cache takes "
                    "three. Raise the limit (ulimit -n), or close the caches that are no longer used."
                ) from error
            raise StorageError(
                f"cannot keep caches in {self.path!r}: {error.strerror}. "
                "Set ONECOPY_DIR, or pass directory=, to a folder of your own that has room."
            ) from error

    def gate(self) -> locks.FileLock:
        return locks.FileLock(lambda: locks.reopen(self.fd, os.O_RDONLY))

    def names(self, *suffixes: str) -> list[str]:
        return sorted(name for name in os.listdir(self.fd) if name.endswith(suffixes))

    def open_file(self, name: str) -> int:
        """Open a file that is certainly ours. Raises FileNotFoundError if it has gone."""
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.fd)
        try:
            status = os.fstat(handle)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise StorageError(
                    f"{os.path.join(self.path, name)!r} is a link, or a file that another user owns or may "
                    "write, so it is not opened as a cache. Remove it, or choose another directory."
                )
            return locks.reopen(handle)
        finally:
            os.close(handle)

    def sweep(self) -> None:
        """Remove the files that are neither kept nor in use."""
        for name in self.names(LIVE):
            self.remove(name)

    def find(self, identity: Identity, *, keep: bool) -> int | None:
        """Join the users of a file that matches. Call it behind the gate."""
        self.sweep()
        for name in self.names(KEPT) + self.names(LIVE):
            if name.startswith(identity.key) and (fd := self._join(name, identity)) is not None:
                if keep and name.endswith(LIVE):
                    self._keep(name, identity)
                return fd
        return None

    def create(self, identity: Identity, *, keep: bool) -> int:
        """Make an empty segment file. Call it behind the gate."""
        name = identity.stem + LIVE
        while True:
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
            locks.hold_shared(fd, _USERS_BYTE)
            if os.fstat(fd).st_nlink:
                break
            os.close(fd)
        try:
            if keep:
                self._remove_outdated(identity)  # First, since it may be what fills the directory.
            header.initialize(fd, identity)
            if keep:
                self._keep(name, identity)
        except BaseException:
            os.close(fd)
            self.remove(name)
            raise
        return fd

    def remove(self, name: str, *, force: bool = False) -> bool:
        """Remove a file, unless it is in use. Its users go on reading it if it is forced."""
        try:
            fd = self.open_file(name)
        except (FileNotFoundError, StorageError):
            return False
        try:
            return _unlink(fd, os.path.join(self.path, name), force=force)
        finally:
            os.close(fd)

    def _join(self, name: str, identity: Identity) -> int | None:
        try:
            fd = self.open_file(name)
        except FileNotFoundError:
            return None
        joined = False
        try:
            # The lock comes second: a passer-by's would keep the last user from removing the file.
            if header.read_identity(fd, repr(os.path.join(self.path, name))).matches(identity):
                locks.hold_shared(fd, _USERS_BYTE)
                joined = os.fstat(fd).st_nlink > 0
            if joined and not in_use(fd):
                header.reset_state(fd)
        except DamagedError as error:
            self.remove(name, force=True)
            warn(f"{error}, so {identity.name!r} is cached anew.")
        finally:
            if not joined:
                os.close(fd)
        return fd if joined else None

    def _keep(self, name: str, identity: Identity) -> None:
        self._remove_outdated(identity)
        os.rename(name, name.removesuffix(LIVE) + KEPT, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        os.fsync(self.fd)

    def _remove_outdated(self, identity: Identity) -> None:
        for name in self.names(KEPT):
            with suppress(FileNotFoundError, StorageError):
                fd = self.open_file(name)
                try:
                    outdated = identity.outdates(header.read_identity(fd, name))
                finally:
                    os.close(fd)
                if outdated:
                    self.remove(name)


def leave(fd: int, stem_path: str) -> None:
    """Close a user's descriptor. The last user flushes a kept file, and removes any other."""
    try:
        own = locks.reopen(fd)
    finally:
        os.close(fd)
    try:
        if not in_use(own) and not _unlink(own, stem_path + LIVE, force=False):
            os.fsync(own)
    finally:
        os.close(own)


def _unlink(fd: int, path: str, *, force: bool) -> bool:
    if not force and not locks.try_exclusive(fd, _USERS_BYTE):
        return False
    try:
        if same := os.path.samestat(os.fstat(fd), os.lstat(path)):
            os.unlink(path)
    except FileNotFoundError:
        same = False
    finally:
        locks.unlock(fd, _USERS_BYTE)
    return same


def _make_private(path: str) -> None:
    """Like `os.makedirs`, which gives its mode to the last folder only."""
    if not os.path.lexists(path):
        _make_private(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path, 0o700)
