"""How much more the caches of this machine may take, and how much a rank may keep in flight.

The answer comes from what is free now, so it covers all caches together, and whatever else has grown.
What loaders and fills are about to take is not in use yet, so each of them announces it: as a lock on the
user's folder, whose length is the number of bytes. The kernel drops that lock with its holder.
"""

from __future__ import annotations

import os
import weakref
from contextlib import suppress

from xxhash import xxh3_64_intdigest

from onecopy.errors import StorageError
from onecopy.memory.segments.folder import open_folder
from onecopy.system import locks
from onecopy.system.cgroups import MemoryLimit, group_id, limited_groups, memory_limits
from onecopy.system.cpus import ranks_on_machine
from onecopy.system.ram import machine_ram

_GB = 10**9
# Reservations lie above discovery's locks, in one region for each limited control group. Each has a
# random place in its region, and a length in pages.
_REGIONS, _REGION_BITS, _PAGE_BYTES = 1 << 62, 46, 4096


class InFlight:
    """RAM for the samples and batches that this rank has read but not yet stored or handed over.

    `nbytes` is as much of `wanted_bytes` as can be spared. It may be less than one sample, so allow one
    whatever it says. Until `close`, caches under the same memory limit leave that much more free, and at
    least `needed_bytes`: what the caller will take in any case.
    """

    def __init__(self, wanted_bytes: int, needed_bytes: int = 0) -> None:
        reserved = reserved_bytes()
        share = (
            min(min(limit // 8, (free - reserved) // 2) for limit, free in _limits()) // ranks_on_machine()
        )
        self.nbytes = max(0, min(wanted_bytes, share))
        self._release: weakref.finalize[..., InFlight] | None = None
        with suppress(StorageError), open_folder(None) as home:  # Without a folder there are no caches.
            fd = locks.reopen(home.fd, os.O_RDONLY)
            self._release = weakref.finalize(self, _release, fd, os.getpid())
            place = int.from_bytes(os.urandom(8), "little") % (1 << _REGION_BITS - 1)
            locks.hold_shared(fd, _region() + place, 1 + max(self.nbytes, needed_bytes) // _PAGE_BYTES)

    def close(self) -> None:
        if self._release is not None:
            self._release()

    def __enter__(self) -> InFlight:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(fd: int, owner: int) -> None:
    if os.getpid() == owner:  # Forked workers share the lock, and would keep it.
        locks.unlock(fd, 0, 0)
    os.close(fd)


def reserved_bytes() -> int:
    """Return the sum of every `InFlight` under this process's memory limit."""
    start = _region()
    with suppress(StorageError), open_folder(None) as home:
        held = locks.held_ranges(home.fd, start, start + (1 << _REGION_BITS))
        return sum(length - 1 for _, length in held) * _PAGE_BYTES
    return 0


def _region() -> int:
    group = next((group_id(folder) for folder, _ in limited_groups()), 0)
    return _REGIONS + (xxh3_64_intdigest(b"%d" % group) % (1 << 15) << _REGION_BITS)


def _limits() -> list[MemoryLimit]:
    return [machine_ram(), *memory_limits()]


def reserve_bytes(limit_bytes: int) -> int:
    """Return the room left for the model, workers and batches, which often start after the fill."""
    return max(limit_bytes // 10, min(limit_bytes // 4, 4 * _GB))


def spare_ram_bytes(reserve_share: float = 1.0) -> int:
    """Return the RAM that the machine and the tightest cgroup can spare, beyond a share of the reserve."""
    spare = min(free - int(reserve_bytes(limit) * reserve_share) for limit, free in _limits())
    return spare - reserved_bytes()


def spare_bytes(fd: int, *, in_ram: bool, reserve_share: float) -> int:
    """Return how far the file behind `fd` may grow."""
    spare = spare_disk_bytes(fd, in_ram=in_ram, reserve_share=reserve_share)
    return min(spare, spare_ram_bytes(reserve_share)) if in_ram else spare


def spare_disk_bytes(fd: int, *, in_ram: bool, reserve_share: float) -> int:
    """Return the room in the file system of `fd`, beyond a share of its reserve."""
    system = os.fstatvfs(fd)
    if not system.f_blocks:  # A memfd's file system has no size.
        return 1 << 62
    # Others write here too: DataLoader's workers crash when /dev/shm has no room for a batch.
    reserve = min(reserve_bytes(system.f_blocks * system.f_frsize), (16 if in_ram else 1) * _GB)
    return system.f_bavail * system.f_frsize - int(reserve * reserve_share)
