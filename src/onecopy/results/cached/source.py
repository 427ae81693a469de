"""The cache of one map-style dataset of the user's."""

from __future__ import annotations

import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import EditedSourceError, RandomSourceError, warn
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.unseeded import watch_for
from onecopy.identity.draws.watching import DrawWatch, GeneratorWatch
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import probe_indices
from onecopy.memory.codec import as_stored, encode_sample
from onecopy.memory.libc import Buffer
from onecopy.memory.segments.header import State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import memoize_line
from onecopy.results.cached.edits import PathWatch, SettingsWatch, TableWatch
from onecopy.results.cached.evidence import IDLE_IN_A_STEP, is_of_a_process, loading_code
from onecopy.results.cached.probing import Findings
from onecopy.results.cached.split.placeholders import CannotSplit
from onecopy.results.cached.split.splitting import NotCalled, Replay, Split, splitting_view
from onecopy.results.cached.split.stand_ins import (
    HuggingFaceRows,
    labelled_steps,
    quiet_transforms,
    view_of,
)
from onecopy.results.cached.split.step_lists import steps_of
from onecopy.results.cached.summaries import AsWritten, forget_step_addresses
from onecopy.results.images import ResultImages
from onecopy.samples import Source
from onecopy.system.open_files import unshare_positions_in_worker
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
