"""The user's segments on this machine, for the commands that show and remove them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onecopy.errors import StorageError
from onecopy.memory.libc import closing_fd
from onecopy.memory.segments import discovery, folder, header
from onecopy.memory.segments.folder import KEPT, LIVE, open_folder
from onecopy.memory.stores.keyed.index import WORD, CellTable, Slot
from onecopy.memory.stores.log import FAILED, floor_of
from onecopy.system.mounts import mount_of
from onecopy.system.processes import open_files, own_pids

Inode = tuple[int, int]  # st_dev, st_ino

_SAMPLE_KINDS = ("samples", "images")
_BLOCK_SLOTS = 1 << 14
_MOST_BLOCKS = 1024


class Descriptor(NamedTuple):
    pid: int
    link: str  # under /proc
    target: str


@dataclass
class CacheEntry:
    name: str
    kind: str
    form: str  # how samples are stored, where the cache says
    total: int | None  # samples; None for a shared value, and where keys are open-ended
    cached: int | None  # estimated, above 16 million samples
    sample_bytes: int | None  # the mean
    nbytes: int  # from the file's blocks: RSS and PSS are blind to pages read with pread
    inode: Inode
    path: str | None  # None for a memfd, or a file that has been deleted
    kept: bool
    in_ram: bool
    in_use: bool  # true also where the users are hidden in another container
    job: str = ""  # whose it is; empty if it is the machine's
    given_back_bytes: int = 0  # by its current users, as RAM ran short
    pids: set[int] = field(default_factory=set)
    parts: set[Inode] = field(default_factory=set)  # segments that only serve it, and are not shown apart
    part_of: str = ""  # for such a segment, the `inode_digest` of its store

    def to_json(self) -> dict[str, object]:
        fields = ("name", "kind", "total", "cached", "nbytes", "path", "kept", "in_ram", "in_use")
        return {
            name: getattr(self, name) for name in (*fields, "form", "sample_bytes", "job", "given_back_bytes")
        } | {"pids": sorted(self.pids)}


def inventory(directory: str | None = None) -> list[CacheEntry]:
    """List the segments that the user's processes hold, and those kept by default or in `directory`."""
    places = [place for place in {None, directory} if os.path.isdir(folder.folder_path(place))]
    files = [entry for place in places for entry in _files(place)]
    return segments_behind(descriptors(own_pids()), files)


def descriptors(pids: Iterable[int]) -> list[Descriptor]:
    return [Descriptor(pid, link, target) for pid in pids for link, target in open_files(pid)]


def segments_behind(held: Iterable[Descriptor], known: Iterable[CacheEntry] = ()) -> list[CacheEntry]:
    """List the segments that some descriptors name, along with the `known` ones, largest first."""
    entries = {entry.inode: entry for entry in known}
    for pid, link, target in held:
        if names_a_segment(target) and (fd := discovery.open_link(link, target)) is not None:
            with closing_fd(fd):
                status = os.fstat(fd)
                if (inode := (status.st_dev, status.st_ino)) not in entries:
                    entries[inode] = _describe(fd, target)
                entries[inode].pids.add(pid)
                entries[inode].in_use = True
    wholes = {header.inode_digest(inode): entry for inode, entry in entries.items()}
    by_name = {entry.name: key for key, entry in wholes.items() if entry.kind != header.STAMPS_KIND}
    for entry in entries.values():
        if entry.kind == header.STAMPS_KIND:
            entry.part_of = by_name.get(entry.name, "")
        if whole := wholes.get(entry.part_of):
            whole.parts.add(entry.inode)
            whole.nbytes += entry.nbytes if entry.in_ram == whole.in_ram else 0
    shown = [entry for entry in entries.values() if entry.part_of not in wholes]
    return sorted(shown, key=lambda entry: (-entry.nbytes, entry.name))


def remove(entry: CacheEntry, *, force: bool) -> bool:
    """Remove a segment's file. Returns False if it has none, or is in use and not forced."""
    if entry.path is None:
        return False
    with open_folder(os.path.dirname(os.path.dirname(entry.path))) as home:
        return home.remove(os.path.basename(entry.path), force=force)


def _files(directory: str | None) -> list[CacheEntry]:
    found = []
    with open_folder(directory) as home:
        for name in home.names(KEPT, LIVE):
            if name.endswith(KEPT) or not home.remove(name):
                with suppress(FileNotFoundError, StorageError), closing_fd(home.open_file(name)) as fd:
                    found.append(_describe(fd, os.path.join(home.path, name)))
    return found


def names_a_segment(target: str) -> bool:
    if "onecopy" not in target:  # Most of the thousands of descriptors in a job.
        return False
    in_folder = os.path.basename(os.path.dirname(target)).startswith("onecopy-")
    is_file = in_folder and target.removesuffix(" (deleted)").endswith((KEPT, LIVE))
    return is_file or target.startswith(discovery.MEMFD_PREFIX)


def _describe(fd: int, target: str) -> CacheEntry:
    status = os.fstat(fd)
    total = cached = sample_bytes = None
    form = part_of = job = ""
    given_back, in_use = 0, folder.in_use(fd)
    try:
        identity = header.read_identity(fd, target)
        name, kind, form, job = identity.name, identity.kind, identity.form, identity.job
        body_bytes = status.st_size - identity.body_offset
        state = header.read_state(fd)
        floor, given_back = floor_of(state), state[header.State.GIVEN_BACK]
        if identity.keyed:
            slots = np.frombuffer(os.pread(fd, 8 * len(Slot), header.HEADER_BYTES), np.uint64).tolist()
            cached, longest = slots[Slot.ENTRIES], slots[Slot.LONGEST_LISTING]
            table = CellTable.from_word(slots[Slot.TABLE])
            if floor > FAILED and sum(table.extent) <= status.st_size:  # The counter misses dropped records.
                cached = _count_cached(fd, table.offset, table.cells, WORD + 1, floor)
            total = max(cached, longest) if longest else None
            body_bytes -= slots[Slot.FREED_BYTES] + table.extent[1]
        elif kind in _SAMPLE_KINDS:
            total, cached = identity.slots, _count_cached(fd, header.HEADER_BYTES, identity.slots, 1, floor)
        elif kind == header.SLOTS_KIND:
            part_of = identity.evidence
        sample_bytes = min(max(body_bytes, 0), status.st_blocks * 512) // cached if cached else None
    except StorageError:
        name, kind = os.path.basename(target), "unreadable"
    return CacheEntry(
        name=name,
        kind=kind,
        total=total,
        cached=cached,
        sample_bytes=sample_bytes,
        form=form,
        job=job,
        part_of=part_of,
        nbytes=status.st_blocks * 512,
        inode=(status.st_dev, status.st_ino),
        path=target if status.st_nlink else None,
        kept=target.endswith(KEPT),
        in_ram=target.startswith(discovery.MEMFD_PREFIX) or mount_of(target).in_ram,
        in_use=in_use,
        given_back_bytes=given_back if in_use or target.startswith(discovery.MEMFD_PREFIX) else 0,
    )


def _count_cached(fd: int, offset: int, rows: int, columns: int, floor: int) -> int:
    """Count the rows of an index whose last column leads to a record.

    It looks at evenly spaced blocks, since `top` asks every second and an index may take gigabytes.
    """
    starts, row_bytes = range(0, rows, _BLOCK_SLOTS), 8 * columns
    seen = cached = 0
    for start in starts[:: len(starts) * columns // (_MOST_BLOCKS + 1) + 1]:
        block = os.pread(fd, row_bytes * min(_BLOCK_SLOTS, rows - start), offset + row_bytes * start)
        words = np.frombuffer(block, np.uint64, len(block) // 8)[columns - 1 :: columns]
        seen, cached = seen + len(words), cached + int(np.count_nonzero(words > floor))
    return cached * rows // max(seen, 1)
