"""Who shares the results of the user's code: one call in one job or, on request, the machine.

1. A job's segment is named by the job, and by how many equal calls each rank had made before this one.
2. Each rank takes its seat there once. Who finds the seat taken is of another launch under the same name,
   and goes on to the next segment.
3. A kept cache is found by any call with its key.
"""

from __future__ import annotations

import json
import multiprocessing
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count

from onecopy.errors import StorageError, warn
from onecopy.identity import job
from onecopy.identity.hashing import fingerprint
from onecopy.memory.inventory import names_a_segment
from onecopy.memory.libc import closing_fd
from onecopy.memory.segments import discovery, header
from onecopy.memory.segments.folder import open_folder
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import WRITE_BYTE, Segment
from onecopy.system.processes import boot_id, open_files

_NO_VERSION = fingerprint(None)
_SAME_CALLS = "For one copy, make the same calls in every rank"
_DIFFERENCES = (
    f"its samples differ. {_SAME_CALLS}",
    f"its arguments, length or tables differ. {_SAME_CALLS}",
    f"its code, or a value that this reads, differs. {_SAME_CALLS}",
    f"it has made another number of such calls. {_SAME_CALLS}",
    "it has another directory or container. For one copy, set ONECOPY_DIR to a folder that both see",
    "they were taken for separate jobs. For one copy, give both the same ONECOPY_JOB",
)

_calls: Counter[object] = Counter()  # that this process has made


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
        """Stand for the call that a pickle was made of, if that was this job's. Tell whether it was."""
        if saved.call and not _is_ours(saved.call):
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
        make = partial(Segment.open, placement=placement, or_in_ram=or_in_ram)
        if self.call:
            return make(replace(identity, call=self.call, job=self.job))
        number = _count(identity.key, identity.evidence)
        # With the key, or a call whose settings change could become the first call with the new ones.
        turn = f"{number}-{fingerprint((identity.key, identity.evidence))[:16]}"
        segment, jobs = None, job.jobs()
        if held := _calls_of_forerunners(os.getpid(), job.serves_parent()).get(turn):
            segment = make(replace(identity, call=held.call, job=held.job))
        for each in jobs:
            segment = segment or _take_seat(identity, turn, each, partial(Segment.find, placement=placement))
        is_new = segment is None
        segment = segment or _take_seat(identity, turn, jobs[0], make)
        assert segment is not None
        self.call, self.job = segment.identity.call, segment.identity.job
        try:
            _explain_copy(segment, number, is_new=is_new)
        except BaseException:  # The user's filter has made the warning an error.
            segment.close()
            raise
        return segment


def _count(*what: object) -> int:
    _calls[what] += 1
    return _calls[what]


def _take_seat(
    identity: Identity, turn: str, own: job.Job, locate: Callable[[Identity], Segment | None]
) -> Segment | None:
    for attempt in count():
        found = locate(replace(identity, call=f"{turn} {fingerprint(own.token)} {attempt}", job=own.label))
        if found is None or own.rank is None:
            break
        with closing(found.lock(WRITE_BYTE)) as lock:
            if lock.call(header.take_seat, found.fd, own.rank):
                break
        found.close()
    return found


def _is_ours(call: str) -> bool:
    jobs = (*job.jobs(), job.job_of_process(os.getpid()))
    if job.serves_parent() or any(fingerprint(each.token) in call for each in jobs):
        return True
    pids = filter(None, [os.getpid(), getattr(multiprocessing.parent_process(), "pid", None)])
    return any(held.call == call for pid in pids for held in _held_by(pid))


@cache
def _calls_of_forerunners(*asker: object) -> dict[str, Identity]:
    """Return their calls by turn. A spawned rank has a forerunner only while it imports."""
    return {held.call.partition(" ")[0]: held for pid in job.forerunners() for held in _held_by(pid)}


def _held_by(pid: int) -> Iterator[Identity]:
    links = {target: link for link, target in open_files(pid) if names_a_segment(target)}
    for target, link in links.items():
        if (fd := discovery.open_link(link, target)) is not None:
            with closing_fd(fd), suppress(StorageError):
                yield header.read_identity(fd, link)


def _explain_copy(segment: Segment, number: int, *, is_new: bool) -> None:
    name, may_pass_over = segment.identity.name, is_new and not job.serves_parent()
    if difference := _difference_from_first_rank(segment, number):
        if _count("differs", name) == 1:
            warn(difference)
    elif (
        may_pass_over
        and Segment.has_equal(segment.identity, segment.placement)
        and _count("afresh", name) == 1
    ):
        warn(
            f"{name!r} starts afresh, although another call or job holds an equal cache. If their files are "
            "as they were, give both the same version= to reuse it. If they are ranks of one job, make the "
            "call after init_process_group, or give them one ONECOPY_JOB."
        )


def _difference_from_first_rank(segment: Segment, number: int) -> str | None:
    """Say why a rank has no share in the cache that the first of its group on this machine has made."""
    if (found := job.group_store()) is None:
        return None
    (store, rank), own = found, segment.identity
    with open_folder(segment.placement.directory) as home:
        folder = os.fstat(home.fd)
    ours = [own.probes, own.key, own.evidence, number, f"{folder.st_dev} {folder.st_ino}", own.call]
    # torchrun's store outlives a restart.
    place = boot_id(), os.environ.get("TORCHELASTIC_RESTART_COUNT"), own.name, _count(own.kind, own.name)
    try:
        first, *theirs = json.loads(
            store.compare_set(f"onecopy/{fingerprint((own.kind, place))}", "", json.dumps([rank, *ours]))
        )
    except RuntimeError:  # The rank that serves the store has ended.
        return None
    if theirs[1:3] != ours[1:3] or own.matches(replace(own, probes=theirs[0])):
        theirs[0] = own.probes
    reason = next((reason for reason, a, b in zip(_DIFFERENCES, ours, theirs) if a != b), None)
    return reason and f"rank {rank} does not share {own.name!r} with rank {first}, since {reason}."
