"""The cache of one map-style dataset of the user's."""

from __future__ import annotations

import os
import threading
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import EditedSourceError, RandomSourceError, warn
from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.identity.draws.watching import GeneratorWatch, Watched
from onecopy.identity.files import path_digest, working_directory
from onecopy.identity.guard import FirstWarning
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import forget_step_addresses, probe_indices
from onecopy.memory.codec import as_stored, encode_sample
from onecopy.memory.libc import Buffer
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import memoize_line
from onecopy.results.cached.inputs import TRANSFORMS, Edit, SourceInputs, rows_of
from onecopy.results.cached.probing import Findings
from onecopy.results.cached.split.placeholders import CannotSplit
from onecopy.results.cached.split.splitting import NotCalled, Replay, Split, splitting_view
from onecopy.results.cached.split.stand_ins import (
    HuggingFaceRows,
    quiet_transforms,
    view_of,
    with_attribute,
)
from onecopy.results.cached.split.step_lists import steps_of
from onecopy.results.cached.summaries import AsWritten
from onecopy.results.images import ResultImages
from onecopy.samples import Source
from onecopy.system.open_files import unshare_positions_in_worker
from onecopy.transforms.fused import unfused

_MOST_LINKS = 8  # Each costs every miss a look at the storage.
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

    def arguments(self) -> dict[str, Any]:
        """Return what `from_arguments` takes, in built-in types."""
        return vars(self) | {
            "placement": asdict(self.placement),
            "images": self.images and self.images.arguments(),
        }

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> SourceOptions:
        parts: dict[str, Any] = {
            "placement": Placement.of(**arguments["placement"]),
            "images": arguments["images"] and ResultImages.of(**arguments["images"]),
        }
        return cls(**arguments | parts)


class Digests(NamedTuple):
    """Parts of what finds a cache."""

    recipe: str  # the part of its key that is the same on any machine
    tables: str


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
        inputs: SourceInputs,
        digests: Digests,
    ) -> None:
        super().__init__(store)
        self.source = source
        self.options = options
        self.findings = findings
        self.digests = digests
        self.thread_safe = options.thread_safe
        self._rows = rows = HuggingFaceRows.around(source)
        point = findings.split
        self.split = None if point is None else Split(getattr(rows, point.name), point)
        self._probed = {
            name: value for name, value in getattr(rows, "__dict__", {}).items() if name in TRANSFORMS
        }
        self._probed_steps = self._steps()
        self._inputs, self.evidence = inputs, inputs.evidence
        self._directory = working_directory()
        self._places = {text: path_digest(real) for text, real in inputs.evidence.real_paths.items()}
        linked = (text for text, real in inputs.evidence.real_paths.items() if os.path.abspath(text) != real)
        self._links = {text: self._places[text] for text in sorted(linked, key=len)[:_MOST_LINKS]}
        self._warning = FirstWarning()
        self._local: _Local | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_local": None}

    def describe(self, slot: int) -> str:
        return f"sample {slot} of {self.name!r}"

    def source_as_probed(self) -> Source:
        """Return the source, or a copy of it with the transforms that it had, if they have been replaced."""
        source = self.source
        for name, transform in self._probed.items():
            if self._rows is self.source and getattr(source, name, None) is not transform:
                source = with_attribute(source, name, transform)
        return source

    def put_fetched(self, slot: int, fetched: Any) -> list[Buffer]:
        parts, may_be_stored = fetched
        return super().put_fetched(slot, parts) if may_be_stored else list(parts)

    def warn_of_edits(self) -> None:
        if self._is_reassigned() or self._has_other_steps():
            warn(
                f"a transform of the source of {self.name!r} has changed since cache() was called, which "
                "the cached dataset does not follow. Assign the transform to the cached dataset instead."
            )
        with self._own_state().lock:
            edits = [] if self._own_state().loading else self._inputs.edits(may_hash=False)
        edited = self._inputs.tables.edited(self.source, probe_indices(len(self.store)))
        if edited := edited or [edit.label for edit in edits if not edit.is_setup]:
            warn(self._edit_message(edited[0], "cached samples do not follow it"))

    def replay(self, slot: int, error: Exception | None, result: object) -> Any:
        """Load a sample as written, but for its transform, which raises `error` or gives `result`."""
        local = self._own_state()
        with local.lock:
            self._point_views(local)
            return Replay(result, error).run(local.splitting, slot)

    def _from_storage(self, slot: int) -> tuple[list[Buffer], bool]:
        local, tables = self._own_state(), self._inputs.tables
        with nullcontext() if self.thread_safe else local.lock:
            edited = tables.edited(self.source, [slot])
            try:
                with local.lock:
                    self._point_views(local)
                    if not local.loading:  # Other threads' loads may change values while they last.
                        self._check_inputs(local)
                    local.loading.add(threading.get_ident())
                record, may_be_stored = self._load(local, slot)
            finally:
                local.loading.discard(threading.get_ident())
            if not edited:
                tables.forget(tables.edited(self.source, [slot]))
            elif not self.store.has_failed(slot):  # Accept an edited row only if it failed to load before.
                raise EditedSourceError(self._edit_message(edited[0], _MISMATCH))
            return encode_sample(record), may_be_stored and not local.doubt and self.findings.may_store

    def _own_state(self) -> _Local:
        local = self._local
        if local is None or local.pid != os.getpid():
            unshare_positions_in_worker()
            local = self._local = _Local(os.getpid(), threading.RLock())
        return local

    def _load(self, local: _Local, slot: int) -> tuple[Any, bool]:
        """Return a record, and whether another load would give the same."""
        guard = self._inputs.guard()
        watched: Watched[Any] = Watched(None, repeats=False)
        try:
            watched = guard.run(self._record, local, slot)
        except NotCalled as fault:
            self._warn_unstored(slot, str(fault), "")
            watched.result = AsWritten(fault.sample, is_transformed=False)
        except CannotSplit as fault:
            self._warn_unstored(slot, str(fault), "")
            watched.result = AsWritten(local.as_written[slot], is_transformed=True)
        finally:  # A load that fails may change the source's own state too.
            places = self._links if self._directory == working_directory() else self._places
            objection = guard.objection(watched, rows_of(self._rows), places)
        if objection and objection.kind == "drew":
            self._warn_unstored(slot, f"draws from {objection.subject}", ", or pass allow_random=True")
        elif (
            doubt := f"{objection.subject!r} leads elsewhere"
            if objection and objection.kind == "moved"
            else local.doubt
        ):
            self._warn_of_doubt(doubt)
        return watched.result, not objection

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

    def _check_inputs(self, local: _Local) -> None:
        """After an edit or a change of directory, load the probes again, and note any doubt that is left."""
        edits, directory = self._inputs.edits(), working_directory()
        if not edits and directory == self._directory:
            local.checked = local.doubt = None
        elif local.checked != (edits, directory):
            agree = self._probes_agree(local)
            self._inputs.guard().changed_by_call(rows_of(self._rows))
            if edits and agree is False:
                raise EditedSourceError(self._edit_message(edits[0].label, _MISMATCH))
            local.checked, local.doubt = (list(edits), directory), None
            if edited := [edit.label for edit in edits if not edit.is_setup]:
                local.doubt = f"{edited[0]!r} has changed"
            elif directory != self._directory and not agree:  # It may build paths that no value shows.
                local.doubt = "the working directory has changed"
            else:
                self._inputs.accept_setup()
                local.checked = [], directory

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

    def _warn_of_doubt(self, what: str) -> None:
        if self._warning.is_due(self.store.state):
            warn(
                f"{what} since cache() was called for {self.name!r}, so new samples are not stored, and "
                "cached ones stay as they were. Finish editing the source first, and give it real, absolute "
                "paths, or call cache() again."
            )

    def _warn_unstored(self, slot: int, fault: str, other_remedy: str) -> None:
        if self._warning.is_due(self.store.state):
            warn(
                f"{self.describe(slot)} is not cached, and is loaded as written at every read: for it, "
                f"__getitem__ {fault}. If many samples are like it, cache their reads instead, with "
                f"{memoize_line(self.source)}{other_remedy}."
            )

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


@dataclass
class _Local:
    """What each process has of its own."""

    pid: int
    lock: threading.RLock
    replaced: set[str] | None = None  # the source's transforms that the views put back
    as_written: Any = None
    splitting: Any = None
    checked: tuple[list[Edit], str] | None = None  # the edits and the working directory at the last probing
    doubt: str | None = None  # what has changed, if that keeps misses from being stored
    loading: set[int] = field(default_factory=set)  # the threads that are inside the source
