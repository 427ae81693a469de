"""What every cached dataset has at its leaves: a store of records, and a way to load a missing one."""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from onecopy.errors import (
    ArgumentError,
    OutOfRangeError,
    RandomSourceError,
    SampleError,
    UnsupportedError,
    warn,
)
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.records import RecordStore
from onecopy.sharing import codec

Indices = NDArray[np.int64]
Transform = Callable[[Any], Any]
T = TypeVar("T")
CacheT = TypeVar("CacheT", bound="SampleCache")
LeafT = TypeVar("LeafT", bound="CachedLeaf")

FAILURES_IN_A_ROW = 5


class SampleCache(ABC):
    """Payloads by slot. A miss returns the bytes that a hit will, so the two cannot differ."""

    thread_safe: bool

    def __init__(self, store: RecordStore) -> None:
        self.store = store

    @property
    def name(self) -> str:
        return self.store.segment.identity.name

    @abstractmethod
    def load(self, slot: int) -> Any:
        """The part of a miss that waits for storage. By default it gives the parts of the payload."""

    @abstractmethod
    def describe(self, slot: int) -> str:
        """Name a sample for an error message."""

    def read(self, slot: int) -> Bytes:
        payload = self.store.read(slot)
        return codec.join(self.fill(slot)) if payload is None else payload

    def fetch(self, slot: int) -> Any:
        return self.attempt(slot, self.load, slot)

    def keep(self, slot: int, fetched: Any) -> list[Buffer]:
        """The rest of a miss: store what was fetched, and return the parts of its payload."""
        self.store.put(slot, fetched)
        return fetched  # type: ignore[no-any-return]

    def fill(self, slot: int) -> list[Buffer]:
        return self.keep(slot, self.fetch(slot))

    def attempt(self, slot: int, function: Callable[..., T], *arguments: Any, discard: bool = False) -> T:
        """Call a function for a sample. If it raises, the sample has failed."""
        try:
            return function(*arguments)
        except (RandomSourceError, MemoryError):
            raise
        except Exception as error:
            raise self.failure(slot, error, discard=discard) from error

    def failure(self, slot: int, cause: Exception, *, discard: bool) -> SampleError:
        self.store.mark_failed(slot, discard=discard)
        return load_error(self.describe(slot), cause)

    def duplicate(self: CacheT) -> CacheT:
        """Return a handle of the same cache that closes on its own."""
        twin = copy.copy(self)
        twin.store = self.store.duplicate()
        return twin


class CachedLeaf(Dataset[Any], ABC):
    """A dataset that reads one cache."""

    _cache: SampleCache
    _on_error: str = "raise"

    @abstractmethod
    def __len__(self) -> int: ...

    def _slots(self, indices: Indices | None) -> Indices | None:
        """Return the slots behind some samples. None stands for all, in both directions."""
        return indices

    def _title(self) -> str:
        """Name the data in a way that holds on any machine, so that a checkpoint can be matched to it."""
        return self._cache.name

    def _duplicate(self: LeafT) -> LeafT:
        twin = copy.copy(self)
        twin._cache = self._cache.duplicate()
        return twin

    @abstractmethod
    def _bare(self) -> CachedLeaf:
        """Return a duplicate that runs no transform on what is cached."""

    def close(self) -> None:
        """Let go of the cache. Its memory is returned once nothing else on the machine uses it."""
        self._cache.store.close()


_WAY_OUT = " Pass on_error='substitute' to go on without it."


def load_error(what: str, cause: BaseException) -> SampleError:
    if isinstance(cause, UnsupportedError):  # It names its own way out, and is likely to hit every sample.
        return SampleError(f"cannot store {what}: {cause}")
    return SampleError(f"cannot load {what}: {type(cause).__name__}: {str(cause).rstrip('.')}.{_WAY_OUT}")


def warn_of_failure(error: SampleError, consequence: str) -> None:
    warn(f"{str(error).removesuffix(_WAY_OUT)} {consequence}")


def check_on_error(on_error: str) -> str:
    if on_error not in ("raise", "substitute"):
        raise ArgumentError(f"on_error is {on_error!r}. It must be 'raise' or 'substitute'.")
    return on_error


def check_index(index: Any, length: int) -> int:
    try:
        position = operator.index(index)
    except TypeError:
        raise UnsupportedError(
            f"a cached dataset takes one integer index, not a {type(index).__name__}. "
            "Use torch.utils.data.Subset to pick several samples."
        ) from None
    if not -length <= position < length:
        raise OutOfRangeError(f"index {position} is out of range for a dataset of {length} samples")
    return position + length if position < 0 else position


def read_or_substitute(read: Callable[..., T], index: int, length: int, *arguments: Any) -> T:
    """Read a sample or, failing that, the next that loads: in a sorted dataset, one of the same class."""
    attempts = min(FAILURES_IN_A_ROW, length)
    for step in range(attempts - 1):
        try:
            return read((index + step) % length, *arguments)
        except SampleError as error:
            warn_of_failure(error, "The next sample takes its place.")
    try:
        return read((index + attempts - 1) % length, *arguments)
    except SampleError as error:
        raise SampleError(
            f"{attempts} samples in a row have failed from index {index} on, so the source itself seems "
            f"broken. Check its storage. The last error: {str(error).removesuffix(_WAY_OUT)}"
        ) from error
