"""Who shares the results of the user's code: one call in one job or, on request, the machine.

1. A job's segment is named by the job, and by how many equal calls each rank had made before this one.
2. Each rank takes its seat there once. Who finds the seat taken is of another launch under the same name, and
   goes on to the next segment.
3. A kept cache is found by any call with its key.
"""

from __future__ import annotations

import json
import multiprocessing
import os
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

from onecopy.errors import StorageError, warn
from onecopy.identity import job
from onecopy.identity.hashing import fingerprint
from onecopy.identity.passes import is_worker
from onecopy.memory.libc import closing_fd
from onecopy.memory.segments import discovery, header
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import Segment
from onecopy.system.processes import boot_id, open_files

_NO_VERSION = fingerprint(None)
_DIFFERENCES = (
    "its arguments, length or tables differ",
    "its code, or a value that this reads, differs",
    "its samples differ",
    "it has made another number of such calls",
)

_calls: Counter[object] = Counter()  # that this process has made
_said: set[object] = set()


@dataclass
class Scope:
    """Stays with one call, also when a change of its settings leads to another segment."""

    is_shared: bool  # with the machine
    call: str = ""  # see `Identity`; empty until the first segment has been opened
    job: str = ""

    @classmethod
    def of(cls, version: str, placement: Placement) -> Scope:
        """`version` is the digest of the user's."""
        return cls(placement.keep or version != _NO_VERSION)

    def resume(self, saved: Identity) -> bool:
        """Stand for the call that a pickle was made of, unless that was another job's. Tell whether it was ours."""
        tokens = [each.token for each in (*job.jobs(), job.job_of_process(os.getpid()))]
        is_child = multiprocessing.parent_process() is not None or job.is_importing_parent()
        if saved.call and not is_child and saved.call.split()[1] not in map(fingerprint, tokens):
            return False
        self.call, self.job = saved.call, saved.job
        return True

    def open(self, identity: Identity, placement: Placement, *, or_in_ram: bool = False) -> Segment:
        if self.is_shared:
            return Segment.open(identity, placement, or_in_ram=or_in_ram)
        if kept := Segment.find_kept(identity, placement):
            return kept
        identity = replace(identity, files=0)  # One rank may look a moment later than another.
        return self.open_own(identity, placement, or_in_ram=or_in_ram)

    def open_own(self, identity: Identity, placement: Placement, *, or_in_ram: bool = False) -> Segment:
        """Open the job's segment, whatever the machine keeps."""
        if self.call:
            return Segment.open(replace(identity, call=self.call, job=self.job), placement, or_in_ram=or_in_ram)
        number = _count(identity.key, identity.evidence)
        has_equal = Segment.has_equal(identity, placement)  # First, or it could be that of a quicker rank.
        segment, jobs = _of_forerunner(identity, placement, number), job.jobs()
        for each in jobs:
            segment = segment or _take_seat(identity, placement, number, each, create=False)
        if segment is None:
            segment = _take_seat(identity, placement, number, jobs[0], create=True, or_in_ram=or_in_ram)
            if has_equal and not is_worker():
                _say_passed_over(identity)
        assert segment is not None
        self.call, self.job = segment.identity.call, segment.identity.job
        _compare_with_ranks(identity, number)
        return segment


def _count(*what: str) -> int:
    _calls[what] += 1
    return _calls[what]


def _take_seat(
    identity: Identity, placement: Placement, number: int, own: job.Job, *, create: bool, or_in_ram: bool = False
) -> Segment | None:
    for attempt in count():
        wanted = replace(identity, call=f"{number} {fingerprint(own.token)} {attempt}", job=own.label)
        found = Segment.open(wanted, placement, or_in_ram=or_in_ram) if create else Segment.find(wanted, placement)
        if found is None or own.rank is None or header.take_seat(found.fd, own.rank):
            break
        found.close()
    return found


def _of_forerunner(identity: Identity, placement: Placement, number: int) -> Segment | None:
    for pid in job.forerunners():
        for link, target in _segments_held(os.getpid(), pid).get(identity.key, ()):
            if (fd := discovery.open_link(link, target)) is not None:
                with closing_fd(fd), suppress(StorageError):
                    held = header.read_identity(fd, link)
                    if held.call.startswith(f"{number} ") and held.matches(replace(identity, call=held.call)):
                        return Segment.find(held, placement)
    return None


@cache
def _segments_held(asker: int, pid: int) -> dict[str, list[tuple[str, str]]]:
    """Return the links and targets of a process's descriptors, by the key that each one's name starts with."""
    found = defaultdict(list)
    for link, target in open_files(pid):
        found[os.path.basename(target.removeprefix(discovery.MEMFD_PREFIX)).partition("-")[0]].append((link, target))
    return found


def _say_passed_over(identity: Identity) -> None:
    _say_once(
        identity,
        f"{identity.name!r} starts afresh, although another call or job holds an equal cache. If their files are "
        "as they were, give both the same version= to reuse it. If they are ranks of one job, make the call "
        "after init_process_group, or give them one ONECOPY_JOB.",
    )


def _compare_with_ranks(identity: Identity, number: int) -> None:
    """Say why a rank has no share in the cache that the first of its group on this machine has made."""
    with suppress(RuntimeError):
        if (found := job.group_store()) is None:
            return
        store, rank = found
        ours = [identity.key, identity.evidence, identity.probes, number]
        place = f"onecopy/{boot_id()}/{fingerprint(identity.name)}/{_count(identity.kind, identity.name)}"
        first, *theirs = json.loads(store.compare_set(place, "", json.dumps([rank, *ours])))
        if identity.matches(replace(identity, probes=theirs[2])):
            theirs[2] = identity.probes
        for difference, own, other in zip(_DIFFERENCES, ours, theirs):
            if own != other:
                message = f"rank {rank} does not share {identity.name!r} with rank {first}, since {difference}."
                return _say_once(identity, f"{message} For one copy, make the same calls in every rank.")


def _say_once(identity: Identity, message: str) -> None:
    if (identity.kind, identity.name) not in _said:
        _said.add((identity.kind, identity.name))
        warn(message)
