"""What `Loader`, `warm` and `stats` need of a dataset. They use nothing else of it.

The names start with an underscore and are unusual, because users subclass these datasets.
"""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.stage import Stage
from onecopy.errors import OutOfRangeError, UnsupportedError

Indices = NDArray[np.int64]
Transform = Callable[[Any], Any]
NO_SLOT = -1
LeafT = TypeVar("LeafT", bound="CachedLeaf")


class StagedDataset(Dataset[Any], ABC):
    """A dataset of ours. Its `__getitem__` gets a sample from a cache or a dataset, and runs its stage."""

    _on_error: str = "raise"

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _stage(self) -> Stage:
        """Return what it does to each sample. A later assignment to the dataset leaves that unchanged."""


class CachedLeaf(StagedDataset):
    """A dataset that reads one cache."""

    _machine_cache: SampleCache

    def _reads_its_cache(self) -> bool:
        """Return False if the user has put a loader of their own in the cache's place."""
        return True

    def _counted_cache(self) -> SampleCache:
        """Return what `warm` fills and `stats` counts."""
        return self._machine_cache

    def _expect_other_indices(self) -> None:
        """Get ready for workers that read by indices which are no integers."""

    def _locate(self, indices: Indices) -> tuple[Indices, list[Any] | None]:
        """Return the slot of each of some samples, or `NO_SLOT`, and their labels if the cache has none.

        With labels, the stage starts from (what the slot holds, label).
        """
        return indices, None

    def _slots(self, indices: Indices | None) -> Indices | None:
        """Return the slots behind some samples. None stands for all, in both directions.

        A sample that has no slot is left out.
        """
        return indices

    def _title(self) -> str:
        """Name the data in a way that holds on any machine, so that a checkpoint can be matched to it."""
        return self._machine_cache.name

    def _portable_facts(self) -> dict[str, object]:
        """Return what two machines must agree on to share samples, by the words for each in a message.

        Text is shown in the message, and bytes are not. None contradicts nothing.
        """
        return {"version=": self._machine_cache.store.segment.identity.version.encode()}

    def _portable_tables(self) -> dict[str, object]:
        """Return the per-sample tables that machines must agree on. Paths in them may be mounted anywhere."""
        return {}

    def _duplicate(self: LeafT) -> LeafT:
        twin = copy.copy(self)
        twin._machine_cache = self._machine_cache.duplicate()
        return twin

    @abstractmethod
    def _bare(self) -> CachedLeaf:
        """Return a duplicate that runs no transform on what is cached."""

    def close(self) -> None:
        """Let go of the cache. Its memory is returned once nothing else on the machine uses it."""
        self._machine_cache.store.close()


def is_integer(index: Any) -> bool:
    try:
        operator.index(index)
    except TypeError:
        return False
    return True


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
