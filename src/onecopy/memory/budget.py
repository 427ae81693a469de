"""How much more the caches of this machine may take.

The answer comes from what is free now, so it covers all caches together, and whatever else has grown.
"""

import os

import psutil

from onecopy.memory.cgroups import MemoryLimit, memory_limits

_GB = 10**9


def reserve_bytes(limit_bytes: int) -> int:
    """Return the room left for the model, workers and batches, which often start after the fill."""
    return max(limit_bytes // 10, min(limit_bytes // 4, 4 * _GB))


def spare_ram_bytes(reserve_share: float = 1.0) -> int:
    """Return the RAM that the machine and the tightest cgroup can spare, beyond a share of the reserve."""
    machine = psutil.virtual_memory()
    limits = [MemoryLimit(machine.total, machine.available), *memory_limits()]
    return min(free - int(reserve_bytes(limit) * reserve_share) for limit, free in limits)


def spare_bytes(fd: int, *, in_ram: bool, reserve_share: float) -> int:
    """Return how far the file behind `fd` may grow."""
    spare = [spare_ram_bytes(reserve_share)] if in_ram else []
    system = os.fstatvfs(fd)
    if system.f_blocks:  # A memfd's file system has no size.
        # Others write here too: DataLoader's workers crash when /dev/shm has no room for a batch.
        reserve = min(reserve_bytes(system.f_blocks * system.f_frsize), (16 if in_ram else 1) * _GB)
        spare.append(system.f_bavail * system.f_frsize - int(reserve * reserve_share))
    return min(spare, default=1 << 62)
