"""How many loads may run at once, so that the samples in flight fit the memory."""

from __future__ import annotations

import math
import threading
import time
from itertools import islice

import numpy as np
import torch
from PIL import Image

from onecopy.memory.budget import InFlight, spare_ram_bytes
from onecopy.system.cpus import ranks_on_machine

# What any load may turn out to need, whatever those before it did: a 24-megapixel photo takes 200 MB.
_UNFORESEEN_BYTES = 256 << 20
_COPIES = 3  # of a sample, while it is read, converted and encoded
_FORGETTING = 0.99  # for each sample, so that one giant does not slow the whole fill
_SECONDS_BETWEEN_CHECKS = 0.25
_MOST_PARTS_MEASURED = 64


class Concurrency:
    """Follows the sizes of recent samples, and keeps room for them out of the caches' budget.

    With `sizes_known`, each load is noted before it starts, so no room is left for surprises.
    """

    def __init__(self, most: int, *, sizes_known: bool = False) -> None:
        self.most = most
        self.sample_bytes = 0.0  # of the largest of late, or 0 before the first
        self._sizes_known = sizes_known
        self._reserved: InFlight | None = None
        self._reserved_for = 0.0
        self._with_surprises = most
        self._next_check = -math.inf
        self._lock = threading.Lock()

    def note(self, nbytes: int) -> None:
        with self._lock:
            self.sample_bytes = max(nbytes, self.sample_bytes * _FORGETTING)
            if self.sample_bytes > self._reserved_for:
                self._release()
                self._reserved_for = 2 * self.sample_bytes
                self._reserved = InFlight(int(self.most * _COPIES * self._reserved_for))

    def allowed(self) -> int:
        if not self._sizes_known and time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
            self._with_surprises = spare_ram_bytes(0.25) // (ranks_on_machine() * _UNFORESEEN_BYTES)
        if (reserved := self._reserved) is not None:
            fitting = int(reserved.nbytes / (_COPIES * self.sample_bytes + 1))
        else:
            fitting = 1 if self._sizes_known else self.most
        return max(1, min(self.most, self._with_surprises, fitting))

    def close(self) -> None:
        with self._lock:
            self._reserved_for = math.inf  # A thread that has been left behind reserves nothing more.
            self._release()

    def _release(self) -> None:
        if self._reserved is not None:
            self._reserved.close()


def estimate_bytes(result: object) -> int:
    """Add up the arrays, tensors, images and bytes in a result, or the first few of many."""
    total, parts = 1, [result]
    for part in islice(parts, _MOST_PARTS_MEASURED):
        if isinstance(part, tuple | list | dict):
            parts += islice(part.values() if isinstance(part, dict) else part, _MOST_PARTS_MEASURED)
        elif isinstance(part, bytes):
            total += len(part)
        elif isinstance(part, Image.Image):
            total += 4 * part.width * part.height
        elif isinstance(part, np.ndarray | torch.Tensor):
            total += math.prod(part.shape) * part.itemsize
    return total
