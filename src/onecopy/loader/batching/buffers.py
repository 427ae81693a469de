"""Memory for batches, used again once the caller has dropped every view of it."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from onecopy.system.accelerators import working_on
from onecopy.system.recycling import Bytes, Recycler
from onecopy.workers.worker import result_array


@dataclass(frozen=True)
class BatchMemory:
    """Where and how one pass makes its batches."""

    channels_last: bool
    for_device: bool  # Images then cross as bytes, a quarter of the size, and become floats over there.
    recycler: Recycler | None = None  # None in a worker, whose memory goes back without a copy
    pin_for: torch.device | None = None

    def take(self, shape: tuple[int, ...], dtype: DTypeLike) -> tuple[NDArray[Any], torch.Tensor]:
        """Return one piece of memory as an array to write, and as the tensor to hand out."""
        if self.pin_for is not None:
            # Torch recycles pinned blocks itself, and only after the copies from them have run.
            with working_on(self.pin_for):
                tensor = torch.empty(
                    shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True, device="cpu"
                )
            return tensor.numpy(), tensor
        if self.recycler is None:
            array = result_array(shape, dtype)
        else:
            lease = self.recycler.take(math.prod(shape) * np.dtype(dtype).itemsize)
            array = np.asarray(lease).view(dtype).reshape(shape)
        return array, torch.from_numpy(array)


def page_aligned(nbytes: int) -> Bytes:
    memory = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:nbytes]
