"""A user's private folder of segment files.

1. The folder and its files belong to the user alone. Anything else is refused, since records hold pickles.
2. `STEM.kept` stays until it is removed. `STEM.live` is removed by its last user or, after a kill, by
   the next process that opens any segment here.
3. Every user of a file holds a shared lock on its byte 0. Whoever removes an unused file holds that
   byte exclusively, so an opener checks that the file still has a name once it has its own lock.
4. Finding and creating happen behind the gate, a lock on the folder itself. Without the gate, two
   processes would at worst end with a cache each.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from onecopy.errors import StorageError, warn
from onecopy.memory.libc import closing_fd
from onecopy.memory.segments import header, pins
from onecopy.memory.segments.header import DamagedError, Identity
from onecopy.system import locks
from onecopy.system.mounts import mount_of

KEPT, LIVE = ".kept", ".live"
_USERS_BYTE = 0
_MANY_FILES = 32

# By the path of a folder.
_next_sweep: dict[str, float] = {}
_known_headers: dict[str, dict[str, Identity | None]] = {}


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


@contextmanager
def open_folder(directory: str | None) -> Iterator[Folder]:
    """Open the user's folder in a directory. Meanwhile, the system's errors name the way out."""
    path = folder_path(directory)
    # A path below the directory, since only a look inside makes the automounter mount it.
    if directory is not None and (mount := mount_of(path)).on_network:
        raise StorageError(
            f"{directory!r} is on a network file system ({mount.kind}), where mappings of one file "
            "do not stay coherent.",
            remedy="Choose a directory on a local disk, or in /dev/shm.",
        )
    try:
        _make_private(path)
        with closing_fd(os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)) as fd:
            status = os.fstat(fd)
            if status.st_uid != os.geteuid():
                raise OSError(errno.EPERM, "it belongs to another user")
            if status.st_mode & 0o077:
                os.fchmod(fd, 0o700)
            yield Folder(path, fd)
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise StorageError(
                "cannot open another cache: this process has too many open files, and each cache takes "
                "three.",
                remedy="Raise the limit (ulimit -n), or close the caches that are no longer used.",
            ) from error
        raise StorageError(
            f"cannot keep caches in {path!r}: {error.strerror}.",
            remedy="Set ONECOPY_DIR, or pass directory=, to a folder of your own that has room.",
        ) from error


class Folder(NamedTuple):
    path: str
    fd: int

    @contextmanager
    def gate(self) -> Iterator[None]:
        """Keep others from finding or creating. While a stopped process has the gate, the parent serves."""
        own = locks.FileLock(lambda: locks.reopen(self.fd, os.O_RDONLY), name=repr(self.path))
        parent = os.path.dirname(self.path)
        spare = locks.FileLock(lambda: os.open(parent, os.O_RDONLY), name=repr(parent))
        with closing(own), closing(spare):
            if not own.acquire(brief=True):
                with suppress(PermissionError):
                    spare.acquire(brief=True)
            yield

    def names(self, *suffixes: str) -> list[str]:
        return sorted(name for name in os.listdir(self.fd) if name.endswith(suffixes))

    def open_file(self, name: str) -> int:
        """Open a file that is certainly ours. Raises FileNotFoundError if it has gone."""
        with closing_fd(locks.pin(name, os.O_NOFOLLOW, dir_fd=self.fd)) as handle:
            status = os.fstat(handle)
            if not stat.S_ISREG(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
                raise StorageError(
                    f"{os.path.join(self.path, name)!r} is a link, or a file that another user owns or may "
                    "write, so it is not opened as a cache.",
                    remedy="Remove it, or choose another directory.",
                )
            return locks.reopen(handle)

    def sweep(self, *, always: bool = False) -> None:
        """Remove the files that are neither kept nor in use: only now and then, if there are many."""
        started = time.monotonic()
        if always or started > _next_sweep.get(self.path, 0):
            names = self.names(LIVE)
            for name in names:
                self.remove(name)
            pause = 50 * (time.monotonic() - started) if len(names) > _MANY_FILES else 0
            _next_sweep[self.path] = started + pause

    def find(self, identity: Identity, *, keep: bool, only_kept: bool = False) -> int | None:
        """Join the users of a file that matches. Call it behind the gate."""
        self.sweep()
        key, probes, unsure = identity.key, identity.probes, identity.lacks_some_probes
        # Files that are kept, and so hold most, come first.
        names = sorted(
            (name.endswith(LIVE), name)
            for name, seen in self._headers(key).items()
            if seen is None or unsure or seen.probes == probes or None in seen.probes
        )
        for is_live, name in names:
            if not (is_live and only_kept) and (fd := self._join(name, identity)) is not None:
                if keep and is_live:
                    self._keep(name, identity)
                return fd
        return None

    def has_equal(self, identity: Identity) -> bool:
        """Tell whether another call's file holds what `identity` describes."""
        headers = (seen or self._read_header(name) for name, seen in self._headers(identity.key).items())
        others = (held for held in headers if held and held.call != identity.call)
        return any(identity.matches(replace(held, call=identity.call)) for held in others)

    def create(self, identity: Identity, *, keep: bool) -> int:
        """Make an empty segment file. Call it behind the gate."""
        while True:  # Under a name that nobody looks for, in case others go on while this process is stopped.
            name = f"new-{os.urandom(8).hex()}{LIVE}"
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self.fd)
            if enter(fd) and os.fstat(fd).st_nlink:
                break
            os.close(fd)
        try:
            if keep:
                self.remove_outdated(identity)  # First, since it may be what fills the directory.
            header.initialize(fd, identity)
            self._rename(name, identity.stem + (KEPT if keep else LIVE))
        except BaseException:
            os.close(fd)
            self.remove(name)
            raise
        return fd

    def remove(self, name: str, *, force: bool = False) -> bool:
        """Remove a file, unless it is in use. Its users go on reading it if it is forced."""
        with suppress(FileNotFoundError, StorageError), closing_fd(self.open_file(name)) as fd:
            return _unlink(fd, os.path.join(self.path, name), force=force)
        return False

    def _join(self, name: str, identity: Identity) -> int | None:
        try:
            fd = self.open_file(name)
        except FileNotFoundError:
            return None
        joined = False
        try:
            # The lock comes second: a passer-by's would keep the last user from removing the file.
            if identity.matches(held := header.read_identity(fd, repr(os.path.join(self.path, name)))):
                if identity.files and not held.files:  # An earlier release has kept it.
                    header.write_files(fd, identity.files)
                if not in_use(fd):
                    header.reset_state(fd)
                joined = enter(fd) and os.fstat(fd).st_nlink > 0
        except DamagedError as error:
            self.remove(name, force=True)
            warn(f"{error}, so {identity.name!r} is cached anew.")
        finally:
            if not joined:
                os.close(fd)
        return fd if joined else None

    def _keep(self, name: str, identity: Identity) -> None:
        self.remove_outdated(identity)
        with suppress(FileNotFoundError):  # Another process has kept it.
            self._rename(name, name.removesuffix(LIVE) + KEPT)

    def _rename(self, name: str, new_name: str) -> None:
        os.rename(name, new_name, src_dir_fd=self.fd, dst_dir_fd=self.fd)
        if new_name.endswith(KEPT):
            os.fsync(self.fd)

    def remove_outdated(self, identity: Identity) -> None:
        """Remove the kept files that `identity` outdates, unless they are in use."""
        for name, seen in self.kept().items():  # What was seen once may have been replaced since.
            if identity.outdates(seen) and (other := self._read_header(name)) and identity.outdates(other):
                self.remove(name)

    def kept(self) -> dict[str, Identity]:
        """Return what the kept files hold, by their names."""
        seen = {name: held for name, held in self._headers("").items() if name.endswith(KEPT)}
        return {name: found for name, held in seen.items() if (found := held or self._read_header(name))}

    def _headers(self, prefix: str) -> dict[str, Identity | None]:
        """Return what the files whose names start so held when this process first saw them.

        It only narrows a search, so that a job with thousands of caches does not read every header for each.
        """
        known = _known_headers.setdefault(self.path, {})
        names = [name for name in os.listdir(self.fd) if name.startswith(prefix)]
        if len(names) <= _MANY_FILES:
            return {name: None for name in names if name.endswith((KEPT, LIVE))}
        for name in set(names).difference(known):
            if name.endswith((KEPT, LIVE)):
                known[name] = self._read_header(name)
        return {name: known[name] for name in names if name in known}

    def _read_header(self, name: str) -> Identity | None:
        with suppress(FileNotFoundError, StorageError), closing_fd(self.open_file(name)) as fd:
            return header.read_identity(fd, name)
        return None


def keeps_older(directory: str | None, kind: str, name: str | None = None, *, up_to_format: int) -> bool:
    """Tell whether a directory keeps a cache of an older format. Only then has a migration any work."""
    with open_folder(directory) as home:
        return any(
            held.format_version <= up_to_format and held.kind == kind and name in (None, held.name)
            for held in home.kept().values()
        )


def enter(fd: int) -> bool:
    """Count as a user of a segment until `leave`. It fails only while the segment is being removed."""
    return locks.hold_shared(fd, _USERS_BYTE)


def leave(fd: int, stem_path: str | None) -> None:
    """Close a user's descriptor. The last user flushes a kept file, and removes any other."""
    with closing_fd(fd):
        if not (stem_path or pins.are_held(fd)):  # The kernel frees a memfd.
            return
        own = locks.reopen(fd)
    with closing_fd(own):
        if stem_path and not in_use(own) and not _unlink(own, stem_path + LIVE, force=False):
            os.fsync(own)
        if not os.fstat(own).st_nlink and pins.are_held(own) and locks.try_exclusive(own, _USERS_BYTE):
            pins.free_the_rest(own)


def _unlink(fd: int, path: str, *, force: bool) -> bool:
    if not os.path.lexists(path) or (not force and not locks.try_exclusive(fd, _USERS_BYTE)):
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
