"""Memory for batches, used again once the caller has let go of every view of it.

Fresh memory costs more than the pixels that go into it: each page is a fault.
"""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from onecopy.memory.libc import Bytes

_MOST_IDLE = 8
_PAGE = 4096


class Buffers:
    def __init__(self) -> None:
        self._idle: deque[Bytes] = deque(maxlen=_MOST_IDLE)

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def take(
        self, shape: tuple[int, ...], dtype: Any, pin_for: torch.device | None
    ) -> tuple[NDArray[Any], torch.Tensor]:
        """Return one piece of memory as an array to write, and as the tensor to hand out."""
        if pin_for is not None:
            # Torch keeps a ring of pinned blocks, and reuses one only after the copies from it have run.
            with torch.cuda.device(pin_for):
                tensor = torch.empty(
                    shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True, device="cpu"
                )
            return tensor.numpy(), tensor
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        memory = self._reuse(nbytes + _PAGE)
        # Through a memoryview, so that every view of the lease keeps the lease itself alive.
        lease = np.frombuffer(memory.data, np.uint8, nbytes, -memory.ctypes.data % _PAGE)
        weakref.finalize(lease, _give_back, weakref.ref(self), memory).atexit = False
        array = lease.view(dtype).reshape(shape)
        return array, torch.from_numpy(array)

    def _reuse(self, nbytes: int) -> Bytes:
        for _ in range(len(self._idle)):
            try:
                memory = self._idle.pop()
            except IndexError:  # Another thread was quicker.
                break
            if nbytes <= len(memory) <= 2 * nbytes:
                return memory
            self._idle.appendleft(memory)
        return np.empty(nbytes, np.uint8)


def _give_back(owner: weakref.ref[Buffers], memory: Bytes) -> None:
    if (buffers := owner()) is not None:
        buffers._idle.append(memory)
