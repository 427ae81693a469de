"""Caching what the user's own `loader` returns.

1. A store holds the results of one state of what the loader reads. A change leads to another store.
2. The loader runs as written if it changes that state itself, if stores keep being left before their first
   hit, or if checks have dropped the results twice.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.table import FileTable, local_info
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.own_loader.files import LoaderFiles
from onecopy.datasets.images.own_loader.probes import LoaderProbes, knows_loader
from onecopy.errors import RandomSourceError, UnsupportedError, warn
from onecopy.identity import passes
from onecopy.identity.checks import Checks
from onecopy.identity.dependencies import UNBOUND, Dependencies
from onecopy.identity.evidence import Evidence
from onecopy.identity.guard import Guard
from onecopy.identity.inputs import Inputs
from onecopy.memory import codec
from onecopy.memory.codec import encode_sample
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import MOST_DROPS, State, is_first
from onecopy.memory.stores.keyed import ListedStore
from onecopy.readers.libraries import is_reader
from onecopy.storage.base import FileInfo

OpenStore = Callable[[FileTable, ImageOptions, LoaderProbes], ListedStore]

_MOST_UNUSED_STORES = 2


class Loaded(NamedTuple):
    parts: list[Buffer]
    info: FileInfo | None  # None if the result may not be stored


class CustomLoaderCache(ImageCache):
    """Holds whatever the loader returns. The loader is the user's code, so it gets a process to itself."""

    thread_safe = False
    _inputs: Inputs | None  # None in a copy with a loader of its own, which compares `_evidence` first

    def __init__(
        self,
        store: ListedStore,
        files: FileTable,
        options: ImageOptions,
        probes: LoaderProbes,
        reopen: OpenStore,
    ) -> None:
        super().__init__(store, files, options)
        self._loader, self.scope, self._open_store = probes.loader, probes.scope, reopen
        self._checks = Checks(are_on=not is_reader(probes.loader) and not LoaderFiles(files).is_stream)
        self._unused_stores = 0  # that were left in a row with no hit
        self._is_random = False
        self._turn, self._has_changed = passes.turn, False  # since a pass last began
        self._pass, self._stored = passes.current, self.store.verdicts[State.STORED]
        self._watch(probes.dependencies).absorb()  # Its trials may have opened a file.

    def __copy__(self) -> CustomLoaderCache:
        twin = super().__copy__()
        vars(twin).update(_inputs=self._inputs and self._inputs.of_copy(UNBOUND))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> CustomLoaderCache:
        self.follow()
        memo[id(self)] = twin = self.duplicate()
        with suppress(Exception):  # One that cannot be copied is shared.
            if (loader := copy.deepcopy(self._loader, memo)) is not self._loader:
                vars(twin).update(self.__getstate__(), store=twin.store, _loader=loader)
                twin.options = replace(self.options, loader=loader)
        return twin

    def __getstate__(self) -> dict[str, object]:
        self.follow()
        evidence = Evidence.of(Dependencies(self._loader)).digest
        return {**vars(self), "_inputs": None, "_guard": None, "_pass": None, "_evidence": evidence}

    @property
    def is_used(self) -> bool:
        is_dropped = self.store.verdicts[State.DROPS] >= MOST_DROPS
        return not (is_dropped or self._is_random or self._unused_stores >= _MOST_UNUSED_STORES)

    def follow(self) -> None:
        is_new_pass, self._pass = self._pass is not passes.current, passes.current
        if (inputs := self._inputs) is None:
            self._watch(found := Dependencies(self._loader))
            if Evidence.of(found).digest != vars(self).pop("_evidence"):
                self._reopen()
        elif is_new_pass or not inputs.is_intact():
            stored = self.store.verdicts[State.STORED]
            if changes := inputs.changes(hashing=is_new_pass):
                if stored != self._stored and any(change.is_late for change in changes):
                    self.store.drop(
                        self.store.verdicts[State.DROPS] + 1
                    )  # It may hold results of both states.
                self._reopen()
            elif is_new_pass:
                self._stored = stored
        if self._turn is not passes.turn:
            if not (self._has_changed or passes.in_worker):  # What changed in every pass has come to rest.
                self._unused_stores = min(self._unused_stores, _MOST_UNUSED_STORES - 1)
            self._turn, self._has_changed = passes.turn, False

    def load(self, slot: int) -> object:
        if self._unused_stores < _MOST_UNUSED_STORES or self._pass is not passes.current:
            self.follow()
        if not self.is_used:
            return self.attempt(slot, self._run, self._load_unlisted, self.files.paths[slot])
        payload = self.store.read(slot)
        if payload is None or not self.confirm(slot):
            payload = codec.join(self.fill(slot))
        return self.decode(slot, payload)

    def confirm(self, slot: int, hits: int = 1) -> bool:
        store = self.store
        if not self._checks.is_due(store.segment.identity.key, hits):
            return True

        def read() -> object:
            if (payload := store.read(slot)) is None:
                raise LookupError(slot)
            return self.decode(slot, payload)

        def load() -> object:
            with self._reachable(self.files.paths[slot]) as path:
                return self.decode(slot, codec.join(self._encode(self._guard.check(self._loader, path))))

        self.follow()
        held = (store.keyed if isinstance(store, ListedStore) else store).segment.identity
        # Changes are looked for here, since the check's thread lacks this one's thread-local values.
        return self.store is store and self._run(
            self._checks.confirm, self.describe(slot), read, load, store.verdicts, store.drop, held
        )

    def decode(self, slot: int, payload: Bytes) -> object:
        return super().decode(slot, payload) if self.image_store.store == "jpeg" else codec.decode(payload)

    def decode_lazily(self, slot: int, payload: Bytes) -> object:
        if self.image_store.store == "jpeg":
            return super().decode_lazily(slot, payload)
        return codec.decode_to_pixels(payload)

    def put_fetched(self, slot: int, fetched: Loaded) -> list[Buffer]:  # type: ignore[override]
        if isinstance(self.store, ListedStore) and not knows_loader(self.store.keyed.segment.identity.note):
            if is_first(self.store.state, State.WARNED):
                warn(
                    f"loader= failed for every file that was tried when {self.name!r} was opened, so its "
                    "results are not cached. Construct the dataset again once the files can be read."
                )
        elif fetched.info is not None and self.is_used:
            self._put(slot, fetched.parts, fetched.info)
        return fetched.parts

    def _load_unlisted(self, path: str) -> object:
        with self._reachable(path) as reachable:
            return self.image_store.resized(self._loader(reachable))

    def _reachable(self, path: str) -> AbstractContextManager[str]:
        return LoaderFiles(self.files).reachable(self.files.root.for_loader(path))

    def _from_storage(self, slot: int) -> Loaded:
        self.follow()
        root, location, files = self.files.root, self.path(slot), LoaderFiles(self.files)
        if files.is_copied(path := root.for_loader(self.files.paths[slot])):
            listed = None if self.store.has_failed(slot) else self.files.listed_info(slot)
            with files.copy(path, listed) as (copy, info):
                return self._load(slot, copy, info)
        loaded = self._load(slot, path, before := local_info(location))
        # The file, or a link on the way to it, may have changed during the call.
        is_same = before == local_info(location) and path == root.for_loader(self.files.paths[slot])
        return loaded if is_same else Loaded(loaded.parts, None)

    def _load(self, slot: int, path: str, info: FileInfo) -> Loaded:
        state = self.store.verdicts
        with self._checks.loading(state):
            call = self._run(self._guard.run, self._loader, path)
        if call.drew and is_first(state, State.UNSTORED):
            warn(
                f"loader= drew random numbers from {call.drew} for {self.describe(slot)}, so such loads are "
                "not cached. Move the random steps to transform=."
            )
        return Loaded(self._encode(call.result), info if call.repeats else None)

    def _run(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Call what calls the loader, and see what that does to the state which it reads."""
        try:
            return function(*arguments)
        finally:
            is_watched = self._unused_stores < _MOST_UNUSED_STORES
            for before, later, _ in self._inputs.absorb() if self._inputs and is_watched else ():
                if not (before.is_unset or later.is_handle) and self.store.drop(MOST_DROPS):
                    warn(_as_written(f"changes {before.label}, which it also reads"))

    def _watch(self, found: Dependencies) -> Inputs:
        self._inputs = Inputs(found.values, UNBOUND)
        self._guard = Guard(found.functions, [self._loader], allow_random=False)
        return self._inputs

    def _reopen(self) -> None:
        was_used, probes = self.is_used, LoaderProbes(self.files, self._loader, self.scope)
        if self.store.verdicts[State.HIT]:
            self._unused_stores = 0
        elif self.store.nbytes:
            self._unused_stores += 1
        try:
            # The old one is not closed, since threads may be reading it.
            self.store, self._is_random = self._open_store(self.files, self.options, probes), False
        except RandomSourceError:
            self._is_random = True
        self._stored, self._has_changed = self.store.verdicts[State.STORED], True
        self._watch(probes.dependencies).absorb()
        if was_used and not self.is_used and is_first(self.store.verdicts, State.UNSTORED):
            warn(_as_written("has become random" if self._is_random else "reads a value that keeps changing"))

    def _encode(self, image: Any) -> list[Buffer]:
        store = self.image_store
        if store.size is not None and not (codec.is_image(image) or isinstance(image, torch.Tensor)):
            raise UnsupportedError(
                f"size= resizes PIL images and tensors, and loader= returns {type(image).__name__}.",
                remedy="Resize in the loader, and leave size out.",
            )
        if store.store != "jpeg":
            return encode_sample(store.resized(image))
        if not codec.is_image(image) or image.mode != "RGB":
            raise UnsupportedError(
                "store='jpeg' needs a loader that returns RGB images of Pillow.", remedy="Use store='pixels'."
            )
        return store.from_image(image)


def _as_written(cause: str) -> str:
    return f"loader= {cause}, so it now runs at every read. To cache the files, move that step to transform=."
