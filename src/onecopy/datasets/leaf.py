"""What `Loader`, `warm` and `stats` need of a dataset. They use nothing else of it.

The names start with an underscore and are unusual, because users subclass these datasets.
"""

from __future__ import annotations

import copy
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from onecopy.datasets.reader import Reader
from onecopy.datasets.sample_cache import SampleCache
from onecopy.errors import OutOfRangeError, UnsupportedError

Indices = NDArray[np.int64]
Transform = Callable[[Any], Any]
LeafT = TypeVar("LeafT", bound="CachedLeaf")


class Readable(Dataset[Any], ABC):
    """A dataset of ours. Its `__getitem__` is `_read_through(current_reader.get(), index)`."""

    _on_error: str = "raise"

    @abstractmethod
    def __len__(self) -> int: ...

    def _read_through(self, reader: Reader, index: int) -> Any:
        """Return a sample, using `reader` for every step. This checks the index, and substitutes."""
        raise NotImplementedError

    def _after_cache(self) -> list[Callable[..., Any]]:
        """Return what `_read_through` passes to `reader.transform`, in order: the very same objects."""
        raise NotImplementedError


class CachedLeaf(Readable):
    """A dataset that reads one cache."""

    _machine_cache: SampleCache

    def _slots(self, indices: Indices | None) -> Indices | None:
        """Return the slots behind some samples. None stands for all, in both directions.

        A sample that has no slot is left out.
        """
        return indices

    def _batch_labels(self, indices: Indices) -> Sequence[Any] | Indices | None:
        """Return the labels of some samples, if each sample is (transformed image, label), else None.

        Only a dataset whose labels lie outside its cache has these. They come before `target_transform`.
        """
        return None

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
