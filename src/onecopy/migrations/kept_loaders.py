"""Telling whether an image store of format 2 was filled by a dataset's `loader=`."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial

from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import digest_of
from onecopy.identity.rounding import calls_fuse
from onecopy.memory.segments.segment import BUILD_BYTE, Segment
from onecopy.migrations.format_2.evidence import Evidence
from onecopy.migrations.format_2.readings import Readings
from onecopy.migrations.kept_files import OLD_EVIDENCE_OFFSET, old_evidence
from onecopy.system.forking import map_in_child


def is_same(
    loader: Callable[[str], object], paths: tuple[str, ...], noted: str, ours: str | None, segment: Segment
) -> bool:
    """Compare the old evidence, and claim the store as `kept_files` does, unless today's evidence is None.

    An image store is found without evidence, so its claim goes where other files have their old evidence.
    """
    if claimed := old_evidence(segment.fd):
        return claimed == ours
    # The old evidence left out what the probes changed, which is seldom anything.
    if not _matches(loader, noted, ()) and map_in_child(partial(_matches, loader, noted), [paths]) != [True]:
        return False
    with closing(segment.lock(BUILD_BYTE)) as lock:
        lock.acquire()
        if ours and not old_evidence(segment.fd):
            os.pwrite(segment.fd, bytes.fromhex(ours), OLD_EVIDENCE_OFFSET)
        return old_evidence(segment.fd) == (ours or "")


def rounds_anew(loader: Callable[[str], object], paths: tuple[str, ...]) -> bool:
    """Tell whether the loader calls `fuse`. The noted digests then say nothing, and its evidence decides."""
    return map_in_child(calls_fuse, [lambda: [digest_of(loader, path) for path in paths]]) == [True]


def _matches(loader: Callable[[str], object], noted: str, paths: tuple[str, ...]) -> bool:
    for reading in Readings():
        with reading.applied():
            if _digest(loader, paths) == noted:
                return True
    return False


def _digest(loader: Callable[[str], object], paths: tuple[str, ...]) -> str:
    before = Evidence({"loader": loader})
    for path in paths * 2:
        digest_of(loader, path)
    return fingerprint(before.without(before.changed_in(Evidence({"loader": loader}))))
