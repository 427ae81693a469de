"""The cache of one map-style dataset of the user's, and the dataset that reads it."""

from __future__ import annotations

import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from onecopy.datasets.generic.advice import memoize_line
from onecopy.datasets.generic.edits import PathWatch, SettingsWatch, TableWatch
from onecopy.datasets.generic.evidence import IDLE_IN_A_STEP, is_of_a_process, loading_code
from onecopy.datasets.generic.probing import Findings, probe_indices
from onecopy.datasets.generic.records import AsWritten, as_stored, encode_sample, forget_step_addresses
from onecopy.datasets.generic.split.pipelines import steps_of
from onecopy.datasets.generic.split.placeholders import CannotSplit
from onecopy.datasets.generic.split.splitting import NotCalled, Replay, Split, splitting_view
from onecopy.datasets.generic.split.stand_ins import (
    HuggingFaceRows,
    labelled_steps,
    quiet_transforms,
    view_of,
)
from onecopy.datasets.generic.tables import tables
from onecopy.datasets.leaf import CachedLeaf, Transform, check_index
from onecopy.datasets.reader import Reader, current_reader
from onecopy.datasets.result_images import ResultImages
from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import EditedSourceError, RandomSourceError, warn
from onecopy.memory.header import State
from onecopy.memory.libc import Buffer
from onecopy.memory.placement import Placement
from onecopy.memory.records import RecordStore
from onecopy.samples import Source
from onecopy.serialization.keys import fingerprint
from onecopy.system.generators import PrivateGenerators
from onecopy.system.open_files import unshare_positions_in_worker
from onecopy.system.randomness import DrawWatch, GeneratorWatch
from onecopy.system.unseeded import watch_for
from onecopy.transforms.fused import unfused

_TRANSFORMS = ("transform", "target_transform", "transforms")
_MISMATCH = "new samples would not match the rest"


@dataclass(frozen=True)
class SourceOptions:
    """The checked arguments of `cache` that decide what is stored, and where."""

    name: str
    version: str  # a digest
    placement: Placement
    images: ResultImages | None = None
    allow_random: bool = False
    thread_safe: bool = False


class SourceCache(SampleCache):
    """Loads with the transforms that the source had when it was probed, since the key stands for those.

    A miss is stored only if it drew nothing, could be split, and read the files that the key stands for.
    """

    def __init__(
        self,
        store: RecordStore,
        source: Source,
        options: SourceOptions,
        findings: Findings,
        table_watch: TableWatch,
        path_watch: PathWatch,
        recipe: str,
    ) -> None:
        super().__init__(store)
        self.source = source
        self.options = options
        self.findings = findings
        self.recipe = recipe  # a digest of the part of the key that is the same on any machine
        self.thread_safe = options.thread_safe
        self._rows = rows = HuggingFaceRows.around(source)
        point = findings.split
        self.split = None if point is None else Split(getattr(rows, point.name), point)
        self._probed = {
            name: value for name, value in getattr(rows, "__dict__", {}).items() if name in _TRANSFORMS
        }
        self._probed_steps = self._steps()
        self._tables, self._paths = table_watch, path_watch
        self._settings = SettingsWatch(source, steps_before_cache(rows, findings), findings.written)
        self._owner = os.getpid()
        self._local: _Local | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None}

    def describe(self, slot: int) -> str:
        return f"sample {slot} of {self.name!r}"

    def put_fetched(self, slot: int, fetched: Any) -> list[Buffer]:
        parts, may_be_stored = fetched
        return super().put_fetched(slot, parts) if may_be_stored else list(parts)

    def warn_of_edits(self) -> None:
        if self._is_reassigned() or self._has_other_steps():
            warn(
                f"a transform of the source of {self.name!r} has changed since cache() was called, which "
                "the cached dataset does not follow. Assign the transform to the cached dataset instead."
            )
        edited = self._tables.edited(self.source, probe_indices(len(self.store)))
        if edited := edited or list(filter(self._bears_on_loads, self._settings.replaced(self.source))):
            warn(self._edit_message(edited[0], "cached samples do not follow it"))

    def _bears_on_loads(self, setting: str) -> bool:
        step, _, name = setting.rpartition(".")
        if step:
            return name not in IDLE_IN_A_STEP
        code = loading_code(type(self._rows))
        return name in {chain[0] for chain in code.reads} - code.writes and not is_of_a_process(name)

    def replay(self, slot: int, error: Exception | None, result: object) -> Any:
        """Load a sample as written, but for its transform, which raises `error` or gives `result`."""
        local = self._own_state()
        with local.lock:
            self._point_views(local)
            return Replay(result, error).run(local.splitting, slot)

    def _from_storage(self, slot: int) -> tuple[list[Buffer], bool]:
        local = self._own_state()
        with nullcontext() if self.thread_safe else local.lock:
            edited = self._tables.edited(self.source, [slot])
            try:
                with local.lock:
                    self._point_views(local)
                    if not local.loading:  # Other threads' loads may change settings while they last.
                        self._check_settings(local)
                    local.loading.add(threading.get_ident())
                record, may_be_stored = self._load(local, slot)
            finally:
                local.loading.discard(threading.get_ident())
            if not edited:
                self._tables.forget(self._tables.edited(self.source, [slot]))
            elif not self.store.has_failed(slot):  # Accept an edited row only if it failed to load before.
                raise EditedSourceError(self._edit_message(edited[0], _MISMATCH))
            return encode_sample(record), may_be_stored and self._reads_the_same_files(local)

    def _own_state(self) -> _Local:
        local = self._local
        if local is None or local.pid != os.getpid():
            unshare_positions_in_worker()
            watch = watch_for(loading_code(type(self._rows)).functions, self._rows, *self._probed.values())
            local = self._local = _Local(os.getpid(), threading.RLock(), watch)
        return local

    def _load(self, local: _Local, slot: int) -> tuple[Any, bool]:
        """Return a record, and whether another load would give the same."""
        try:
            if self.options.allow_random:
                return self._record(local, slot), True
            watched = local.watch.call(self._record, local, slot)
        except NotCalled as fault:
            self._warn_unstored(local, slot, str(fault), "")
            return AsWritten(fault.sample, is_transformed=False), False
        except CannotSplit as fault:
            self._warn_unstored(local, slot, str(fault), "")
            return AsWritten(local.as_written[slot], is_transformed=True), False
        if watched.drew:
            self._warn_unstored(local, slot, f"draws from {watched.drew}", ", or pass allow_random=True")
        return watched.result, watched.repeats

    def _record(self, local: _Local, slot: int) -> Any:
        record = local.as_written[slot] if self.split is None else self.split.load(local.splitting, slot)
        forget_step_addresses(record)
        images = self.options.images
        return record if images is None or record is None else images.prepare(record)

    def _point_views(self, local: _Local) -> None:
        if self.split is None and self._has_other_steps():
            raise RandomSourceError(
                f"the transform of the source of {self.name!r} has been edited in place since cache() was "
                "called, so new samples would not match the cached ones.",
                remedy="Assign the new transform to the cached dataset instead.",
            )
        held = getattr(self._rows, "__dict__", {})
        replaced = {name: value for name, value in self._probed.items() if held.get(name) is not value}
        if replaced.keys() != local.replaced:
            pinned = replaced | quiet_transforms(self._rows, replaced)
            local.as_written, local.replaced = view_of(self._rows, pinned), set(replaced)
            if self.split is not None:
                name, transform = self.split.point.name, self.split.pipeline.transform
                local.splitting = splitting_view(self._rows, name, transform, pinned)

    def _check_settings(self, local: _Local) -> None:
        """After a setting has changed, ask the probes whether samples have too: a `rank` changes none."""
        if changed := self._settings.changed(self.source):
            agree = self._probes_agree(local)
            if agree is False:
                raise EditedSourceError(self._edit_message(changed[0], _MISMATCH))
            if agree:
                self._settings.accept(self.source)

    def _reads_the_same_files(self, local: _Local) -> bool:
        if self._paths.looks_unchanged():
            return True
        with local.lock:
            # The source's code may hold a relative path that none of its attributes shows.
            if local.is_lost is not None and local.is_lost == os.getcwd():
                return False
            moved = self._paths.moved()
            if moved is None and self._probes_agree(local):
                self._paths.accept()
                return True
        what = "the working directory has changed" if moved is None else f"{moved!r} leads elsewhere"
        local.is_lost = os.getcwd() if moved is None else None
        if self._is_first_warning(local):
            warn(
                f"{what} since cache() was called for {self.name!r}, so new samples are not stored, and "
                "cached ones still come from the old place. Give the source real, absolute paths, or call "
                "cache() again."
            )
        return False

    def _probes_agree(self, local: _Local) -> bool | None:
        """Load the probes again. Returns None if one fails, which tells nothing."""
        if self.findings.randomness:  # A random source cannot be probed again.
            return True
        with GeneratorWatch(), PrivateGenerators(self._rows).restored():
            for slot, digest in zip(probe_indices(len(self.store)), self.store.segment.identity.probes):
                try:
                    if digest and fingerprint(as_stored(self._record(local, slot))) != digest:
                        return False
                except CannotSplit:
                    return False
                except Exception:
                    return None
        return True

    def _warn_unstored(self, local: _Local, slot: int, fault: str, other_remedy: str) -> None:
        if self._is_first_warning(local):
            warn(
                f"{self.describe(slot)} is not cached, and is loaded as written at every read: for it, "
                f"__getitem__ {fault}. If many samples are like it, cache their reads instead, with "
                f"{memoize_line(self.source)}{other_remedy}."
            )

    def _is_first_warning(self, local: _Local) -> bool:
        """Workers come anew in each epoch, so they warn only if nobody on the machine has."""
        has_warned = local.has_warned or (local.pid != self._owner and self.store.state[State.DREW])
        local.has_warned, self.store.state[State.DREW] = True, 1
        return not has_warned

    def _edit_message(self, attribute: str, consequence: str) -> str:
        return (
            f"the attribute {attribute!r} of the source of {self.name!r} has changed since cache() was "
            f"called, and {consequence}. Edit it first, or call cache() again."
        )

    def _is_reassigned(self) -> bool:
        held = getattr(self._rows, "__dict__", {})
        return any(unfused(held.get(name)) is not unfused(value) for name, value in self._probed.items())

    def _steps(self) -> list[Any]:
        return [step for value in self._probed.values() for step in steps_of(value)]

    def _has_other_steps(self) -> bool:
        return list(map(id, self._steps())) != list(map(id, self._probed_steps))


def steps_before_cache(source: Source, findings: Findings) -> dict[str, Any]:
    steps = labelled_steps(source)
    if findings.split is None:
        return steps
    name, transform = findings.split.name, getattr(source, findings.split.name)
    names = [each for each in _TRANSFORMS if each == name or getattr(source, each, None) is transform]
    after = {f"{each}[{position}]" for each in names for position in range(findings.split.cut, len(steps))}
    return {label: step for label, step in steps.items() if label not in after}


@dataclass
class _Local:
    """What each process has of its own."""

    pid: int
    lock: threading.RLock
    watch: DrawWatch
    has_warned: bool = False
    replaced: set[str] | None = None  # the source's transforms that the views put back
    as_written: Any = None
    splitting: Any = None
    is_lost: str | None = None  # a working directory in which the probes fail or differ
    loading: set[int] = field(default_factory=set)  # the threads that are inside the source


class CachedSource(CachedLeaf):
    """A source's cached records, completed by the steps that were split off its transform."""

    _machine_cache: SourceCache

    def __init__(self, cache: SourceCache) -> None:
        self._machine_cache = cache
        self._length = len(cache.store)
        self.split = cache.split  # `with_transform` replaces its steps after the cache, or makes it None.

    def __len__(self) -> int:
        return self._length

    @property
    def random_split(self) -> Split | None:
        """The split that `with_transform` acts on. Any other is part of what the user cached."""
        split = self._machine_cache.split
        return split if split is not None and split.point.is_random else None

    def __getitem__(self, index: int) -> Any:
        return self._read_through(current_reader.get(), index)

    def _after_cache(self) -> list[Transform]:
        return [] if self.split is None else [self.split.after]

    def _read_through(self, reader: Reader, index: int) -> Any:
        if type(index) is not int or not 0 <= index < self._length:
            index = check_index(index, self._length)
        cache = self._machine_cache
        if not index:  # Once an epoch is enough, and costs the other hits nothing.
            cache.warn_of_edits()
        record = reader.load(cache, index)
        if cache.split is None:
            return record
        if type(record) is not AsWritten:
            if self.split is None:
                return cache.split.skip(record)
            sample = self.split.finish(reader, record)
            if type(sample) is not Replay:
                return sample
            return reader.call("__getitem__", partial(cache.replay, index, sample.error), sample.result)
        if record.is_transformed and self.split is not cache.split:
            raise RandomSourceError(
                f"{cache.describe(index)} cannot be read without the source's own transform.",
                remedy="Assign the other transform to a copy of the dataset, in place of with_transform().",
            )
        return record.sample

    def _portable_facts(self) -> dict[str, object]:
        cache = self._machine_cache
        probes = zip(probe_indices(self._length), cache.store.segment.identity.probes)
        return {
            **super()._portable_facts(),
            "the source's class or transform": cache.recipe.encode(),
            **{f"the content of sample {slot}": digest and digest.encode() for slot, digest in probes},
        }

    def _portable_tables(self) -> dict[str, object]:
        return tables(self._machine_cache.source)

    def _bare(self) -> CachedSource:
        twin = self._duplicate()
        if self.random_split:
            twin.split = None
        return twin
