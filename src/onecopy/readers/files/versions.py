"""Where a file's blocks come from, and which version of the file is there now."""

from __future__ import annotations

import multiprocessing
import os
import struct
import time
import weakref
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache, cached_property, lru_cache

from onecopy.errors import OnecopyError, StorageError
from onecopy.identity.file_stamps import FileStamps
from onecopy.identity.files import NamedFile, exact_stamp, look_at, path_digest, stamp_of
from onecopy.memory.libc import Bytes
from onecopy.memory.segments.header import Identity
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.readers.files.holding import hold
from onecopy.storage import client
from onecopy.storage.archives.source import RemoteFile
from onecopy.storage.base import MISSING, FileInfo
from onecopy.storage.folder import drop_cached_pages, read_at
from onecopy.storage.protocols.ranges import no_ranges
from onecopy.storage.urls import Url
from onecopy.system.mounts import mount_of
from onecopy.system.processes import boot_id, is_worker, stat_fields

_CLOCK_BOOTTIME = 7  # Pythons that were built against old headers lack the name.
_HUGE_PAGE_BYTES = 2 << 20
_HINT_BYTES = 128 << 10  # The kernel may cut a longer hint short.
_MOUNT_DEPTH = 6  # Folders below this count as on the same mount. A mistake only costs time.
_ANSWER = struct.Struct("<qq")  # a URL's size and stamp
# How many URLs a process may ask about at once, and how soon it may ask about one more.
_MOST_QUESTIONS, _SECONDS_PER_QUESTION = 32, 1.0

_mount_of = lru_cache(4096)(mount_of)


class FileVersion(ABC):
    """One version of a file."""

    name: str  # without credentials
    place: bytes  # a digest that is the same for all versions
    info: FileInfo  # Its stamp stands for the version.
    is_in_ram = False

    @abstractmethod
    def read(self, offset: int, count: int) -> Bytes:
        """Read `count` bytes of this version, or fewer at the end of the file."""

    def check(self) -> None:  # noqa: B027
        """Raise if the file has changed, as far as that takes no round trip."""

    def expect(self, offset: int, count: int) -> None:  # noqa: B027
        """Let the kernel start on what is about to be read."""

    def drop_pages(self, offset: int, count: int) -> None:  # noqa: B027
        """Free the kernel's copy of what has been stored."""

    def changed(self) -> StorageError:
        return StorageError(f"{self.name!r} has changed since it was opened.", remedy="Open it again.")


class LocalVersion(FileVersion):
    """It opens the file only for a miss. On a network mount, a hit does not even `stat` it."""

    def __init__(self, path: str, store: KeyedStore) -> None:
        """`path` is absolute, and need not name a file."""
        mount = _mount_of("/".join(path.split("/")[:-1][:_MOUNT_DEPTH]) or "/")
        self.name, self.is_in_ram = path, mount.in_ram and mount_of(path).in_ram
        self._stamps = _file_stamps(store) if mount.on_network else None
        self.found = found = self._look()
        self.place, self.info = found.place, FileInfo(found.size, exact_stamp(found.stamp, found.changed))

    def read(self, offset: int, count: int) -> Bytes:
        count = min(count, self.info.size - offset)
        try:
            data = read_at(self._fd, offset, count)
        except OSError as error:
            self._ask()
            raise StorageError(f"cannot read {self.name!r}: {error.strerror}.") from error
        self._ask()
        if len(data) < count:
            raise self.changed()
        return data

    def check(self) -> None:
        if self._stamps is None:  # A full look would take longer than a small read.
            with suppress(OSError):
                status = os.stat(self.name)
                if status.st_ctime_ns == self.found.changed and stamp_of(status) == self.found.stamp:
                    return
        if self._look() != self.found:
            raise self.changed()

    def expect(self, offset: int, count: int) -> None:
        with suppress(OSError):
            for start in range(offset, offset + count, _HINT_BYTES):
                os.posix_fadvise(self._fd, start, _HINT_BYTES, os.POSIX_FADV_WILLNEED)

    def drop_pages(self, offset: int, count: int) -> None:
        # A huge page goes only as a whole, so it goes with its last block.
        drop_cached_pages(self._fd, offset - offset % _HUGE_PAGE_BYTES, count + offset % _HUGE_PAGE_BYTES)

    @cached_property
    def _fd(self) -> int:
        fd = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
        weakref.finalize(self, os.close, fd).atexit = False  # A thread may still be reading then.
        with suppress(OSError):  # What the kernel reads ahead would stay in the page cache, as a second copy.
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
        return fd

    def _look(self) -> NamedFile:
        if self._stamps is None:
            return look_at(self.name)
        self._stamps.poll()
        return self._stamps.get(self.name)

    def _ask(self) -> None:
        """Like `check`, but also see another machine's write, and let the next `open` know of it."""
        if (self._stamps.ask(self.name, self.found) if self._stamps else look_at(self.name)) != self.found:
            raise self.changed()


def _file_stamps(store: KeyedStore) -> FileStamps:
    directory = store.segment.placement.directory
    return hold(("stamps", directory), _open_stamps, store.segment.identity, directory)


def _open_stamps(identity: Identity, directory: str | None) -> FileStamps:
    return FileStamps(identity, directory, sees_deletions=True)


class _Allowance:
    """Limits how often this process asks servers whether a file that its job knows has changed.

    Asking for each of many small files would take as long as reading them, and a stream of shards or a
    notebook loses nothing by it.
    """

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self._left, self._counted_at = float(_MOST_QUESTIONS), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        left = min(self._left + (now - self._counted_at) / _SECONDS_PER_QUESTION, _MOST_QUESTIONS)
        self._left, self._counted_at = left - (left >= 1), now
        return left >= 1


_allowance = _Allowance()
os.register_at_fork(after_in_child=_allowance.renew)


class RemoteVersion(FileVersion):
    """The server's last answer lies among the blocks, stamped with the time at which it was asked."""

    def __init__(self, url: Url, store: KeyedStore) -> None:
        """Raises `OSError` if the URL names no file."""
        self.name, self._url, self._store = str(url), url, store
        # The options may say which server is meant.
        self.place = path_digest(repr((self.name, sorted(url.options.values.items()))))
        boot, started_ns = _start_of_rank(os.getpid())
        self._key = path_digest(boot + self.place.hex())
        asked_ns = store.stamp(self._key) or 0
        answer = store.get(self._key, asked_ns)
        known = None if answer is None else FileInfo(*_ANSWER.unpack(answer.data))
        is_good = asked_ns > started_ns and not _allowance.take()
        self.info = known if known and is_good else self._ask(known, asked_ns)

    def read(self, offset: int, count: int) -> Bytes:
        try:
            return RemoteFile(self._url, self.info).read(offset, count)
        except OnecopyError:
            self._store.remove(self._key)
            raise

    def _ask(self, known: FileInfo | None, asked_ns: int) -> FileInfo:
        info, now_ns = MISSING, time.clock_gettime_ns(_CLOCK_BOOTTIME)
        try:
            info = client.stat(self._url)
        finally:
            if known and known != info:
                self._store.remove(self._key)
                _allowance.renew()  # Its neighbours may have changed too.
        if info.size < 0:
            raise no_ranges(self._url)
        if known == info:
            self._store.restamp(self._key, asked_ns, now_ns)
        elif not self._store.full:
            self._store.put(self._key, [_ANSWER.pack(info.size, info.stamp)], now_ns)
        return info


@cache
def _start_of_rank(pid: int) -> tuple[str, int]:
    """Return the boot, and how long after it this process began or, in a worker, its parent."""
    parent = multiprocessing.parent_process() if is_worker() else None
    ticks = int(stat_fields(f"/proc/{parent.pid if parent else pid}")[19]) + 1
    return boot_id(), ticks * 10**9 // os.sysconf("SC_CLK_TCK")
