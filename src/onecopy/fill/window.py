"""How many samples may be in flight at once, so that they fit the memory."""

from __future__ import annotations

import math
import threading
import time
from itertools import islice

import numpy as np
import torch
from PIL import Image

from onecopy.attributes import ATOMS, members
from onecopy.memory.budget import InFlight, spare_ram_bytes
from onecopy.system.cpus import ranks_on_machine

# What any load may turn out to need, whatever those before it did: a 24-megapixel photo takes 200 MB.
_UNFORESEEN_BYTES = 256 << 20
_COPIES = 3  # of a sample, while it is read, converted and encoded
_FORGETTING = 0.99  # for each sample, so that one giant does not slow the whole fill
_SECONDS_BETWEEN_CHECKS = 0.25


class Window:
    """Follows the sizes of recent samples, and keeps room for up to `most` out of the caches' budget."""

    def __init__(self, most: int, *, most_bytes: float = math.inf, copies: int = _COPIES) -> None:
        self.most = most
        self.sample_bytes = 0.0  # of the largest of late, or 0 before the first
        self._most_bytes = most_bytes
        self._copies = copies
        self._reserved: InFlight | None = None
        self._reserved_for = 0.0
        self._lock = threading.Lock()

    def note(self, nbytes: int) -> None:
        with self._lock:
            self.sample_bytes = max(nbytes, self.sample_bytes * _FORGETTING)
            if self.sample_bytes > self._reserved_for:
                self._release()
                self._reserved_for = 2 * self.sample_bytes
                wanted = min(self.most * self._copies * self._reserved_for, self._most_bytes)
                self._reserved = InFlight(int(wanted))

    def allowed(self) -> int:
        """Return how many samples fit. That is one until a size is known."""
        if (reserved := self._reserved) is None:
            return 1
        return max(1, min(self.most, int(reserved.nbytes / (self._copies * self.sample_bytes + 1))))

    def close(self) -> None:
        with self._lock:
            self._reserved_for = math.inf  # A thread that has been left behind reserves nothing more.
            self._release()

    def _release(self) -> None:
        if self._reserved is not None:
            self._reserved.close()


class LoadWindow(Window):
    """For whole loads, whose sizes show only when they end. Each is left room for a surprise."""

    _with_surprises = 1
    _next_check = -math.inf

    def allowed(self) -> int:
        if time.monotonic() > self._next_check:
            self._with_surprises = spare_ram_bytes(0.25) // (ranks_on_machine() * _UNFORESEEN_BYTES)
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
        return max(1, min(self._with_surprises, super().allowed() if self.sample_bytes else self.most))


def bytes_held(value: object, most_parts: int = 64) -> int:
    """Add up the arrays, tensors, images and bytes in a value, or the first of many. It is at least 1."""
    total, parts, seen = 1, [value], set()
    for part in islice(parts, most_parts):
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, tuple | list | dict):
            parts += islice(part.values() if isinstance(part, dict) else part, most_parts)
        elif isinstance(part, bytes | bytearray):
            total += len(part)
        elif isinstance(part, np.ndarray | memoryview):
            total += part.nbytes
        elif type(part) in ATOMS:
            continue
        elif isinstance(part, torch.Tensor):
            total += part.nbytes if part.layout == torch.strided else 0
        elif isinstance(part, Image.Image):
            total += 4 * part.width * part.height
        else:
            parts += (item for _, item in members(part))
    return total
