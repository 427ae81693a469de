"""Caching what the user's own `loader` returns."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.table import FileTable, local_info
from onecopy.datasets.images.options import FileLoader, ImageOptions
from onecopy.datasets.images.own_loader.probes import knows_loader
from onecopy.errors import UnsupportedError, warn
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.evidence import unhashed
from onecopy.identity.guard import Guard
from onecopy.memory import codec
from onecopy.memory.codec import encode_sample
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import State, is_first
from onecopy.memory.stores.keyed import ListedStore
from onecopy.storage.base import FileInfo


class Loaded(NamedTuple):
    parts: list[Buffer]
    info: FileInfo | None  # None if the result may not be stored


class CustomLoaderCache(ImageCache):
    """Holds whatever the loader returns. The loader is the user's code, so it gets a process to itself."""

    thread_safe = False

    def __init__(
        self, store: ListedStore, files: FileTable, options: ImageOptions, loader: FileLoader
    ) -> None:
        super().__init__(store, files, options)
        self._loader = loader
        self._may_store = not isinstance(store, ListedStore) or knows_loader(
            store.keyed.segment.identity.note
        )
        self._guard = Guard(
            Dependencies(loader, inspect_value=unhashed).functions, [loader], allow_random=False
        )

    def decode(self, slot: int, payload: Bytes) -> object:
        return super().decode(slot, payload) if self.image_store.store == "jpeg" else codec.decode(payload)

    def decode_lazily(self, slot: int, payload: Bytes) -> object:
        if self.image_store.store == "jpeg":
            return super().decode_lazily(slot, payload)
        return codec.decode_to_pixels(payload)

    def put_fetched(self, slot: int, fetched: Loaded) -> list[Buffer]:  # type: ignore[override]
        if self._may_store and fetched.info is not None:
            self._put(slot, fetched.parts, fetched.info)
        elif not self._may_store and is_first(self.store.state, State.WARNED):
            warn(
                f"loader= failed for every file that was tried when {self.name!r} was opened, so its results "
                "are not cached. If it is a method, set the attributes that it reads before calling "
                "super().__init__()."
            )
        return fetched.parts

    def _load_unlisted(self, path: str) -> object:
        return self.image_store.resized(self._loader(self.files.root.for_loader(path)))

    def _from_storage(self, slot: int) -> Loaded:
        root, location = self.files.root, self.path(slot)
        path, before = root.for_loader(self.files.paths[slot]), local_info(location)
        call = self._guard.run(self._loader, path)
        if call.drew and is_first(self.store.state, State.UNSTORED):
            warn(
                f"loader= drew random numbers from {call.drew} for {self.describe(slot)}, so such loads are "
                "not cached. Move the random steps to transform=."
            )
        # The file, or a link on the way to it, may have changed during the call.
        is_same = before == local_info(location) and path == root.for_loader(self.files.paths[slot])
        return Loaded(self._encode(call.result), before if is_same and call.repeats else None)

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
