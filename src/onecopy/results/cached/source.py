"""The cache of one map-style dataset of the user's, in one state of all that its loads read."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from onecopy.errors import SampleError, warn
from onecopy.identity.checks import Checks
from onecopy.identity.guard import FirstWarning
from onecopy.identity.hashing import fingerprint
from onecopy.identity.probes import forget_step_addresses
from onecopy.memory import codec
from onecopy.memory.libc import Buffer
from onecopy.memory.segments.header import MOST_DROPS, Identity, State
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore
from onecopy.results.cached.advice import about_files
from onecopy.results.cached.calls import SourceOptions
from onecopy.results.cached.fallback import Local, SourceAsWritten
from onecopy.results.cached.inputs import TRANSFORMS, SourceInputs
from onecopy.results.cached.probing import Findings
from onecopy.results.cached.split.placeholders import CannotSplit
from onecopy.results.cached.split.splitting import AsWritten, NotCalled, Replay, Split, splitting_view
from onecopy.results.cached.split.stand_ins import BatchesOfOne, batch_view, quiet_transforms, view_of
from onecopy.samples import Source

SPENT_FORM = "nothing: it runs as written"
_DROPS = int(State.DROPS)
_reader: ContextVar[Callable[[int], Any]] = ContextVar("reader")  # of the batch that is being read


class KeyParts(NamedTuple):
    recipe: str  # a digest of the part that is the same on any machine
    tables: str
    number: int  # among the leaves of one call that look alike


class _Miss(NamedTuple):
    parts: list[Buffer]
    may_be_stored: bool
    record: Any


def spent_store(identity: Identity) -> RecordStore:
    """Return a store of this process's own, which takes nothing."""
    identity = replace(identity, evidence=os.urandom(16).hex(), lineage="", form=SPENT_FORM)
    store = RecordStore.open(identity, Placement.of())
    store.drop(MOST_DROPS)
    return store


def _only_indexes(source: object) -> bool:
    """Tell a source whose loads run no code but torch's or NumPy's indexing."""
    tables = source.tensors if type(source) is TensorDataset else (source,)
    return all(type(table) in (torch.Tensor, np.ndarray) for table in tables)


class SourceCache(SourceAsWritten):
    """Loads with the transforms that the source had when it was probed, since the key stands for those.

    A miss is stored only if it drew nothing, hid no failed read, could be split, and met no change. If the
    source's `__getitems__` loads in a way of its own, that must give the same sample. What cannot be
    stored is loaded through the `fallback`.
    """

    def __init__(
        self,
        store: RecordStore,
        options: SourceOptions,
        findings: Findings,
        inputs: SourceInputs,
        key_parts: KeyParts,
        checks: Checks,
    ) -> None:
        super().__init__(store, options, inputs)
        self.findings = findings
        self.key_parts = key_parts
        self.checks = checks
        point, rows = findings.split, inputs.rows
        self.split = None if point is None else Split(getattr(rows, point.name), point)
        self._probed = {
            name: value for name, value in getattr(rows, "__dict__", {}).items() if name in TRANSFORMS
        }
        self._changes = inputs.changes  # how many there had been when the store was opened
        self._stem = store.segment.identity.stem
        self._warning = FirstWarning()

    @property
    def is_outdated(self) -> bool:
        """Whether a change has been seen. See `SourceInputs.look`."""
        return self.inputs.changes != self._changes

    def is_surely_current(self, slot: int) -> bool:
        """Tell, as soon as can be, that it stores and that nothing has changed."""
        inputs = self.inputs
        return (
            self.store.state[_DROPS] < MOST_DROPS
            and inputs.changes == self._changes
            and inputs.is_intact(slot)
        )

    def for_copy(self, source: Source) -> SourceCache:
        """Return this cache for a shallow copy of its source. The two share one handle of the store."""
        twin = copy.copy(self)
        twin.inputs = self.inputs.of_copy(source)
        return twin

    def without_store(self, *, stays_outdated: bool = False) -> SourceCache:
        twin = copy.copy(self)
        twin.store = spent_store(replace(self.store.segment.identity, slots=self.inputs.length))
        if stays_outdated:
            twin.store.state[State.HIT] = self.store.state[State.HIT]
        else:
            twin._changes = self.inputs.changes
        return twin

    def load(self, slot: int) -> Any:
        payload = self.store.read(slot)
        if payload is not None and (not self.checks.is_due(self._stem) or self._check(slot)):
            return codec.decode(payload)
        miss: _Miss = super().fetch(slot)
        parts, record = self.put_fetched(slot, miss), miss.record
        # The split has made a copy of this image already, and rebuilding it would cost a tenth of a load.
        if self.split is not None and type(record) is tuple and record and type(record[0]) is Image.Image:
            return record[0], *codec.as_stored(record[1:])
        return codec.decode(codec.join(parts))

    def confirm(self, slot: int, hits: int = 1) -> bool:
        return not self.checks.is_due(self._stem, hits) or self._check(slot)

    def repeat_check(self) -> None:
        """Take the next hit for the first of a pass."""
        store = self.store
        self.checks.repeat(self._stem, store.state, len(store), store.nbytes if store.segment.fd >= 0 else 0)

    def fetch(self, slot: int) -> _Miss:
        miss: _Miss = super().fetch(slot)
        return miss._replace(record=None)  # It may wait in a queue.

    def put_fetched(self, slot: int, fetched: _Miss) -> list[Buffer]:
        return super().put_fetched(slot, fetched.parts) if fetched.may_be_stored else fetched.parts

    def load_stored(self, slots: list[int]) -> list[Any] | None:
        """Return the records of some slots, or None as soon as one is not stored and cannot be."""
        store, records = self.store, []
        for slot in slots:
            if store.full and not store.has(slot):
                return None
            try:
                records.append(self.load(slot))
            except SampleError:
                return None
            if not store.has(slot):
                return None
        return records

    def read_batch(self, indices: list[int], read: Callable[[int], Any] | None) -> Any:
        """Run the source's own `__getitems__`, in which `self[index]` calls `read`, if that is given."""
        if read is None:
            load, slots = self.source.__getitems__, [each for each in indices if type(each) is int]  # type: ignore[attr-defined]
            with self.lock():
                may_be_stored = not self.is_spent and len(slots) == len(indices)
                return load(indices) if may_be_stored else self._served(slots, load, indices)
        local, token = self._own_state(), _reader.set(read)
        try:
            if local.batching is None:
                local.batching = batch_view(self.source, lambda index: _reader.get()(index))
            return local.batching.__getitems__(indices)
        finally:
            _reader.reset(token)

    def replay(self, slot: int, error: Exception | None, result: object) -> Any:
        """Load a sample as written, but for its transform, which raises `error` or gives `result`."""
        local = self._own_state()
        with local.lock:
            return Replay(result, error).run(self._views(local)[1], slot)

    def _from_storage(self, slot: int) -> _Miss:
        with self.lock():
            may_store = self.findings.may_store and not self.is_spent and self._is_current(slot)
            is_marked = self.fallback is not None and self.fallback.marks.has(slot)
            try:
                if self.is_spent or is_marked or (may_store and not self.inputs.guard.is_worth_watching()):
                    record, repeats = self._served([slot], partial(self._load, slot, is_watched=False))
                else:
                    record, repeats = self._load(slot, is_watched=may_store)
            finally:  # A load that fails may change the source's own state too.
                if may_store:
                    self.inputs.absorb(slot)
            return _Miss(codec.encode_sample(record), repeats and not self.is_outdated, record)

    def _load(self, slot: int, *, is_watched: bool) -> tuple[Any, bool]:
        """Return a record, and whether another load would give the same."""
        views = self._views(self._own_state())
        try:
            if not is_watched:
                return self._record(views, slot), False
            with self.checks.loading(self.store.state):
                watched = self.inputs.guard.run(self._record, views, slot)
        except NotCalled as fault:
            self._give_up(slot, str(fault), for_good=fault.sample is not None)  # Its file may yet be mended.
            return AsWritten(fault.sample, is_transformed=False), False
        except CannotSplit as fault:
            self._give_up(slot, str(fault))
            return AsWritten(views[0][slot], is_transformed=True), False
        if watched.drew:
            self._give_up(slot, f"draws from {watched.drew}", " To freeze the draw, pass allow_random=True.")
        elif watched.failure and self._warning.is_due(self.store.state):
            warn(f"{self.describe(slot)} is not cached, since one of its reads failed ({watched.failure}).")
        elif watched.repeats and not self._is_alike_in_batches(views, slot, watched.result):
            remedy = " Have __getitems__ read each sample as self[index]."
            self._give_up(slot, "differs from __getitems__", remedy)
            return watched.result, False
        return watched.result, watched.repeats

    def _is_alike_in_batches(self, views: tuple[Any, Any], slot: int, record: object) -> bool:
        if self.findings.batches != "bulk":
            return True
        with suppress(Exception):
            digest = fingerprint(codec.as_stored(record))  # First, since the two may share a buffer.
            other = self.inputs.guard.run(self._record, tuple(map(BatchesOfOne, views)), slot)
            return other.repeats and fingerprint(codec.as_stored(other.result)) == digest
        return False

    def _record(self, views: tuple[Any, Any], slot: int) -> Any:
        record = views[0][slot] if self.split is None else self.split.load(views[1], slot)
        forget_step_addresses(record)
        images = self.options.images
        return record if images is None or record is None else images.prepare(record)

    def _is_current(self, slot: int) -> bool:
        if not self.is_outdated:
            self.inputs.before_load(slot)
        return not self.is_outdated

    def _check(self, slot: int) -> bool:
        store, views = self.store, self._views(self._own_state())

        def read() -> object:
            if (payload := store.read(slot)) is None:
                raise LookupError(slot)
            return codec.decode(payload)

        def load() -> object:
            try:
                return codec.as_stored(self.inputs.guard.check(self._record, views, slot))
            except CannotSplit as fault:  # It could be when it was stored, so this is a difference.
                return str(fault)

        with self.lock():
            if not self._is_current(slot):  # Only a pass of `Loader` reads on, as a worker would.
                return True
            if _only_indexes(self.source) and self.checks.accept(partial(self._has_bytes, slot), store.state):
                return True
            is_same = self.checks.confirm(
                self.describe(slot), read, load, store.state, store.drop, store.segment.identity
            )
            self.inputs.absorb(slot)
        return is_same

    def _has_bytes(self, slot: int) -> bool:
        """Tell whether a slot holds, byte for byte, what the source gives now."""
        with suppress(Exception):
            payload = self.store.read(slot)
            return payload is not None and payload.tobytes() == b"".join(codec.encode(self.source[slot]))  # type: ignore[arg-type]
        return False

    def _views(self, local: Local) -> tuple[Any, Any]:
        """Return the source for loads as written, and for those that are split."""
        rows = self.inputs.rows
        held = getattr(rows, "__dict__", {})
        replaced = {name: value for name, value in self._probed.items() if held.get(name) is not value}
        if replaced.keys() != local.replaced:
            pinned, split = replaced | quiet_transforms(rows, replaced), self.split
            splitting = split and splitting_view(rows, split.point.name, split.pipeline.transform, pinned)
            local.views, local.replaced = (view_of(rows, pinned), splitting), set(replaced)
        return local.views

    def _give_up(self, slot: int, fault: str, remedy: str = "", *, for_good: bool = True) -> None:
        """Leave a sample to the fallback from its next read on."""
        if self.is_spent:
            return
        if for_good and (fallback := self.fall_back()):
            fallback.mark(slot)
        if self._warning.is_due(self.store.state):
            files = f" {about_files(None)}" if for_good else ""
            warn(
                f"{self.describe(slot)} is not cached, and is loaded as written at every read: for it, "
                f"__getitem__ {fault}.{files}{remedy}"
            )
