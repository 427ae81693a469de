"""Buffers that are used again once every view of them has been dropped.

Fresh memory costs more than the pixels that go into it, because each page is a fault.

1. A buffer is handed out only while no array or tensor refers to it.
2. The buffers that a `Recycler` owns, idle or not, take at most `limit_bytes`. Beyond that it gives up the
   idle ones, and then those that were taken longest ago, which are freed with their last view.
3. Dropping a view runs no Python code, in which a Ctrl-C would be swallowed.
"""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Bytes = NDArray[np.uint8]


class _Memory(threading.local):
    """Where the batch that a thread is making wants to lie. Each function gets a number of bytes."""

    for_result: Callable[[int], Bytes] | None = None
    for_sample: Callable[[int], tuple[Bytes, Bytes] | None] | None = None
    joins: Any = None  # what serves the stacks of the user's `collate_fn`


batch_memory = _Memory()

os.register_at_fork(after_in_child=lambda: vars(batch_memory).clear())


def empty_sample(shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return memory for a sample, which may lie in its batch: an array to write, and one to hand out then."""
    take = batch_memory.for_sample
    if take is None or (slot := take(math.prod(shape) * np.dtype(dtype).itemsize)) is None:
        return (array := np.empty(shape, dtype)), array
    return np.ndarray(shape, dtype, slot[0]), np.ndarray(shape, dtype, slot[1])


class Lease:
    """The base of every view of one use of a buffer. A weak reference to it tells when the use is over."""

    def __init__(self, memory: Bytes, nbytes: int) -> None:
        self.memory = memory
        self.__array_interface__ = {"data": (memory.ctypes.data, False), "shape": (nbytes,), "typestr": "|u1"}


class _Buffer(NamedTuple):
    memory: Bytes
    lease: weakref.ref[Lease]


class Recycler:
    """Hands out buffers from `allocate`, to any thread."""

    def __init__(self, allocate: Callable[[int], Bytes]) -> None:
        self.limit_bytes = 0
        self._allocate = allocate
        self._owned: dict[int, _Buffer] = {}  # by address, in the order in which they were last taken
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Lease:
        """Return a lease of `nbytes`, which `np.asarray` turns into an array."""
        with self._lock:
            idle = (memory for memory, lease in self._owned.values() if lease() is None)
            memory = min((each for each in idle if nbytes <= len(each) <= 2 * nbytes), key=len, default=None)
            if memory is None:
                self._shrink_to(self.limit_bytes - nbytes)
                memory = self._allocate(nbytes)
            self.disown(memory)
            lease = Lease(memory, nbytes)
            self._owned[memory.ctypes.data] = _Buffer(memory, weakref.ref(lease))
            return lease

    def disown(self, memory: Bytes) -> None:
        """Never hand this buffer out again."""
        with self._lock:
            self._owned.pop(memory.ctypes.data, None)

    def drop_idle(self) -> None:
        with self._lock:
            self._owned = {at: buffer for at, buffer in self._owned.items() if buffer.lease() is not None}

    def addresses(self) -> set[int]:
        """Return where the buffers that may be handed out again begin."""
        with self._lock:
            return set(self._owned)

    def _shrink_to(self, nbytes: int) -> None:
        excess = sum(len(buffer.memory) for buffer in self._owned.values()) - nbytes
        for memory, _ in sorted(self._owned.values(), key=lambda buffer: buffer.lease() is not None):
            if excess <= 0:
                return
            self.disown(memory)
            excess -= len(memory)
