"""How many samples may be in flight at once, so that they fit the memory.

1. Samples that wait count by the sizes of recent ones, against a reservation that the caches leave free.
2. A load's size shows only when it ends, and on the way it may take many times that. So each load that runs
   is left room for a surprise in the RAM that is free now, and what loads really take is measured.
3. One load may always run, and the caches leave room for it.
"""

from __future__ import annotations

import math
import threading
import time
from contextlib import AbstractContextManager
from itertools import islice

import numpy as np
import torch
from PIL import Image

from onecopy.attributes import ATOMS, members
from onecopy.fill.footprint import Footprints
from onecopy.memory.budget import InFlight, spare_ram_bytes
from onecopy.system.cpus import ranks_on_machine
from onecopy.system.threads import READS_IN_FLIGHT

# What any load may turn out to need, whatever those before it did: a 24-megapixel photo takes 200 MB.
_UNFORESEEN_BYTES = 256 << 20
_COPIES = 3  # of a sample, while it is read, converted and encoded
_FORGETTING = 0.99  # for each sample, so that one giant does not slow the whole fill
_SECONDS_BETWEEN_CHECKS = 0.25
_STEP_BYTES = 32 << 20  # A smaller change is not worth a new reservation, or a new look at the free RAM.
_ALONE_SECONDS = 1.0  # for which the first load is measured before others join it, unless RAM is ample


class Window:
    """Follows the sizes of recent samples, and keeps room for up to `most` out of the caches' budget."""

    def __init__(self, most: int, *, most_bytes: float = math.inf, copies: int = _COPIES) -> None:
        self.most = most
        self.sample_bytes = 0.0  # of the largest of late, or 0 before the first
        self._most_bytes = most_bytes
        self._copies = copies
        self._reserved: InFlight | None = None
        self._reserved_for = 0.0, 0  # a sample's bytes, and the peak of a load
        self._peak_bytes = 0.0  # of the hungriest load of late
        self._footprints = Footprints(self.note_peak)
        self._first_load_at: float | None = None
        self._spare_bytes, self._next_check, self._bytes_since_check = 0, -math.inf, 0
        self._is_closed = False
        self._lock = threading.Lock()

    def loading(self) -> AbstractContextManager[None]:
        """Enter this around a load in this process, to have it measured."""
        return self._footprints.measuring()

    def note(self, nbytes: int) -> None:
        """Count the result of a load or a read."""
        with self._lock:
            self.sample_bytes = max(nbytes, self.sample_bytes * _FORGETTING)
            self._peak_bytes = max(self._copies * nbytes, self._peak_bytes * _FORGETTING)
            self._bytes_since_check += nbytes
            self._reserve()

    def note_peak(self, nbytes: int) -> None:
        """Count what one load has taken on its way."""
        with self._lock:
            self._peak_bytes = max(nbytes, self._peak_bytes)
            self._reserve()

    def allowed(self) -> int:
        """Return how many samples fit. That is one until a size is known."""
        if (reserved := self._reserved) is None or not self.sample_bytes:
            return 1
        return max(1, min(self.most, int(reserved.nbytes / (self._copies * self.sample_bytes + 1))))

    def loads_allowed(self) -> int:
        """Return how many loads may run at once, each of which stores its own result."""
        return min(self.allowed() if self.sample_bytes else self.most, self.room_for_loads())

    def room_for_loads(self) -> int:
        """Return for how many loads the free RAM has room, however small the samples have been."""
        if self.sample_bytes:
            return self.room_for_surprises()
        self._first_load_at = self._first_load_at or time.monotonic()
        is_alone = time.monotonic() < self._first_load_at + _ALONE_SECONDS
        room = self.room_for_surprises() // 2
        return 1 if is_alone and room < min(self.most, READS_IN_FLIGHT) else max(1, room)

    def room_for_surprises(self) -> int:
        """Return what `room_for_loads` will, once the first load has ended."""
        if time.monotonic() > self._next_check or self._bytes_since_check > _STEP_BYTES:
            self._next_check, self._bytes_since_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS, 0
            self._spare_bytes = spare_ram_bytes(0.25) // ranks_on_machine()
        return max(1, int(self._spare_bytes / max(_UNFORESEEN_BYTES, self._peak_bytes)))

    def close(self) -> None:
        self._footprints.close()
        with self._lock:
            self._is_closed = True  # A thread that has been left behind reserves nothing more.
            self._release()

    def _reserve(self) -> None:
        sample_bytes = self._reserved_for[0]
        sample_bytes = 2 * self.sample_bytes if self.sample_bytes > sample_bytes else sample_bytes
        wanted = sample_bytes, int(self._peak_bytes) // _STEP_BYTES * _STEP_BYTES
        if wanted != self._reserved_for and not self._is_closed:
            self._release()
            self._reserved_for = wanted
            all_bytes = int(min(self.most * self._copies * sample_bytes, self._most_bytes))
            self._reserved = InFlight(all_bytes, needed_bytes=wanted[1])

    def _release(self) -> None:
        if self._reserved is not None:
            self._reserved.close()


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
