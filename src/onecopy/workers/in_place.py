"""Fused steps write each sample where `default_collate` would copy it, so that the copy is saved.

The first image that a fetch finishes opens a column with a slot for each sample. Images of its size take the
slots in turn. That is only a guess, so it is checked:

1. The column becomes part of the batch only if the tensors to be stacked are exactly its slots, in order.
2. Only torch's own code runs from then until the fetch ends.
3. If a sample outlives the fetch, the batch gets a copy. So no one can see that the two shared memory.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from onecopy.memory.pages import prefer_huge_pages
from onecopy.system.recycling import Bytes, batch_memory
from onecopy.system.torch_internals import (
    as_plain_tensors,
    collate,
    collate_tensor_fn,
    default_collate_fn_map,
)
from onecopy.workers.stacking import result_storage, stack_in_worker

_LEAST_BYTES = 1 << 20  # of a column
_MOST_MISSES = 3  # in a row


class InPlace:
    """Guesses for one loader in one process, until that has failed too often."""

    def __init__(self) -> None:
        self._misses = 0

    def fetch(self, fetcher: Any, fetch: Callable[[Any, Any], Any], indices: Any) -> Any:
        """Return `fetch(fetcher, indices)`, where that is the method of one of torch's fetchers."""
        may_stack = fetcher.collate_fn is default_collate and type(indices) is list
        if not (may_stack and fetcher.auto_collation) or self._misses >= _MOST_MISSES:
            return fetch(fetcher, indices)
        column = _Column(fetcher, len(indices))
        outer, batch_memory.for_sample = batch_memory.for_sample, column.take
        try:
            batch = fetch(fetcher, indices)
        finally:
            batch_memory.for_sample = outer
            fetcher.collate_fn = default_collate
        if column.slot_bytes:
            self._misses = 0 if column.stacked is not None else self._misses + 1
            if not column.close():
                self._misses = _MOST_MISSES
        return batch


class _Slots:
    """The base of every sample in a column. Torch's own `numpy()` would forbid resizing the storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        shape = (storage.nbytes(),)
        self.__array_interface__ = {"data": (storage.data_ptr(), False), "shape": shape, "typestr": "|u1"}


class _Column:
    slot_bytes = 0
    stacked: torch.Tensor | None = None
    _slots: _Slots | None = None

    def __init__(self, fetcher: Any, length: int) -> None:
        self._fetcher, self._length = fetcher, length

    def take(self, nbytes: int) -> Bytes | None:
        if not self.slot_bytes and self._length * nbytes >= _LEAST_BYTES:
            self.slot_bytes = nbytes
            self._open()
        if self._slots is None or nbytes != self.slot_bytes or (slot := next(self._free, None)) is None:
            return None
        return np.asarray(self._slots)[slot * nbytes : (slot + 1) * nbytes]

    def close(self) -> bool:
        """Tell whether all samples have gone. If not, leave the column to them."""
        if self._slots is None:
            return True
        slots, self._slots = weakref.ref(self._slots), None
        if slots() is not None and self.stacked is not None:
            self.stacked.set_(self.stacked.clone())  # type: ignore[call-overload]
        return slots() is None

    def _open(self) -> None:
        try:
            storage = _new_storage(self._length * self.slot_bytes)
        except Exception:  # It is too large, or no buffer is left.
            return
        self._free = iter(range(self._length))
        self._slots = _Slots(storage)
        self._fetcher.collate_fn = self._collate

    def _collate(self, samples: Any) -> Any:
        functions = default_collate_fn_map
        if not all(map(_is_torchs, functions.values())):
            return default_collate(samples)
        return collate(samples, collate_fn_map={**functions, torch.Tensor: self._stack})

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        stack, first = default_collate_fn_map[torch.Tensor], batch[0]
        if self._slots is None or self.stacked is not None or not self._are_slots(batch):
            return stack(batch, **options)
        if type(first) is not torch.Tensor and type(stack(batch[:1], **options)) is not torch.Tensor:
            return stack(batch, **options)
        shape = len(batch), *first.shape
        self.stacked = torch.empty(0, dtype=first.dtype, device="cpu").set_(self._slots.storage, 0, shape)  # type: ignore[call-overload]
        return self.stacked

    def _are_slots(self, batch: Sequence[Any]) -> bool:
        assert self._slots is not None
        kind, start = type(batch[0]), self._slots.storage.data_ptr()
        if len(batch) != self._length or any(type(each) is not kind for each in batch):
            return False
        with as_plain_tensors():
            try:
                like = batch[0].dtype, batch[0].shape, self.slot_bytes, True
                return all(
                    each.data_ptr() == start + slot * self.slot_bytes
                    and (each.dtype, each.shape, each.nbytes, each.is_contiguous()) == like
                    and not (each.requires_grad or each.is_neg() or each.is_conj())
                    for slot, each in enumerate(batch)
                )
            except RuntimeError:  # A sparse or nested tensor has no address or shape.
                return False


def _new_storage(nbytes: int) -> torch.UntypedStorage:
    if batch_memory.for_result is not None:
        return result_storage(nbytes)
    storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()  # as from `torch.stack`
    prefer_huge_pages(storage.data_ptr(), nbytes)
    return storage


def _is_torchs(function: object) -> bool:
    return function is stack_in_worker or getattr(function, "__module__", "") == collate_tensor_fn.__module__
