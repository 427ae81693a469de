"""Images cached by file. An image dataset's `loader` is one of these."""

from __future__ import annotations

import os

from onecopy.datasets.failures import load_error
from onecopy.datasets.images.files.dead_records import remove_dead_records
from onecopy.datasets.images.files.table import NO_FILE, FileTable
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.leaf import NO_SLOT
from onecopy.datasets.sample_cache import CacheT, SampleCache
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.segments.header import State, is_first
from onecopy.memory.stores.keyed import ListedStore
from onecopy.storage.base import FileInfo, Storage
from onecopy.transforms.imaging.decode import open_rgb


class ImageCache(SampleCache):
    """Reads and decodes files itself, so any number of threads may fill it."""

    thread_safe = True
    store: ListedStore

    def __init__(self, store: ListedStore, files: FileTable, options: ImageOptions) -> None:
        super().__init__(store)
        self.files = files
        self.options = options
        self.image_store = options.image_store

    def __copy__(self: CacheT) -> CacheT:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> ImageCache:
        return self.duplicate()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if isinstance(self.files.shared_rows, list):  # A worker process gets shared ones.
            from onecopy.migrations import image_pickles

            image_pickles.upgrade_second(self)

    def _fingerprint_(self) -> object:
        return self.image_store, self.options.version, self.options.loader, self.files.digest

    @property
    def storage(self) -> Storage:
        return self.files.root.storage

    @property
    def reads_storage_itself(self) -> bool:  # type: ignore[override]
        return self.thread_safe or not self.files.root.local  # A loader may raise anything.

    @property
    def is_used(self) -> bool:
        """False while a user's loader runs as written."""
        return True

    def follow(self) -> None:
        """Take another store, if what a user's loader reads has changed."""

    def path(self, slot: int) -> str:
        return self.files.location(slot)

    def __call__(self, path: str | os.PathLike[str]) -> object:
        """Return a file's image. One that is not part of the dataset is loaded, but not cached."""
        slot, path = self.files.slot_of(path), os.fsdecode(path)
        if slot != NO_SLOT:
            return self.load(slot)
        try:
            return self._load_unlisted(path)
        except Exception as error:
            raise load_error(repr(self.files.root.full_name(path)), error) from error

    def decode(self, slot: int, payload: Bytes) -> object:
        return self.attempt(slot, self.image_store.to_image, payload, discard=True)

    def decode_lazily(self, slot: int, payload: Bytes) -> object:
        return self.attempt(slot, self.image_store.to_lazy_image, payload, discard=True)

    def describe(self, slot: int) -> str:
        return f"{self.files.full_path(slot)!r} (sample {slot})"

    def put_fetched(self, slot: int, fetched: tuple[Bytes, FileInfo]) -> list[Buffer]:
        data, info = fetched
        parts = self.attempt(slot, self.image_store.from_file, data)
        self._put(slot, parts, info)
        return parts

    def _load_unlisted(self, path: str) -> object:
        return self.image_store.resized(open_rgb(self.storage.read(self.files.root.locate(path))[0]))

    def _from_storage(self, slot: int) -> object:
        # After a failure the file may have been repaired, so what the listing said no longer holds.
        listed = None if self.store.has_failed(slot) else self.files.listed_info(slot)
        return self.storage.read(self.path(slot), listed, drop_pages=not self.store.full)

    def _put(self, slot: int, parts: list[Buffer], info: FileInfo) -> None:
        self.files.has_links |= info.is_link
        listed = None if isinstance(self.store, ListedStore) else self.files.listed_info(slot)
        if listed is None or listed.stamp == info.stamp:  # Format 1 holds the files as they were listed.
            self.store.put(slot, parts, stamp=info.exact or NO_FILE)
        # Now, since a list's constructor may look at only 8 files.
        if is_first(self.store.state, State.TIDIED):
            remove_dead_records(self.store.keyed, self.storage)
