"""The limits that control groups, v1 or v2, put on a process. A limit may sit on any ancestor."""

import os
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from onecopy.system.mounts import mounts
from onecopy.system.urgent_calls import read_text

_UNLIMITED = 1 << 60
_RECLAIMABLE = {"total_active_file", "total_inactive_file"}, {"active_file", "inactive_file"}
# Of the file cache, at most. A group has been killed with 32 MB of it left, some on its way to the disk.
_STUCK_BYTES = 64 << 20


class MemoryLimit(NamedTuple):
    limit_bytes: int
    free_bytes: int  # Most file cache counts as free: the kernel drops it before it kills.


def group_folders(controller: str, pid: int | str = "self") -> Iterator[Path]:
    """Yield the folders of a process's group and of its visible ancestors, nearest first."""
    return iter(_folders_of(controller, read_text(f"/proc/{pid}/cgroup"), os.getpid()))


@lru_cache(64)
def _folders_of(controller: str, membership: str, _asking_pid: int) -> list[Path]:
    """Parse the mounts once in a process, since the budget is asked for every few megabytes."""
    folders: list[Path] = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for mount in mounts():
            is_v1 = mount.kind == "cgroup" and controller in mount.options
            if is_v1 if controllers else mount.kind == "cgroup2":
                relative = Path(os.path.relpath(group, mount.root))
                if ".." not in relative.parts:
                    folders += (mount.point / part for part in (relative, *relative.parents))
    return folders


def memory_limits() -> list[MemoryLimit]:
    return [limit for _, limit in limited_groups()]


def limited_groups() -> Iterator[tuple[Path, MemoryLimit]]:
    """Yield the groups that limit this process's memory, nearest first."""
    return ((folder, limit) for folder in group_folders("memory") if (limit := read_memory_limit(folder)))


def read_memory_limit(folder: Path) -> MemoryLimit | None:
    used = min(_number(f"{folder}/{name}") for name in ("memory.current", "memory.usage_in_bytes"))
    if used >= _UNLIMITED:
        return None
    counts = dict(line.split() for line in read_text(f"{folder}/memory.stat").splitlines())
    limit = min(
        int(counts.get("hierarchical_memory_limit", _UNLIMITED)),  # v1: of ancestors that a container hides
        *(_number(f"{folder}/{name}") for name in ("memory.max", "memory.high", "memory.limit_in_bytes")),
    )
    if limit >= _UNLIMITED:
        return None
    names = next((names for names in _RECLAIMABLE if names <= counts.keys()), ())
    # Listing millions of files leaves gigabytes of inodes and directory entries, which the kernel drops too.
    reclaimable = sum(int(counts[name]) for name in names) + int(counts.get("slab_reclaimable", 0))
    return MemoryLimit(limit, limit - used + reclaimable - min(reclaimable // 2, _STUCK_BYTES))


@lru_cache(64)
def group_id(folder: Path) -> int:
    """Return the number that names a group in whichever container it is seen, or 0 if it is gone."""
    try:
        return os.stat(folder).st_ino
    except OSError:
        return 0


def is_frozen(pid: int) -> bool:
    """Tell whether a process's group is suspended, as by `docker pause` or Slurm."""
    return any(
        read_text(folder / "freezer.state") == "FROZEN" or "frozen 1" in read_text(folder / "cgroup.events")
        for folder in group_folders("freezer", pid)
    )


def cpu_quota() -> float | None:
    """Return how many CPUs' worth of time this process's groups allow, if they limit it."""
    quotas = []
    for folder in group_folders("cpu"):
        v1 = f"{read_text(folder / 'cpu.cfs_quota_us')} {read_text(folder / 'cpu.cfs_period_us')}"
        words = (read_text(folder / "cpu.max") or v1).split()
        if len(words) == 2 and words[0].isdigit():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas, default=None)


def _number(path: str) -> int:
    text = read_text(path)
    return int(text) if text.isdigit() else _UNLIMITED
