"""`default_collate` in a worker, with its result in recycled memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from onecopy.system.recycling import Bytes
from onecopy.system.torch_internals import (
    collate_tensor_fn,
    default_collate_fn_map,
    storage_over,
    tensor_like,
)
from onecopy.workers.results import LEAST_SHARED_BYTES


def stack_with(function: Callable[..., Any]) -> None:
    """Have `default_collate` stack tensors with a function, unless the user has chosen one."""
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = function


def stack(batch: Sequence[torch.Tensor], take: Callable[[int], Bytes]) -> torch.Tensor:
    """Do what torch does in a worker, with memory from `take` in place of a new file in /dev/shm."""
    first = batch[0]
    if first.is_nested or first.layout != torch.strided or not first.is_cpu or first.is_quantized:
        return collate_tensor_fn(batch)  # type: ignore[no-any-return]
    nbytes = len(batch) * first.nbytes
    memory = take(nbytes) if nbytes >= LEAST_SHARED_BYTES else np.empty(nbytes, np.uint8)
    out = tensor_like(first, storage_over(memory)).resize_(len(batch), *first.shape)
    return torch.stack(list(batch), out=out)
