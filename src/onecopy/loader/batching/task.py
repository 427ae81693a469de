"""What `Loader` asks for."""

from typing import Any, NamedTuple


class BatchTask(NamedTuple):
    """One batch to make."""

    indices: list[Any]
    position: int  # of its first sample among this rank's in the epoch
    key: bytes = b""  # of the pass's randomness
    held_keys: tuple[bytes, ...] = ()  # for the generators that the dataset holds
