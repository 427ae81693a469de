"""A store of records, and a way to load a missing one."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from onecopy.datasets.failures import load_error
from onecopy.errors import MissingError, RandomSourceError, SampleError, StorageError
from onecopy.memory import codec
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.stores.log import Integers
from onecopy.memory.stores.records import RecordStore
from onecopy.readers.file_cache import FileCache
from onecopy.storage.base import Storage
from onecopy.transforms.everywhere import not_fusing

T = TypeVar("T")
CacheT = TypeVar("CacheT", bound="SampleCache")


class SampleCache(ABC):
    """Payloads by slot. A miss returns the bytes that a hit will, so the two cannot differ.

    A miss has two halves, which may run on different threads: `fetch` waits for storage, and `put_fetched`
    needs a core.
    """

    thread_safe: bool
    reads_storage_itself = False  # Then a fault of the whole storage is no sample's, and gets no substitute.
    holds_samples = True  # Otherwise its records only say which samples have their files cached.

    def __init__(self, store: RecordStore) -> None:
        self.store = store

    @property
    def name(self) -> str:
        return self.store.segment.identity.name

    @property
    def storage(self) -> Storage | None:
        """Where the files lie, if each sample is one. A fill then reads them in the order that suits it."""
        return None

    @property
    def file_cache(self) -> FileCache | None:
        """Where the files lie of the samples that are loaded as written."""
        return None

    @property
    def full(self) -> bool:
        """Whether a fill would gain nothing."""
        return self.store.full

    def path(self, slot: int) -> str:
        """Return a sample's file in `storage`."""
        raise NotImplementedError

    @abstractmethod
    def _from_storage(self, slot: int) -> Any:
        """Return what `put_fetched` takes: unless that is overridden, the parts of the payload."""

    @abstractmethod
    def describe(self, slot: int) -> str:
        """Name a sample for an error message."""

    def confirm(self, slot: int, hits: int = 1) -> bool:
        """Count hits, of which one is `slot`. Return False if a check of that one has dropped them all."""
        return True

    def decode(self, slot: int, payload: Bytes) -> Any:
        """Return the value that a payload holds. It may keep `payload`, which is the caller's own."""
        return codec.decode(payload)

    def decode_lazily(self, slot: int, payload: Bytes) -> Any:
        """Like `decode`, but a PIL image may come as `codec.Pixels` or as a `Jpeg`, with no work done on it.

        `payload` may be a read-only view of the cache.
        """
        return codec.decode_to_pixels(payload)

    def load(self, slot: int) -> Any:
        """Return a slot's value, from a hit or a miss."""
        payload = self.store.read(slot)
        return self.decode(slot, codec.join(self.fill(slot)) if payload is None else payload)

    def fill_in_bulk(  # noqa: B027 (most caches have no such way)
        self, slots: Integers | None, workers: int | None, is_stopped: Callable[[], bool]
    ) -> None:
        """Store those of some slots, or of all, for which there is a quicker way than one miss each."""

    def fill(self, slot: int) -> list[Buffer]:
        """Run a whole miss, and return the parts of the payload."""
        return self.put_fetched(slot, self.fetch(slot))

    def fetch(self, slot: int) -> Any:
        try:
            with not_fusing():
                return self.attempt(slot, self._from_storage, slot)
        except SampleError as error:
            if self.reads_storage_itself and isinstance(error.__cause__, StorageError | MissingError):
                raise error.__cause__ from None
            raise

    def put_fetched(self, slot: int, fetched: Any) -> list[Buffer]:
        self.store.put(slot, fetched)
        return fetched  # type: ignore[no-any-return]

    def attempt(self, slot: int, function: Callable[..., T], *arguments: object, discard: bool = False) -> T:
        """Call a function for a sample. If it raises, the sample has failed."""
        try:
            return function(*arguments)
        except (RandomSourceError, MemoryError):
            raise
        except Exception as error:
            self.store.mark_failed(slot, discard=discard)
            raise load_error(self.describe(slot), error) from error

    def duplicate(self: CacheT) -> CacheT:
        """Return a handle of the same cache that closes on its own."""
        twin = copy.copy(self)
        twin.store = self.store.duplicate()
        return twin
