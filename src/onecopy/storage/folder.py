"""Files in a folder of the file system. A path that is a URL is read from there."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from stat import S_ISLNK, S_ISREG

import numpy as np
from numpy.typing import NDArray

from onecopy.errors import MissingError
from onecopy.identity.files import change_time
from onecopy.memory.libc import Bytes
from onecopy.storage import client
from onecopy.storage.base import Entry, FileInfo, Storage, check_size, make_stamp
from onecopy.storage.urls import is_url, without_credentials
from onecopy.system.mounts import mount_of
from onecopy.system.threads import map_io

_FS_IOC_FIEMAP = 0xC020660B
# struct fiemap, asking for one extent of the whole file, and room for that struct fiemap_extent.
_FIEMAP_REQUEST = struct.pack("=QQIIII", 0, 2**64 - 1, 0, 0, 1, 0) + bytes(56)
_FIEMAP_ANSWER = struct.Struct("=20xI16xQ")  # fm_mapped_extents, and the first extent's fe_physical
_FILES_PER_TASK = 16
_LARGE_BYTES = 2 << 20


class LocalFolder(Storage):
    local = True

    def __init__(self, root: str) -> None:
        self.root = root
        # Resolved once, so that a later chdir or a changed link cannot put other files under the same name.
        self.name = os.path.realpath(root)

    def folders(self) -> list[str]:
        try:
            return sorted(entry.name for entry in self._scan("") if entry.is_folder and entry.usable)
        except OSError as error:
            raise MissingError(f"cannot list {self.root!r}: {error.strerror}.") from error

    def stat(self, path: str) -> FileInfo:
        return (
            client.stat(self._own_url(path), self.opened_at)
            if is_url(path)
            else stat_file(self.full_path(path))
        )

    def read(
        self, path: str, listed: FileInfo | None = None, *, drop_pages: bool = False
    ) -> tuple[Bytes, FileInfo]:
        if is_url(path):
            return client.read(self._own_url(path), listed, self.opened_at)
        fd, is_link = _open(self.full_path(path))
        try:
            info = _with_changes(os.fstat(fd), is_link=is_link)
            check_size(info.size)
            data = read_at(fd, 0, info.size)
            if len(data) != info.size or file_info(os.fstat(fd)).stamp != info.stamp:
                raise OSError("the file changed while it was read")
            if drop_pages:
                drop_cached_pages(fd, 0, 0)
            return data, info
        finally:
            os.close(fd)

    def full_path(self, path: str) -> str:
        return without_credentials(path) if is_url(path) else os.path.join(self.name, path)

    def read_order(self, paths: Sequence[str]) -> NDArray[np.intp]:
        """Order files by their first block, or by inode where the file system does not tell."""
        if len(paths) < 2 or is_url(paths[0]):
            return super().read_order(paths)
        mount = mount_of(self.full_path(paths[0]))
        if mount.on_network or mount.in_ram:  # Only the number of reads in flight matters there.
            return super().read_order(paths)

        def locate(start: int) -> list[tuple[int, int, int]]:
            task = range(start, min(start + _FILES_PER_TASK, len(paths)))
            return [_position(self.full_path(paths[index])) for index in task]

        positions = np.empty((len(paths), 3), np.uint64)
        starts = range(0, len(paths), _FILES_PER_TASK)
        for start, found in zip(starts, map_io(locate, starts), strict=True):
            positions[start : start + len(found)] = found
        return np.lexsort(positions.T[::-1])

    def _scan(self, folder: str) -> Iterator[Entry]:
        with os.scandir(os.path.join(self.name, folder)) as entries:
            for entry in entries:
                try:
                    is_folder = entry.is_dir()
                except OSError:  # A link to itself.
                    is_folder = False
                is_loop = is_folder and entry.is_symlink() and self._is_loop(folder, entry.path)
                yield Entry(entry.name, is_folder, usable=not is_loop)

    def _is_loop(self, folder: str, link: str) -> bool:
        """Tell whether a link leads to, or above, a folder that lies on the way down to it."""
        target, steps = os.path.realpath(link), folder.split("/")
        way = (os.path.realpath(os.path.join(self.name, *steps[:depth])) for depth in range(len(steps) + 1))
        return any(os.path.commonpath([target, step]) == target for step in way)


def file_info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, make_stamp(status.st_size, status.st_mtime_ns))


def stat_file(path: str) -> FileInfo:
    status = os.lstat(path)
    is_link = S_ISLNK(status.st_mode)
    return _with_changes(os.stat(path) if is_link else status, is_link=is_link)


def _with_changes(status: os.stat_result, *, is_link: bool) -> FileInfo:
    size = status.st_size
    if not S_ISREG(status.st_mode):
        return file_info(status)
    return FileInfo(
        size, make_stamp(size, status.st_mtime_ns), change_time(status), is_link or status.st_nlink > 1
    )


def _open(path: str) -> tuple[int, bool]:
    """Return a descriptor, and whether the path names a symbolic link."""
    flags = os.O_RDONLY | os.O_NONBLOCK  # A named pipe must not block.
    try:
        return os.open(path, flags | os.O_NOFOLLOW), False
    except OSError as error:
        if error.errno != errno.ELOOP:
            raise
    return os.open(path, flags), True


def read_at(fd: int, offset: int, count: int) -> Bytes:
    """Read `count` bytes, or fewer at the end of the file."""
    # malloc would keep a large buffer that has been freed, once for each thread that reads.
    is_large = count >= _LARGE_BYTES
    data = (
        np.frombuffer(mmap.mmap(-1, count, mmap.MAP_PRIVATE), np.uint8)
        if is_large
        else np.empty(count, np.uint8)
    )
    done = 0
    while done < count and (more := os.preadv(fd, [data[done:].data], offset + done)):
        done += more
    return data[:done]


def drop_cached_pages(fd: int, offset: int, count: int) -> None:
    with suppress(OSError):
        os.posix_fadvise(fd, offset, count, os.POSIX_FADV_DONTNEED)


def _position(path: str) -> tuple[int, int, int]:
    """Return a file's device, first block and inode."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):  # It is reported when the file is read.
        return 0, 0, 0
    try:
        status = os.fstat(fd)
        try:
            extents, physical = _FIEMAP_ANSWER.unpack_from(fcntl.ioctl(fd, _FS_IOC_FIEMAP, _FIEMAP_REQUEST))
        except OSError:
            extents = physical = 0
        return status.st_dev, physical if extents else 0, status.st_ino
    finally:
        os.close(fd)
