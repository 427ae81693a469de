"""From sources to their caches: probe each, name its cache, and open that."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils.data import TensorDataset

from onecopy.errors import UnsupportedError, warn
from onecopy.identity.checks import Checks
from onecopy.identity.evidence import Evidence, warn_of_no_sharing
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.probes import probe_indices
from onecopy.identity.values import Inspect
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.segment import Segment
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import about_files, refusal, refusal_of_images
from onecopy.results.cached.calls import SourceCall, SourceOptions
from onecopy.results.cached.fallback import calls_readers
from onecopy.results.cached.inputs import SourceInputs, steps_before_cache
from onecopy.results.cached.own_state import OwnState, probe
from onecopy.results.cached.probing import Findings, Prober
from onecopy.results.cached.repeats import about_repeats
from onecopy.results.cached.source import KeyParts, SourceCache, spent_store
from onecopy.results.cached.split.stand_ins import HuggingFaceRows
from onecopy.results.cached.tables import relabelling, table_digests
from onecopy.samples import Source
from onecopy.system.forking import Lost, map_in_child
from onecopy.system.patches import storing

_PLAIN_SOURCES = (list, tuple, range, dict, np.ndarray, torch.Tensor, TensorDataset)  # Loads open nothing.
_OWN_BATCHES = "is passed over by its __getitems__, which gives other samples"


@dataclass
class Trial:
    """All that has to run the source's code."""

    findings: Findings
    relabelling: str | None
    own: OwnState
    repeats: str | None = None  # what to tell the user, if the cache would hold the same data many times


def open_all(openers: Sequence[Opener]) -> list[SourceCache]:
    """One short-lived child probes all the sources, so that what they open never reaches a worker."""
    answers = _in_child(Opener.try_out, openers)
    trials = [each.trial_from(answers.get(id(each))) for each in openers]
    _look_for_readers([each for each, trial in zip(openers, trials) if each.fault(trial)])
    hopeless = [each.refuses and each.calls_readers is False for each in openers]
    if openers and all(hopeless) and all(draws := list(map(Opener.randomness, openers, trials))):
        raise refusal(openers[0].source, str(draws[0]))
    seen: Counter[tuple[object, ...]] = Counter()
    return [each.open(trial, seen) for each, trial in zip(openers, trials)]


def _in_child(function: Callable[[Opener], object], openers: Sequence[Opener]) -> dict[int, object]:
    remote = [each for each in openers if type(each.source) not in _PLAIN_SOURCES]
    return dict(zip(map(id, remote), map_in_child(function, remote)))


def _look_for_readers(openers: Sequence[Opener]) -> None:
    """In a child of its own, since the probes may have filled a cache that the source keeps itself."""
    openers = [each for each in openers if each.calls_readers is None]
    answers = _in_child(lambda each: calls_readers(each.source), openers)
    for each in openers:
        if type(answer := answers.get(id(each))) is bool:
            each.calls_readers = answer
        elif not isinstance(answer, Lost):  # It may need this process's GPU, connections or threads.
            each.calls_readers = calls_readers(each.source)


class Opener:
    refuses = True  # a source of which nothing can be cached as asked. Otherwise that runs as written.
    calls_readers: bool | None = None  # It is looked into only if samples cannot be stored.

    def __init__(
        self, source: Source, options: SourceOptions, call: SourceCall, checks: Checks, inspect: Inspect
    ) -> None:
        self.source = source
        self.options = options
        self.call = call
        self.length = len(source)
        RecordStore.check_length(options.name, self.length)
        self.rows = HuggingFaceRows.around(source)
        self.table_digests = table_digests(source)
        self._checks, self._inspect = checks, inspect
        self._placement = options.placement
        self._before: SourceCache | None = None
        self._stores = True

    @classmethod
    def after(cls, cache: SourceCache, call: SourceCall, inspect: Inspect, *, stores: bool = True) -> Opener:
        """Open what follows a cache whose source has changed. It is not kept, or each state would stay."""
        opener = cls(cache.source, cache.options, call, cache.checks, inspect)
        opener._placement = replace(cache.options.placement, keep=False)
        opener._before, opener._stores, opener.refuses = cache, stores, False
        opener.calls_readers = cache.calls_readers
        return opener

    def prober(self, length: int) -> Prober:
        return Prober(self.rows, length, self.options.images, allow_random=self.options.allow_random)

    @storing()
    def try_out(self, *, probes: bool = True) -> Trial:
        length = self.length if probes else 0
        findings, own = probe(prober := self.prober(length), self.rows, length)
        if not any(findings.digests):
            findings.digests = findings.outlines = [None] * len(probe_indices(self.length))
        trial = Trial(findings, relabelling(self.source) if probes else None, own)
        if not (self._before or self.fault(trial)):
            trial.repeats = about_repeats(prober, findings, length)
        return trial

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

    def randomness(self, trial: Trial) -> str | None:
        """Say what `__getitem__` does, if stored samples would freeze a draw."""
        return None if self.options.allow_random else trial.findings.randomness or trial.own.to_steps

    def fault(self, trial: Trial) -> str | None:
        """Say what `__getitem__` does, if its samples cannot be stored."""
        if randomness := self.randomness(trial):
            return randomness
        if trial.findings.batches == "own":
            return _OWN_BATCHES
        if trial.own.to_loads and not self.options.allow_random:  # It may be a mere count of progress.
            return f"{trial.own.to_loads} (if no sample depends on that, pass allow_random=True)"
        return None

    def open(self, trial: Trial, seen: Counter[tuple[object, ...]]) -> SourceCache:
        options, findings = self.options, trial.findings
        fault, randomness = self.fault(trial), self.randomness(trial)
        if randomness and self.refuses and options.images is not None:
            raise refusal_of_images(self.source, randomness)
        if findings.unfit:
            raise findings.unfit
        if findings.batches == "own" and options.images is not None:
            raise UnsupportedError(
                f"size= and store= cannot act on {type(self.source).__name__}, whose __getitem__ "
                f"{_OWN_BATCHES}.",
                remedy="Have __getitems__ read each sample as self[index].",
            )
        recipe, inputs = self._recipe(trial), self.inputs(trial)
        probes = tuple(findings.outlines if findings.randomness else findings.digests)
        tables = fingerprint(self.table_digests)
        content = [options.name, options.version, self.length, tables, *recipe]
        # Leaves of one dataset that look alike may still differ in a sample that no probe met.
        look = (*content, probes, None if any(probes) else inputs.evidence.digest)
        number = self._before.key_parts.number if self._before else seen[look]
        key = fingerprint([*content, number])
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
            files=inputs.paths.stamp,
        )
        if fault or not self._stores:
            store = spent_store(identity)
            self._announce(fault, is_usual=bool(randomness) and not self._before)
        else:
            if self._before and self._before.inputs.has_new_files:
                self.call.files = inputs.paths.exact_stamp
            segment, later = self._find_or_create(identity, trial, inputs.evidence)
            if later is not trial:
                findings, inputs = later.findings, self.inputs(later)
            store = RecordStore(segment)
        if not self._before and findings.split and (findings.reads_after_cache or findings.names_only_files):
            warn(
                f"{type(self.source).__name__} reads files at every hit of {options.name!r}, in a step of "
                f"its {findings.split.name} that has to run after the cache. Move that step to the front, "
                "or wrap the function that reads in onecopy.memoize."
            )
        if trial.repeats:
            warn(f"the cache {options.name!r} {trial.repeats}")
        key_parts = KeyParts(fingerprint(recipe), tables, number)
        cache = SourceCache(store, options, findings, inputs, key_parts, self._checks)
        cache.calls_readers = self.calls_readers
        if fault:
            cache.cause = f"its __getitem__ {fault}"
        elif self._before and not self._stores:
            cache.cause = self._before.cause
        return cache

    def inputs(self, trial: Trial) -> SourceInputs:
        parts = self.source, self.rows, trial.findings, trial.own, self.table_digests, self._inspect
        return SourceInputs(*parts, allow_random=self.options.allow_random)

    def _announce(self, fault: str | None, *, is_usual: bool) -> None:
        """Warn once, but not where files are all that could ever be cached of a source, and they are."""
        if fault and not self.call.has_warned:
            self.call.has_warned = True
            if not (is_usual and self.calls_readers):
                warn(
                    f"the source of {self.options.name!r} runs as written at every read, since its "
                    f"__getitem__ {fault}. {about_files(self.calls_readers)}"
                )

    def _find_or_create(self, identity: Identity, trial: Trial, evidence: Evidence) -> tuple[Segment, Trial]:
        """Return the segment, and the trial that says how its records are split."""
        placement = self._placement
        if keeps_older(placement.directory, identity.kind, identity.name, up_to_format=2):
            if segment := Segment.find(identity, placement):
                return segment, trial
            from onecopy.migrations import kept_samples

            if found := kept_samples.find(self, identity, trial):
                return found
        if evidence.opaque:
            if not self._before:
                warn_of_no_sharing(f"the source of {identity.name!r}", evidence.opaque)
            identity = replace(identity, evidence=os.urandom(16).hex())
            return Segment.open(identity, replace(placement, keep=False)), trial
        return self.call.open(identity, placement), trial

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
