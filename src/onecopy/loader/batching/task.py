"""What `Loader` asks for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class BatchTask(NamedTuple):
    """One batch to make."""

    indices: Sequence[Any]  # a list or, to spare small rows an object for each, a `memoryview` of int64
    position: int  # of its first sample among this rank's in the epoch
    key: bytes = b""  # of the pass's randomness
    held_keys: tuple[bytes, ...] = ()  # for the generators that the dataset holds

    def listed(self) -> BatchTask:
        """Return it as a worker can be sent it, and as a dataset's `__getitems__` expects it."""
        return self._replace(indices=list(self.indices))
