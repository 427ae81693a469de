"""`default_collate` in a worker, with its result in recycled memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from onecopy.system.recycling import batch_memory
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


def result_storage(nbytes: int) -> torch.UntypedStorage:
    """Return a storage that cannot be resized. A large one reaches the loop without a copy."""
    take = batch_memory.for_result
    return storage_over(take(nbytes) if take and nbytes >= LEAST_SHARED_BYTES else np.empty(nbytes, np.uint8))


def stack_in_worker(batch: Sequence[torch.Tensor], **options: Any) -> Any:
    """Do what torch does in a worker, but for making a new file in /dev/shm."""
    first = batch[0]
    is_plain = first.layout == torch.strided and first.is_cpu and not (first.is_quantized or first.is_nested)
    if batch_memory.for_result is None or not is_plain:
        return collate_tensor_fn(batch, **options)
    nbytes = sum(each.numel() for each in batch) * first.element_size()
    try:
        storage = result_storage(nbytes)
    except Exception:  # No buffer is left.
        return collate_tensor_fn(batch, **options)
    out = tensor_like(first, storage).resize_(len(batch), *first.shape)
    return torch.stack(batch, out=out)  # type: ignore[arg-type]
