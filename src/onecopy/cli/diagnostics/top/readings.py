"""Readings of a job's memory, and how it changes from one to the next."""

import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onecopy.cli.diagnostics.top import jobs
from onecopy.cli.diagnostics.top.jobs import Process
from onecopy.cli.diagnostics.top.processes import Usage, measure
from onecopy.memory.inventory import CacheEntry, segments_behind
from onecopy.system.cgroups import group_folders, read_memory_limit
from onecopy.system.ram import machine_ram

_WINDOW_SECONDS = 60


@dataclass(frozen=True)
class Row:
    process: Process
    usage: Usage
    growth_bytes_per_minute: float | None  # of its own heap; None at first sight
    copied_bytes: int  # inherited pages that have become its own while we watched


@dataclass(frozen=True)
class Reading:
    seconds: float  # since the first reading
    rows: list[Row]  # parents before their children
    total_bytes: int
    growth_bytes_per_minute: float | None
    limit_bytes: int | None  # of the tightest cgroup that holds all the jobs
    machine_bytes: int
    caches: list[CacheEntry]
    denied: list[int]

    def to_json(self) -> dict[str, Any]:
        return {
            "total_bytes": self.total_bytes,
            "limit_bytes": self.limit_bytes,
            "machine_bytes": self.machine_bytes,
            "processes": [
                {
                    "pid": row.process.pid,
                    "parent_pid": row.process.parent_pid,
                    "role": row.process.role,
                    "command": row.process.command,
                    "private_bytes": row.usage.private_bytes,
                    "shared_bytes": row.usage.shared_bytes,
                    "proportional_bytes": row.usage.proportional_bytes,
                }
                for row in self.rows
            ],
            "unreadable_pids": self.denied,
            "caches": [cache.to_json() for cache in self.caches],
        }


class Watch:
    """Follows one process and its descendants or, with no PID, the user's PyTorch jobs."""

    def __init__(self, pid: int | None = None) -> None:
        if pid is not None:
            jobs.check_readable(pid)
        self.pid = pid
        self._start: float | None = None
        self._totals: deque[tuple[float, int]] = deque()
        self._tracks: dict[tuple[int, float], _Track] = {}

    def read(self) -> Reading:
        roots = jobs.trees(jobs.pytorch_pids() if self.pid is None else [self.pid])
        processes = [process for root in roots for process in root.walk()]
        measured = measure(process.pid for process in processes)
        now = time.monotonic()
        self._start = self._start or now
        rows, tracks = [], {}
        for process in processes:
            if usage := measured.usage.get(process.pid):
                key = process.pid, process.started
                track = tracks[key] = self._tracks.get(key) or _Track(usage)
                growth = _growth(track.history, now, usage.own_bytes)
                rows.append(Row(process, usage, growth, track.copied_bytes(usage)))
        self._tracks = tracks
        groups = [set(group_folders("memory", root.pid)) for root in roots]
        return Reading(
            seconds=now - self._start,
            rows=rows,
            total_bytes=measured.total_bytes,
            growth_bytes_per_minute=_growth(self._totals, now, measured.total_bytes),
            limit_bytes=common_limit_bytes(groups),
            machine_bytes=machine_ram().limit_bytes,
            caches=segments_behind(measured.descriptors),
            denied=measured.denied,
        )


def common_limit_bytes(groups: list[set[Path]]) -> int | None:
    """Return the tightest limit on the jobs' total, given each one's cgroups. One job's own limit is none."""
    known = [folders for folders in groups if folders]  # A job that has just ended is in none.
    limits = map(read_memory_limit, set.intersection(*known) if known else ())
    return min((limit.limit_bytes for limit in limits if limit), default=None)


class _Track:
    def __init__(self, first: Usage) -> None:
        self._first = first
        self.history: deque[tuple[float, int]] = deque()

    def copied_bytes(self, now: Usage) -> int:
        """A copy on write makes a page the process's own and leaves its heap as large. A leak does not."""
        allocated = max(now.anonymous_bytes - self._first.anonymous_bytes, 0)
        return max(now.own_bytes - self._first.own_bytes - allocated, 0)


def _growth(history: deque[tuple[float, int]], now: float, nbytes: int) -> float | None:
    history.append((now, nbytes))
    while len(history) > 2 and now - history[0][0] > _WINDOW_SECONDS:
        history.popleft()
    then, before = history[0]
    return (nbytes - before) * 60 / (now - then) if now > then else None
