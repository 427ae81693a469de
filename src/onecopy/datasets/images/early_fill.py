"""Caching a tar's images while it is listed, since listing it reads all of it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from torchvision.datasets.folder import IMG_EXTENSIONS

from onecopy.datasets.images.files.table import encoded
from onecopy.datasets.images.opening import store_identity
from onecopy.datasets.images.options import ImageOptions
from onecopy.identity.files import path_digest
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.keyed import KeyedStore
from onecopy.storage.archives.archive import Archive
from onecopy.storage.base import FileInfo, is_hidden
from onecopy.system.cpus import cpus_for_process
from onecopy.system.threads import ThreadPool

LEAST_ARCHIVE_BYTES = 64 << 20  # A smaller one is listed in a moment.
_MOST_WAITING = 256
_MOST_THREADS = 8


class EarlyFill:
    """Stores members as a listing passes them, with the cores that wait for the storage meanwhile.

    It never holds the listing up: what it has no time for, or cannot load, is left to `warm`. It stores
    nothing unless all of the archive fits, since a sampler may want only a part.
    """

    def __init__(self, options: ImageOptions) -> None:
        self._options = options
        self._store: KeyedStore | None = None
        self._is_off = options.loader is not None or options.image_store.store != "file"
        self._pool = ThreadPool(min(cpus_for_process(), _MOST_THREADS))
        self._places = threading.Semaphore(_MOST_WAITING)

    def __call__(self, archive: Archive, path: str, read: Callable[[], tuple[Bytes, FileInfo]]) -> None:
        steps = path.split("/")
        if self._is_off or len(steps) < 2 or any(map(is_hidden, steps)):
            return
        store = self._open(archive) if path.lower().endswith(IMG_EXTENSIONS) else None
        if store is not None and self._places.acquire(blocking=False):
            stored = self._pool.submit(self._put, store, archive.full_path(path), read)
            stored.add_done_callback(lambda _: self._places.release())

    def close(self) -> None:
        """Call it once the dataset holds the store."""
        self._pool.close()
        if self._store is not None:
            self._store.close()

    def _open(self, archive: Archive) -> KeyedStore | None:
        if self._store is None:
            placement, nbytes = self._options.placement, archive.nbytes
            if LEAST_ARCHIVE_BYTES <= nbytes <= (placement.max_bytes or 2 * nbytes) / 1.1:
                self._store = KeyedStore.open(store_identity(archive.name, self._options), placement)
            self._is_off = self._store is None or self._store.segment.spare_bytes(1.0) < 2 * nbytes
        return None if self._is_off else self._store

    def _put(self, store: KeyedStore, name: str, read: Callable[[], tuple[Bytes, FileInfo]]) -> None:
        data, info = read()
        parts = self._options.image_store.from_file(data)
        store.put(path_digest(name), parts, info.stamp, encoded(name))
