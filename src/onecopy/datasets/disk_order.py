"""The order in which a disk reads files fastest: that of their first blocks."""

import fcntl
import os
import struct
from collections.abc import Callable

import numpy as np

from onecopy.datasets.leaf import Indices
from onecopy.datasets.threads import map_io
from onecopy.memory.mounts import mount_of

_FS_IOC_FIEMAP = 0xC020660B
# struct fiemap, asking for one extent of the whole file, and room for that struct fiemap_extent.
_REQUEST = struct.pack("=QQIIII", 0, 2**64 - 1, 0, 0, 1, 0) + bytes(56)
_ANSWER = struct.Struct("=20xI16xQ")  # fm_mapped_extents, and the first extent's fe_physical
_FILES_PER_TASK = 16


def in_disk_order(slots: Indices, path_of: Callable[[int], str], stopped: Callable[[], bool]) -> Indices:
    """Sort slots by where their files lie, or by inode where the file system does not tell."""
    if len(slots) < 2:
        return slots
    mount = mount_of(path_of(int(slots[0])))
    if mount.on_network or mount.in_ram:  # Only the number of reads in flight matters there.
        return slots

    def locate(start: int) -> list[tuple[int, int, int]]:
        task = slots[start : start + _FILES_PER_TASK].tolist()
        return [(0, 0, 0) if stopped() else _position(path_of(slot)) for slot in task]

    positions = np.empty((len(slots), 3), np.uint64)
    starts = range(0, len(slots), _FILES_PER_TASK)
    for start, found in zip(starts, map_io(locate, starts), strict=True):
        positions[start : start + len(found)] = found
    return slots[np.lexsort(positions.T[::-1])]


def _position(path: str) -> tuple[int, int, int]:
    """Return a file's device, first block and inode."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:  # It is reported when the file is read.
        return 0, 0, 0
    try:
        status = os.fstat(fd)
        try:
            extents, physical = _ANSWER.unpack_from(fcntl.ioctl(fd, _FS_IOC_FIEMAP, _REQUEST))
        except OSError:
            extents = physical = 0
        return status.st_dev, physical if extents else 0, status.st_ino
    finally:
        os.close(fd)
