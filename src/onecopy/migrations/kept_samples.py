"""Finding what `cache` kept in format 1 or 2. Its evidence is not today's, nor are very large values."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeVar

from onecopy.identity.hashing import fingerprint
from onecopy.identity.large_values import without_limits
from onecopy.identity.probes import digest_of, probe_indices
from onecopy.identity.rounding import calls_fuse
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.migrations.format_2.evidence import Evidence
from onecopy.migrations.format_2.readings import Reading, Readings
from onecopy.migrations.kept_files import claim, older_files
from onecopy.results.cached.inputs import rows_of, steps_before_cache
from onecopy.results.cached.opening import Opener, Trial
from onecopy.results.cached.own_state import OwnState
from onecopy.results.cached.split.stand_ins import quiet_transforms, shallow_copy, transforms_of, view_of
from onecopy.results.cached.tables import table_digests, tables
from onecopy.samples import Source
from onecopy.system.forking import Lost, NeedsParent, map_in_child
from onecopy.system.patches import storing

T = TypeVar("T")


def find(opener: Opener, identity: Identity, trial: Trial) -> tuple[Segment, Trial] | None:
    """Return the file that an earlier release would have opened, and a trial with the split that it holds."""
    return next(filter(None, (_find(opener, identity, trial, reading) for reading in Readings())), None)


def _find(opener: Opener, identity: Identity, trial: Trial, reading: Reading) -> tuple[Segment, Trial] | None:
    placement, old = opener.options.placement, _OldEvidence(opener, trial, reading)
    if not (files := older_files(placement.directory, identity.key)):
        identity = replace(identity, key=_old_key(opener, identity, trial, reading))
        files = older_files(placement.directory, identity.key)
    if not files:
        return None
    for probes, layout in _layouts(opener, identity, trial, [held for _, held, _ in files]):
        wanted = replace(identity, probes=probes, evidence="")
        alike = [file for file in files if wanted.matches(replace(file[1], evidence=""))]
        if not alike:
            continue
        evidence = opener.inputs(layout).evidence
        ours = "" if evidence.opaque else evidence.digest
        # Format 1 has no evidence, so at least a probe has to show that the file is this source's.
        for name, held, theirs in sorted(alike, key=lambda file: not file[2]):
            is_ours = bool(ours) and held.evidence == ours
            is_same = is_ours or (old.matches(theirs, layout) if theirs else any(probes) or not probes)
            found = claim(placement.directory, name, ours) if is_same else None
            if found and (segment := Segment.find(replace(found, files=identity.files), placement)):
                return segment, layout
    return None


def _old_key(opener: Opener, identity: Identity, trial: Trial, reading: Reading) -> str:
    def content(digests: dict[str, str]) -> list[object]:
        return [identity.name, identity.version, opener.length, fingerprint(digests), *opener._recipe(trial)]

    ours = content(opener.table_digests)
    with reading.applied():
        theirs = content(table_digests(opener.source))
    if theirs[2:] == ours[2:]:
        return identity.key
    number = next(each for each in count() if fingerprint([*ours, each]) == identity.key)
    return fingerprint([*theirs, number])


def _layouts(
    opener: Opener, identity: Identity, trial: Trial, files: list[Identity]
) -> Iterator[tuple[tuple[str | None, ...], Trial]]:
    yield identity.probes, trial
    findings = trial.findings
    is_unsplit = findings.split and not (
        findings.split.is_random or findings.randomness or opener.options.images
    )
    # Format 1 split only random transforms, and holds other samples whole.
    if is_unsplit and any(held.format_version == 1 for held in files):
        yield (
            _in_child(partial(_whole_digests, opener)),
            replace(trial, findings=replace(findings, split=None)),
        )
    if not findings.randomness:
        yield _in_child(partial(_old_digests, opener)), trial
    # Fused steps were rounded otherwise, so the evidence and the checks decide, unless only probes could.
    if len(files) == 1 and files[0].format_version == 2 and _in_child(partial(_stores_fused, opener)):
        yield files[0].probes, trial


def _stores_fused(opener: Opener) -> bool:
    prober = opener.prober(opener.length)
    with storing():
        prober.run()
        return calls_fuse(lambda: list(map(prober.load, probe_indices(opener.length))))


@without_limits()
def _old_digests(opener: Opener) -> tuple[str | None, ...]:
    return tuple(opener.try_out().findings.digests)


@without_limits()
def _whole_digests(opener: Opener) -> tuple[str | None, ...]:
    source = shallow_copy(opener.rows)
    view = view_of(source, quiet_transforms(source))
    return tuple(digest_of(view.__getitem__, index) for index in probe_indices(opener.length))


class _OldEvidence:
    def __init__(self, opener: Opener, trial: Trial, reading: Reading) -> None:
        self._opener, self._findings, self._reading = opener, trial.findings, reading
        self._digests: list[str] = []

    def matches(self, digest: str, layout: Trial) -> bool:
        with self._reading.applied():
            return self._matches(digest, layout)

    def _matches(self, digest: str, layout: Trial) -> bool:
        """It left out what the probes changed. That is seldom anything, so they run again only if need be."""
        for attempt in range(2):
            if attempt == len(self._digests):
                self._digests.append(_in_child(self._after_probes) if attempt else self._digest())
            own = self._digests[attempt]
            if layout.findings.split is not self._findings.split:
                own = fingerprint([own, self._of_steps(layout)])
            if own == digest:
                return True
        return False

    def _after_probes(self) -> str:
        prober = self._opener.prober(self._opener.length)
        before = self._of(prober.source)
        prober.run()
        return self._digest(before, before.changed_in(self._of(prober.source)))

    def _digest(self, before: Evidence | None = None, changed: set[str] | None = None) -> str:
        opener = self._opener
        if opener.length and not any(self._findings.digests):
            before = self._of(opener.rows, thorough=True)
        facts = (before or self._of(opener.rows)).without(changed or set())
        return fingerprint([facts, self._of_steps(Trial(self._findings, None, OwnState()))])

    def _of(self, source: Source, *, thorough: bool = False) -> Evidence:
        rows, keyed = rows_of(source), tables(self._opener.source).values()
        return Evidence(rows, skipping=transforms_of(rows).values(), thorough=thorough, keyed=keyed)

    def _of_steps(self, layout: Trial) -> dict[str, object]:
        steps = {
            id(step): step for step in steps_before_cache(self._opener.rows, layout.findings.split).values()
        }
        return Evidence({f"step {position}": step for position, step in enumerate(steps.values())}).without(
            set()
        )


def _in_child(function: Callable[[], T]) -> T:
    (answer,) = map_in_child(lambda _: function(), [None])
    is_empty = isinstance(answer, tuple) and not any(answer)
    return function() if is_empty or isinstance(answer, Lost | NeedsParent) else answer
