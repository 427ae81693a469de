"""What `Loader` asks for."""

from typing import Any, NamedTuple


class BatchTask(NamedTuple):
    """One batch to make."""

    indices: list[Any]
    position: int  # of its first sample among this rank's in the epoch
    key: bytes  # of the pass's randomness
