"""Which file a text names, asked of the storage once for each start of a job.

1. The answers lie in a table that the machine shares, each with the time at which it was asked.
2. A process accepts an answer that was asked after its job began. So workers that live for one epoch, and
   ranks that start together, ask once between them, while a later job asks again.
3. The table is only a shortcut. When it is full, every call asks the storage.
"""

from __future__ import annotations

import multiprocessing
import os
import struct
import time
from contextlib import suppress
from pathlib import Path

import psutil
from xxhash import xxh3_128_digest

from onecopy.identity.files import NOTHING, NamedFile, look_at, path_digest
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.results.memoized.stores import open_store

_ANSWER = struct.Struct("<16sQQ")
_TIME = struct.Struct("<Q")
_MOST_ABSENT = 256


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
        answer = self._table.get(path_digest(path))
        if answer is None:
            return None
        asked_ns = _TIME.unpack_from(answer, _ANSWER.size)[0]  # type: ignore[arg-type]
        if asked_ns < self._start_ns and asked_ns < self.job_start_ns:
            return None
        return NamedFile._make(_ANSWER.unpack_from(answer))  # type: ignore[arg-type]

    def ask(self, path: str, expected: NamedFile | None = None) -> NamedFile:
        """Ask the storage, and tell the machine the answer unless it is the expected one."""
        asked_ns = time.monotonic_ns()
        found = look_at(path)
        if found != NOTHING:
            self._absent.discard(path)
        elif len(self._absent) < _MOST_ABSENT:
            self._absent.add(path)
        if found != expected:
            self._table.put(path_digest(path), [_ANSWER.pack(*found), _TIME.pack(asked_ns)], asked_ns)
        return found

    def get(self, path: str) -> NamedFile:
        return self.known(path) or self.ask(path)


def _process_key(pid: int | None) -> bytes:
    return xxh3_128_digest(f"process {pid} {psutil.Process(pid).create_time()}".encode())
