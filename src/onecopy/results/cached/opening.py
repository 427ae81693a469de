"""From sources to their caches: probe each, name its cache, and open that."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from onecopy.attributes import package_of
from onecopy.errors import warn
from onecopy.identity.contents import Contents, contents_of
from onecopy.identity.evidence import Evidence, unhashed, warn_of_no_sharing
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import memoize_line, refusal
from onecopy.results.cached.inputs import (
    SourceInputs,
    cached_transforms,
    dependencies_of,
    rows_of,
    steps_before_cache,
)
from onecopy.results.cached.leaf import CachedSource
from onecopy.results.cached.probing import Findings, Prober
from onecopy.results.cached.source import Digests, SourceCache, SourceOptions
from onecopy.results.cached.split.stand_ins import HuggingFaceRows
from onecopy.results.cached.table_watch import TableWatch
from onecopy.results.cached.tables import relabelling, tables, tables_digest
from onecopy.samples import Source
from onecopy.system.forking import Lost, map_in_child

_PLAIN_SOURCES = (list, tuple, range, dict, np.ndarray, torch.Tensor, TensorDataset)  # Loads open nothing.

# By id and `by_key`. Each holds its value, so that the id stays.
Inspected = dict[tuple[int, bool], tuple[object, Contents]]


@dataclass
class Trial:
    """All that has to run the source's code."""

    findings: Findings
    relabelling: str | None
    changed: set[str]  # the labels of the values that loads change


def open_sources(sources: Sequence[Source], options: SourceOptions) -> list[CachedSource]:
    inspected: Inspected = {}
    return open_all([Opener(source, options, inspected) for source in sources])


def open_all(openers: Sequence[Opener]) -> list[CachedSource]:
    """One short-lived child probes all the sources, so that what they open never reaches a worker."""
    remote = [each for each in openers if type(each.source) not in _PLAIN_SOURCES]
    answers = dict(zip(map(id, remote), map_in_child(Opener.try_out, remote)))
    seen: Counter[tuple[object, ...]] = Counter()
    return [CachedSource(each.open(each.trial_from(answers.get(id(each))), seen)) for each in openers]


class Opener:
    def __init__(self, source: Source, options: SourceOptions, inspected: Inspected) -> None:
        """`inspected` spares hashing a value again that thousands of sources hold."""
        self.source = source
        self.options = options
        self.length = len(source)
        RecordStore.check_length(options.name, self.length)
        self.rows = HuggingFaceRows.around(source)
        self._inspected = inspected
        self.tables_digest = tables_digest(source)
        self._tables = TableWatch(source, self.length)

    def try_out(self, *, probes: bool = True) -> Trial:
        options = self.options
        prober = Prober(
            self.rows, self.length if probes else 0, options.images, allow_random=options.allow_random
        )
        read = dependencies_of(prober.source, cached_transforms(prober.source, None), unhashed).values
        findings = prober.run()
        changed = {value.label for value in read if not value.is_intact(rows_of(prober.source))}
        changed |= {f"self.{name}" for name in self._tables.edited(prober.source, probe_indices(self.length))}
        if not any(findings.digests):
            findings.digests = findings.outlines = [None] * len(probe_indices(self.length))
        return Trial(findings, relabelling(self.source) if probes else None, changed)

    def trial_from(self, answer: object) -> Trial:
        if isinstance(answer, Lost):
            warn(
                f"a trial load of {type(self.source).__name__} {answer.reason}, so cache() knows none of the "
                f"samples of {self.options.name!r}. Check that dataset[0] works in a DataLoader's worker."
            )
            return self.try_out(probes=False)
        if isinstance(answer, Trial) and (any(answer.findings.digests) or answer.findings.unfit):
            return answer
        return self.try_out()  # It may need this process's GPU, connections or threads.

    def open(self, trial: Trial, seen: Counter[tuple[object, ...]]) -> SourceCache:
        options, findings = self.options, trial.findings
        if findings.randomness and not options.allow_random:
            raise refusal(self.source, findings.randomness)
        if findings.unfit:
            raise findings.unfit
        recipe, inputs = self._recipe(trial), self.inputs(trial)
        probes = tuple(findings.outlines if findings.randomness else findings.digests)
        content = [options.name, options.version, self.length, self.tables_digest, *recipe]
        # Leaves of one dataset that look alike may still differ in a sample that no probe met.
        look = (*content, probes, None if any(probes) else inputs.evidence.digest)
        key = fingerprint([*content, seen[look]])
        seen[look] += 1
        # A kept cache is replaced only by one that differs from it in nothing but code.
        lineage = fingerprint([key, probes, inputs.evidence.settings()])
        identity = Identity(
            "samples",
            options.name,
            key,
            self.length,
            probes,
            options.version,
            lineage,
            inputs.evidence.digest,
            findings.form,
        )
        segment, later = self._find_or_create(identity, trial, inputs.evidence)
        if later is not trial:
            findings, inputs = later.findings, self.inputs(later)
        if findings.split and (findings.reads_after_cache or findings.names_only_files):
            warn(
                f"{type(self.source).__name__} reads files at every hit of {options.name!r}, in a step of "
                f"its {findings.split.name} that has to run after the cache. Move that step to the front, "
                f"or cache the read itself: {memoize_line(self.source)}"
            )
        store, digests = RecordStore(segment), Digests(fingerprint(recipe), self.tables_digest)
        return SourceCache(store, self.source, options, findings, inputs, digests)

    def inputs(self, trial: Trial) -> SourceInputs:
        transforms = cached_transforms(self.rows, trial.findings.split)
        if self.length and not any(trial.findings.digests):  # Nothing shows what it will be given to read.
            transforms["self"] = rows_of(self.rows)
        # The key has these tables in full, while their rows of objects may hold code or open files.
        keyed = {id(table) for table in tables(self.source).values() if not _holds_objects(table)}

        def inspect(value: object, by_key: bool) -> Contents:
            if id(value) in keyed:
                return Contents(b"in the key")
            if (id(value), by_key) not in self._inspected:
                self._inspected[id(value), by_key] = value, contents_of(value, by_key)
            return self._inspected[id(value), by_key][1]

        return SourceInputs(
            self.rows,
            transforms,
            trial.changed,
            self._tables,
            inspect,
            allow_random=self.options.allow_random,
        )

    def _find_or_create(self, identity: Identity, trial: Trial, evidence: Evidence) -> tuple[Segment, Trial]:
        """Return the segment, and the trial that says how its records are split."""
        placement = self.options.placement
        if keeps_older(placement.directory, identity.kind, identity.name, up_to_format=2):
            if segment := Segment.find(identity, placement):
                return segment, trial
            from onecopy.migrations import kept_samples

            if found := kept_samples.find(self, identity, trial):
                return found
        if evidence.opaque:
            warn_of_no_sharing(f"the source of {identity.name!r}", evidence.opaque)
            identity, placement = (
                replace(identity, evidence=os.urandom(16).hex()),
                replace(placement, keep=False),
            )
        return Segment.open(identity, placement), trial

    def _recipe(self, trial: Trial) -> list[str]:
        """Return the part of the key that is the same on any machine. It is part of the stored format."""
        findings, recipe = trial.findings, [qualified_name(type(self.source))]
        if findings.randomness:  # Its values would differ between ranks, so its steps stand for them.
            before = findings.split and list(steps_before_cache(self.rows, findings.split).values())
            recipe.append(fingerprint(before if findings.split else getattr(self.source, "transform", None)))
        elif trial.relabelling:
            recipe.append(trial.relabelling)
        if self.options.images is not None:
            recipe.append(fingerprint(self.options.images.key))
        return recipe


def _holds_objects(table: Any) -> bool:
    """Tell a table that may hold anything from one of numbers and text, such as an array or Arrow's."""
    is_library_table = package_of(type(table)) in ("numpy", "torch", "pandas", "pyarrow", "datasets")
    return not is_library_table or (type(table) is np.ndarray and table.dtype.hasobject)
