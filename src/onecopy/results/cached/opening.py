"""From sources to their caches: probe each, name its cache, and open that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from onecopy.errors import warn
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import memoize_line, refusal
from onecopy.results.cached.edits import PathWatch, TableWatch
from onecopy.results.cached.evidence import Digests, Evidence
from onecopy.results.cached.leaf import CachedSource
from onecopy.results.cached.probing import Findings, Prober
from onecopy.results.cached.source import SourceCache, SourceOptions, steps_before_cache
from onecopy.results.cached.split.stand_ins import HuggingFaceRows, transforms_of
from onecopy.results.cached.tables import relabelling, tables, tables_digest
from onecopy.samples import Source
from onecopy.system.forking import Lost, map_in_child

_PLAIN_SOURCES = (list, tuple, range, dict, np.ndarray, torch.Tensor, TensorDataset)  # Loads open nothing.


@dataclass
class _Report:
    """All that has to run the source's code."""

    findings: Findings
    relabelling: str | None
    evidence: str
    real_paths: dict[str, str]


def open_sources(sources: Sequence[Source], options: SourceOptions) -> list[CachedSource]:
    """Cache some sources. One short-lived child probes them all, so what they open never reaches a worker."""
    digests: Digests = {}
    leaves = [_Leaf(source, options, digests) for source in sources]
    remote = [leaf for leaf in leaves if type(leaf.source) not in _PLAIN_SOURCES]
    answers = dict(zip(map(id, remote), map_in_child(_Leaf.examine, remote)))
    seen: Counter[tuple[object, ...]] = Counter()
    return [CachedSource(leaf.open(leaf.report_from(answers.get(id(leaf))), seen)) for leaf in leaves]


class _Leaf:
    def __init__(self, source: Source, options: SourceOptions, digests: Digests) -> None:
        self.source = source
        self._digests = digests
        self._options = options
        self._length = len(source)
        RecordStore.check_length(options.name, self._length)
        self._rows = HuggingFaceRows.around(source)
        self._tables_digest = tables_digest(source)
        self._tables = TableWatch(source, self._length)

    def examine(self, *, probes: bool = True) -> _Report:
        options = self._options
        prober = Prober(
            self._rows, self._length if probes else 0, options.images, allow_random=options.allow_random
        )
        keyed = list(tables(self.source).values())
        evidence_of = partial(_evidence_of, keyed=keyed, digests=self._digests)
        before = evidence_of(prober.source)
        findings = prober.run()
        findings.written.update(self._tables.edited(prober.source, probe_indices(self._length)))
        changed = before.changed_in(evidence_of(prober.source))
        if self._length and not any(findings.digests):
            findings.digests = findings.outlines = [None] * len(probe_indices(self._length))
            before = evidence_of(self._rows, thorough=True)
        steps = _evidence_of_steps(self._rows, findings)
        facts = [before.without(changed), steps.without(set())]
        paths = before.real_paths | steps.real_paths
        return _Report(findings, relabelling(self.source) if probes else None, fingerprint(facts), paths)

    def report_from(self, answer: object) -> _Report:
        if isinstance(answer, Lost):
            warn(
                f"a trial load of {type(self.source).__name__} {answer.reason}, so cache() knows none of the "
                f"samples of {self._options.name!r}. Check that dataset[0] works in a DataLoader's worker."
            )
            return self.examine(probes=False)
        if isinstance(answer, _Report) and (any(answer.findings.digests) or answer.findings.unfit):
            return answer
        return self.examine()  # It may need this process's GPU, connections or threads.

    def open(self, report: _Report, seen: Counter[tuple[object, ...]]) -> SourceCache:
        options, findings = self._options, report.findings
        if findings.randomness and not options.allow_random:
            raise refusal(self.source, findings.randomness)
        if findings.unfit:
            raise findings.unfit
        recipe, probes = (
            self._recipe(report),
            tuple(findings.outlines if findings.randomness else findings.digests),
        )
        content = [options.name, options.version, self._length, self._tables_digest, *recipe]

        def identity(probes: tuple[str | None, ...], evidence: str) -> Identity:
            # Leaves of one dataset that look alike may still differ in a sample that no probe met.
            look = (*content, probes, None if any(probes) else evidence)
            key = fingerprint([*content, seen[look]])
            seen[look] += 1
            lineage = fingerprint([key, probes, sorted(report.real_paths.values())])
            return Identity(
                "samples",
                options.name,
                key,
                self._length,
                probes,
                options.version,
                lineage,
                evidence,
                findings.form,
            )

        store = None
        if any(findings.unsplit_digests) and not findings.randomness and options.images is None:
            unsplit = replace(findings, split=None)
            steps = _evidence_of_steps(self._rows, unsplit)
            evidence = fingerprint([report.evidence, steps.without(set())])
            # Release 0.1 split only random transforms, so a cache that it kept holds whole samples.
            if segment := Segment.find(
                identity(tuple(findings.unsplit_digests), evidence), options.placement
            ):
                store, findings = RecordStore(segment), unsplit
        if store is None:
            store = RecordStore.open(identity(probes, report.evidence), options.placement)
        if findings.split and (findings.reads_after_cache or findings.names_only_files):
            warn(
                f"{type(self.source).__name__} reads files at every hit of {options.name!r}, in a step of "
                f"its {findings.split.name} that has to run after the cache. Move that step to the front, "
                f"or cache the read itself: {memoize_line(self.source)}"
            )
        self._tables.forget(findings.written)
        paths = PathWatch(report.real_paths)
        return SourceCache(store, self.source, options, findings, self._tables, paths, fingerprint(recipe))

    def _recipe(self, report: _Report) -> list[str]:
        """Return the part of the key that is the same on any machine. It is part of the stored format."""
        findings, recipe = report.findings, [qualified_name(type(self.source))]
        if findings.randomness:  # Its values would differ between ranks, so its steps stand for them.
            before = findings.split and list(steps_before_cache(self._rows, findings).values())
            recipe.append(fingerprint(before if findings.split else getattr(self.source, "transform", None)))
        elif report.relabelling:
            recipe.append(report.relabelling)
        if self._options.images is not None:
            recipe.append(fingerprint(self._options.images.key))
        return recipe


def _evidence_of(source: Any, **options: Any) -> Evidence:
    """Leave out the transforms, of which only some steps run before the cache."""
    if isinstance(source, HuggingFaceRows):
        source = source.rows
    return Evidence(source, skipping=transforms_of(source).values(), **options)


def _evidence_of_steps(source: Source, findings: Findings) -> Evidence:
    distinct = {id(step): step for step in steps_before_cache(source, findings).values()}
    return Evidence({f"step {position}": step for position, step in enumerate(distinct.values())})
