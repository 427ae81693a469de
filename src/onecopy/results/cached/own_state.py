"""What a source's loads change themselves, and whether a hit may leave that undone.

It may if a load that is repeated changes nothing more, as with a file that is opened once or a cache of the
source's own, and if no step after the cache reads it, as a mosaic does with the images that were loaded last.
"""

from __future__ import annotations

from collections.abc import Sized
from dataclasses import dataclass, field
from pathlib import PurePath

from onecopy.attributes import ATOMS, is_a, walk
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.evidence import unhashed
from onecopy.identity.inputs import Change, Inputs
from onecopy.identity.places import Place
from onecopy.identity.probes import probe_indices
from onecopy.results.cached.inputs import cached_transforms, dependencies_of, rows_of
from onecopy.results.cached.paths import ReadWatch, files_named
from onecopy.results.cached.probing import Findings, Prober
from onecopy.results.cached.split.step_lists import steps_of
from onecopy.samples import Source

_MOST_SEARCHED_ITEMS = 64


@dataclass
class OwnState:
    replaced: set[str] = field(default_factory=set)  # the labels of the values that loads assign anew
    edited: set[str] = field(default_factory=set)  # and of those that they change in place
    first_values: dict[str, bytes] = field(default_factory=dict)  # the digest that an unset one gets
    other_files: set[str] = field(default_factory=set)  # the texts that name a file which is no input
    # What `__getitem__` does, if a hit may not leave it undone:
    to_loads: str | None = None
    to_steps: str | None = None


def probe(prober: Prober, source: Source, length: int) -> tuple[Findings, OwnState]:
    """Run a prober of `source`, and note what its loads change."""
    rows = rows_of(prober.source)
    found = dependencies_of(prober.source, cached_transforms(prober.source, None), unhashed)
    inputs, files = Inputs(found.values, rows, length), files_named(found.texts)
    lengths = [len(place.value) for place in found.appended]
    with ReadWatch(files) as reads:
        findings, own = prober.run(), OwnState()
    changes = [change for index in probe_indices(length) for change in inputs.absorb(index)]
    own.first_values = {each.before.label: each.later.digest for each in changes if each.before.is_unset}
    own.edited = {each.before.label for each in changes if each.later.value is each.before.value}
    own.replaced = {each.before.label for each in changes if not each.before.is_unset} - own.edited
    own.other_files = {text for text, file in files_named(found.texts).items() if file != files.get(text)}
    if any(findings.digests):  # A config that counts whole may name any file, such as the job's log.
        spelled = {str(each.value) for each in found.values if is_a(each.value, (str, PurePath))}
        own.other_files |= set(found.texts) - spelled - set(found.constants) - reads.may_have_been_read
    grown = [place for place, before in zip(found.appended, lengths) if len(place.value) != before]
    changes = [each for each in changes if not (each.later.is_handle or each.before.is_librarys)]
    if (changes or grown) and any(findings.digests) and not findings.randomness:
        read = dependencies_of(prober.source, cached_transforms(prober.source, findings.split), unhashed)
        labels = {each.label for each in read.values} | {place.label for place in read.appended}
        changes = [each for each in changes if each.before.label in labels]
        places = [_place_of(each, rows_of(source)) for each in changes if not each.before.is_unset]
        places += [place for place in grown if place.label in labels]
        index = max(index for index, digest in zip(probe_indices(length), findings.digests) if digest)
        if label := _changed_by_every_load(prober, changes, index):
            own.to_loads = f"changes {label}, which later loads read"
        if label := _read_after_cache(places, source, id(rows), findings):
            own.to_steps = f"changes {label}, which a step of its transform reads"
    return findings, own


def _changed_by_every_load(prober: Prober, changes: list[Change], index: int) -> str | None:
    rows = rows_of(prober.source)
    if not changes or not prober.load(index):
        return None
    values = [each.later.again(rows) for each in changes]
    prober.load(index)
    return next((each.label for each in values if each.is_data and not each.again(rows).equals(each)), None)


def _place_of(change: Change, source: object) -> Place:
    """The steps know the user's source, and not the copy that is probed."""
    return Place(change.before.label, change.before.now(source), None, change.before.slot)


def _read_after_cache(places: list[Place], source: Source, copy: int, findings: Findings) -> str | None:
    if findings.split is None or not places:
        return None
    steps = steps_of(getattr(source, findings.split.name))[findings.split.cut :]
    calling = {str(number): step for number, step in enumerate(steps)}
    values = Dependencies(len, calling=calling, inspect_value=unhashed).values
    slots = {
        (copy, name) if holder == id(source) else (holder, name) for holder, name in (v.slot for v in values)
    }
    held = [
        part
        for each in values
        if each.is_data
        for _, part in walk(each.value, max_items=_MOST_SEARCHED_ITEMS)
    ]
    reached = {id(part) for part in held if type(part) not in ATOMS and isinstance(part, Sized)}
    return next((each.label for each in places if each.slot in slots or id(each.value) in reached), None)
