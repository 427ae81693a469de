"""`default_collate` in a worker, with its result in recycled memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from onecopy.system.recycling import batch_memory
from onecopy.system.torch_internals import (
    collate_tensor_fn,
    default_collate_fn_map,
    storage_over,
    tensor_like,
    unwatched,
)
from onecopy.workers.results import LEAST_SHARED_BYTES

LEAST_JOINED_BYTES = 1 << 20  # For a smaller stack, sparing the copy gains nothing.


class Parts(NamedTuple):
    """Tensors or arrays whose stack is their bytes, end to end."""

    addresses: list[int]
    each_bytes: int

    @property
    def nbytes(self) -> int:
        return len(self.addresses) * self.each_bytes


def parts_of(tensors: Sequence[Any]) -> Parts | None:
    """Return None unless they are large enough together, contiguous, alike, and no more than their bytes."""
    first = tensors[0]
    if not isinstance(first, torch.Tensor):
        return None
    with unwatched():
        try:
            if len(tensors) * first.nbytes < LEAST_JOINED_BYTES or len(set(map(type, tensors))) > 1:
                return None
            like = first.dtype, first.shape, True, True
            for each in tensors:
                if (each.dtype, each.shape, each.is_cpu, each.is_contiguous()) != like:
                    return None
                if each.requires_grad or each.is_neg() or each.is_conj() or each.is_quantized:
                    return None
            return Parts([each.data_ptr() for each in tensors], first.nbytes)
        except RuntimeError:  # A sparse or nested tensor has no address or shape.
            return None


def tensor_over(storage: torch.UntypedStorage, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape)  # type: ignore[call-overload,no-any-return]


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


def stack_in_our_worker(batch: Sequence[torch.Tensor], **options: Any) -> Any:
    """Stack mixed dtypes, and tensors that need a gradient, as the loop's process would."""
    if batch_memory.joins and (joined := batch_memory.joins.tensors(torch.stack, batch)) is not None:
        return joined
    if any(
        isinstance(each, torch.Tensor) and (each.dtype != batch[0].dtype or each.requires_grad)
        for each in batch
    ):
        return torch.stack(list(batch)).contiguous()
    return stack_in_worker(batch, **options)
