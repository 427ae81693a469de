"""The memory of processes, as the kernel counts it.

The total is anonymous plus shared memory, each page once. Mapped files are left out, since the kernel
can drop them. A page that processes outside the set also map counts by the set's share of it.
"""

import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onecopy.memory.inventory import Descriptor, Inode, descriptors, names_a_segment
from onecopy.system.mounts import mount_of

_MAPPING = re.compile(rb"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ (\w+):(\w+) (\d+) *(.*)\n((?:[A-Z].*\n)*)", re.M)
_FIELD = re.compile(rb"^(\w+): +(\d+) kB", re.M)
_SHARED_PATHS = (b"/memfd:", b"/dev/shm/", b"/dev/zero", b"/SYSV")
_THREADS = 8  # The kernel walks every page table to answer, and does so without the GIL.


@dataclass(frozen=True)
class Usage:
    """One process. The first three fields include mapped files, as in `psutil` and `smem`."""

    private_bytes: int  # USS
    shared_bytes: int  # RSS less USS
    proportional_bytes: int  # PSS
    anonymous_bytes: int  # the heap, whether or not a fork still shares it
    own_bytes: int  # the part of the heap that nobody shares
    counted_bytes: int  # what it adds to the total, beside the files that are counted whole


@dataclass(frozen=True)
class Measurement:
    usage: dict[int, Usage]  # Processes that ended meanwhile are left out.
    files_bytes: int  # caches and other shared memory that the processes hold open
    denied: list[int]
    descriptors: list[Descriptor]

    @property
    def total_bytes(self) -> int:
        return self.files_bytes + sum(usage.counted_bytes for usage in self.usage.values())


def measure(pids: Iterable[int]) -> Measurement:
    """Measure some processes together. Their children count only if they are named."""
    pids = list(dict.fromkeys(pids))
    held = descriptors(pids)
    files = _files_in_ram(held)
    usage, denied = {}, []
    with ThreadPoolExecutor(_THREADS) as pool:
        for pid, result in [(pid, pool.submit(_usage, pid, files)) for pid in pids]:
            try:
                usage[pid] = result.result()
            except PermissionError:
                denied.append(pid)
            except (FileNotFoundError, ProcessLookupError):
                pass
    return Measurement(usage, sum(files.values()), denied, held)


def _files_in_ram(held: list[Descriptor]) -> dict[Inode, int]:
    """Size shared memory by its blocks: PSS misses a cache read with pread, and a batch in a queue."""
    files: dict[Inode, int] = {}
    in_ram: dict[int, bool] = {}
    for _, link, target in held:
        is_memfd = target.startswith("/memfd:")
        is_nameless = target.startswith("/dev/shm/") and target.endswith(" (deleted)")
        if is_memfd or is_nameless or names_a_segment(target):
            with suppress(OSError):
                status = os.stat(link)
                if os.readlink(link) != target:  # The number was reused in between.
                    continue
                if status.st_dev not in in_ram:
                    in_ram[status.st_dev] = is_memfd or mount_of(target).in_ram
                if in_ram[status.st_dev]:
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
    return files


def _usage(pid: int, files: dict[Inode, int]) -> Usage:
    fields = _rollup(pid)
    if not fields.get(b"Rss"):  # A zombie, or a thread of the kernel.
        raise ProcessLookupError(pid)
    anonymous, shared, own = fields[b"Pss_Anon"], fields[b"Pss_Shmem"], fields[b"Private_Dirty"]
    # Telling mappings apart takes a second, slower pass, which a few semaphores are not worth.
    if shared > anonymous // 200:
        for inode, path, body in _mappings(pid):
            if inode in files or path.startswith(_SHARED_PATHS):
                mapping = _fields(body)
                own -= max(mapping[b"Private_Dirty"] - mapping[b"Anonymous"], 0)
                shared -= _file_share(mapping) if inode in files else 0
    private = fields[b"Private_Clean"] + fields[b"Private_Dirty"]
    return Usage(
        private_bytes=private,
        shared_bytes=fields[b"Rss"] - private,
        proportional_bytes=fields[b"Pss"],
        anonymous_bytes=fields[b"Anonymous"],
        own_bytes=min(max(own, 0), anonymous),
        counted_bytes=anonymous + max(shared, 0),
    )


def _rollup(pid: int) -> dict[bytes, int]:
    with suppress(FileNotFoundError):
        fields = _fields(Path(f"/proc/{pid}/smaps_rollup").read_bytes())
        if b"Pss_Anon" in fields:
            return fields
    return _sum_mappings(pid)


def _sum_mappings(pid: int) -> dict[bytes, int]:
    """Work out the rollup where the kernel does not: before Linux 5.3, and in gVisor."""
    sums = {b"Pss_Anon": 0, b"Pss_Shmem": 0}
    for _, path, body in _mappings(pid):
        fields = _fields(body)
        for name, value in fields.items():
            sums[name] = sums.get(name, 0) + value
        of_file = _file_share(fields)
        sums[b"Pss_Anon"] += fields[b"Pss"] - of_file
        sums[b"Pss_Shmem"] += of_file if path.startswith(_SHARED_PATHS) else 0
    return sums


def _mappings(pid: int) -> Iterator[tuple[Inode, bytes, bytes]]:
    for major, minor, inode, path, body in _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes()):
        yield (os.makedev(int(major, 16), int(minor, 16)), int(inode)), path, body


def _file_share(fields: dict[bytes, int]) -> int:
    """Return a mapping's PSS without the pages that writes to a private mapping have made anonymous."""
    return fields[b"Pss"] * (fields[b"Rss"] - fields[b"Anonymous"]) // max(fields[b"Rss"], 1)


def _fields(text: bytes) -> dict[bytes, int]:
    return {name: int(kibibytes) * 1024 for name, kibibytes in _FIELD.findall(text)}
