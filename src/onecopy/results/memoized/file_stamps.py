"""Which file a text names, asked of the storage once for each start of a job.

1. The answers lie in a table that the machine shares, each with the time at which it was asked.
2. A process accepts an answer that was asked after its job began. So workers that live for one epoch, and
   ranks that start together, ask once between them, while a later job asks again.
3. The table is only a shortcut. When it is full, every call asks the storage.
"""

from __future__ import annotations

import multiprocessing
import os
import stat
import struct
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import psutil
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from onecopy.identity.hashing import PATH_MAX, fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.results.memoized.stores import open_store

_ANSWER = struct.Struct("<16sQQ")
_TIME = struct.Struct("<Q")
_MOST_ABSENT = 256


class NamedFile(NamedTuple):
    place: bytes  # a digest of the real path of a file or folder, or zeros
    stamp: int  # a digest of a regular file's size and time, or 0
    size: int


NOTHING = NamedFile(bytes(16), 0, 0)


class FileStamps:
    def __init__(self, function: Identity, placement: Placement, job_start_ns: int | None) -> None:
        """A job starts now, unless the process that sent the function says otherwise."""
        # A path means one thing only under one set of mounts, and a time only within one boot.
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        key = fingerprint([function.key, os.readlink("/proc/self/ns/mnt"), boot])
        identity = Identity("stamps", function.name, key)
        self._table = open_store(identity, Placement(directory=placement.directory))
        self._absent: set[str] = set()  # such as a mode that every call passes, as in "RGB"
        self._start_ns = job_start_ns or time.monotonic_ns()
        # A spawned worker wraps a module's functions anew while it imports, before it knows its parent.
        self._may_be_worker = job_start_ns is None and multiprocessing.parent_process() is None
        self._table.put(_process_key(os.getpid()), [_TIME.pack(self._start_ns)], self._start_ns)

    @property
    def job_start_ns(self) -> int:
        if self._may_be_worker and (parent := multiprocessing.parent_process()):
            self._may_be_worker = False
            with suppress(psutil.Error):
                self._start_ns = min(self._table.stamp(_process_key(parent.pid)) or 2**64, self._start_ns)
        return self._start_ns

    def known(self, path: str) -> NamedFile | None:
        """Return what this job has found out about an absolute path, without touching the storage."""
        if path in self._absent:
            return NOTHING
        answer = self._table.get(_path_key(path))
        if answer is None:
            return None
        asked_ns = _TIME.unpack_from(answer, _ANSWER.size)[0]  # type: ignore[arg-type]
        if asked_ns < self._start_ns and asked_ns < self.job_start_ns:
            return None
        return NamedFile._make(_ANSWER.unpack_from(answer))  # type: ignore[arg-type]

    def ask(self, path: str, expected: NamedFile | None = None) -> NamedFile:
        """Ask the storage, and tell the machine the answer unless it is the expected one."""
        asked_ns = time.monotonic_ns()
        found = _look_at(path)
        if found != NOTHING:
            self._absent.discard(path)
        elif len(self._absent) < _MOST_ABSENT:
            self._absent.add(path)
        if found != expected:
            self._table.put(_path_key(path), [_ANSWER.pack(*found), _TIME.pack(asked_ns)], asked_ns)
        return found

    def get(self, path: str) -> NamedFile:
        return self.known(path) or self.ask(path)


def could_be_path(text: str) -> bool:
    return 0 < len(text) < PATH_MAX and "\0" not in text and "\n" not in text


def working_directory() -> str:
    """Return what to put before a relative path."""
    try:
        return os.getcwd() + "/"
    except FileNotFoundError:  # It has been deleted, so no relative path names anything.
        return "/dev/null/"


def is_behind_link(path: str, found: NamedFile) -> bool:
    return found != NOTHING and found.place != _path_key(os.path.normpath(path))


def _look_at(path: str) -> NamedFile:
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
        return NamedFile(_path_key(real), 0, 0)
    stamp = xxh3_64_intdigest(b"%d %d" % (status.st_size, status.st_mtime_ns)) or 1
    return NamedFile(_path_key(real), stamp, status.st_size)


def _real_folder(folder: str) -> str:
    """Do as `realpath`, in one system call where that makes one for each part of the path."""
    status = os.stat(folder)
    return _resolve(folder, status.st_dev, status.st_ino, status.st_ctime_ns)


@lru_cache(4096)
def _resolve(folder: str, *state: int) -> str:
    return os.path.realpath(folder)


def _path_key(path: str) -> bytes:
    return xxh3_128_digest(path.encode("utf-8", "surrogatepass"))


def _process_key(pid: int | None) -> bytes:
    return xxh3_128_digest(f"process {pid} {psutil.Process(pid).create_time()}".encode())
