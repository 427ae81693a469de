"""Memory for the batches that this process makes, used again once the caller has dropped every view of it."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from onecopy.system.recycling import Bytes, Recycler


class Buffers:
    def __init__(self) -> None:
        self.recycler = Recycler(_page_aligned)

    def take(
        self, shape: tuple[int, ...], dtype: DTypeLike, pin_for: torch.device | None
    ) -> tuple[NDArray[Any], torch.Tensor]:
        """Return one piece of memory as an array to write, and as the tensor to hand out."""
        if pin_for is not None:
            # Torch recycles pinned blocks itself, and only after the copies from them have run.
            with torch.cuda.device(pin_for):
                tensor = torch.empty(
                    shape, dtype=torch.from_numpy(np.empty(0, dtype)).dtype, pin_memory=True, device="cpu"
                )
            return tensor.numpy(), tensor
        lease = self.recycler.take(math.prod(shape) * np.dtype(dtype).itemsize)
        array = np.asarray(lease).view(dtype).reshape(shape)
        return array, torch.from_numpy(array)


def _page_aligned(nbytes: int) -> Bytes:
    memory = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:nbytes]
