"""Which file a text names, and whether that is still the same file."""

from __future__ import annotations

import os
import re
import stat
import time
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.identity.hashing import PATH_MAX, former_form

_FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE
_LONGEST_TICK_NS = 20_000_000
_ARCHIVE = re.compile(r".*\.(tar|zip)(?=/)", re.IGNORECASE)


class NamedFile(NamedTuple):
    place: bytes  # a digest of the real path of a file or folder, or zeros
    stamp: int  # a digest of a regular file's size and time, or 0
    size: int
    changed: int = 0  # a regular file's ctime, which also moves if its size and time are kept


NOTHING = NamedFile(bytes(16), 0, 0)

Look = Callable[[str], NamedFile]  # It takes an absolute path.


def could_be_path(text: str) -> bool:
    return 0 < len(text) < PATH_MAX and "\0" not in text and "\n" not in text


def working_directory() -> str:
    """Return what to put before a relative path."""
    try:
        return os.getcwd() + "/"
    except FileNotFoundError:  # It has been deleted, so no relative path names anything.
        return "/dev/null/"


def look_at(path: str) -> NamedFile:
    folder, name = os.path.split(path)
    try:
        status = os.lstat(path)
        if stat.S_ISREG(status.st_mode):
            real = os.path.join(_real_folder(folder), name)
        else:
            status, real = os.stat(path), os.path.realpath(path)
    except (OSError, ValueError):
        return NOTHING
    if not stat.S_ISREG(status.st_mode):
        return NamedFile(path_digest(real), 0, 0)
    return NamedFile(path_digest(real), stamp_of(status), status.st_size, change_time(status))


def stamp_of(status: os.stat_result) -> int:
    return xxh3_64_intdigest(b"%d %d" % (status.st_size, status.st_mtime_ns)) or 1


def change_time(status: os.stat_result) -> int:
    """Return a file's ctime, once the kernel's clock has moved on so that the next write must get another."""
    while 0 <= status.st_ctime_ns - time.clock_gettime_ns(_FILE_CLOCK) < _LONGEST_TICK_NS:
        time.sleep(0.001)
    return status.st_ctime_ns


def exact_stamp(stamp: int, changed: int) -> int:
    """Add ctimes to a stamp of sizes and times, which is all that earlier releases stored."""
    return (xxh3_64_intdigest(b"%d" % changed, stamp) >> 1 or 1) if changed else stamp


def named_by(text: str, path: str, look: Look) -> list[tuple[str, NamedFile]]:
    """Return what a text names. If that is nothing, as with "train/001" before a suffix, add its folder.

    For a member of an archive, which `onecopy.open` reads, that is the archive, but not in an old key.
    """
    found = look(path)
    if found == NOTHING and "/" in text:
        archive = None if former_form.get() else _ARCHIVE.match(path)
        folder = archive[0] if archive and look(archive[0]).stamp else os.path.dirname(path)
        return [(path, found), (folder, look(folder))]
    return [(path, found)]


def links_among(files: dict[str, NamedFile]) -> dict[str, bytes]:
    """Return the places of those files, given by their absolute paths, that a link leads to."""
    return {
        path: found.place
        for path, found in files.items()
        if found != NOTHING and found.place != path_digest(os.path.normpath(path))
    }


def path_digest(path: str) -> bytes:
    return xxh3_128_digest(path.encode("utf-8", "surrogatepass"))


def _real_folder(folder: str) -> str:
    """Do as `realpath`, in one system call where that makes one for each part of the path."""
    status = os.stat(folder)
    return _resolve(folder, status.st_dev, status.st_ino, status.st_ctime_ns)


@lru_cache(4096)
def _resolve(folder: str, *state: int) -> str:
    return os.path.realpath(folder)
