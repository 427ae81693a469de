"""What `Loader` asks for."""

from typing import Any, NamedTuple

from onecopy.datasets.leaf import Indices


class BatchTask(NamedTuple):
    """One batch to make."""

    indices: list[Any]
    position: int  # of its first sample among this rank's in the epoch
    key: bytes = b""  # of the pass's randomness
    held_keys: tuple[bytes, ...] = ()  # for the generators that the dataset holds
    array: Indices | None = None  # the same indices, if the order was computed as an array
