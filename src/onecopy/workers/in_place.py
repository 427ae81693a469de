"""Fused steps write each sample where its batch will lie, so that stacking the samples copies nothing.

The first image that a sample finishes goes to a slot of one column, the second to another, and so on. How
many a sample finishes is taken from the batch before. That is only a guess, so it is checked:

1. A column becomes part of the batch only if the tensors to be stacked are exactly its slots, in order.
2. From then until the batch is made, only torch's own code runs. Or else the samples and their stack are
   copy-on-write mappings of the column, so that neither sees a write to the other.
3. If a sample outlives the making of its batch, the batch gets a copy.

So no one can see that the two shared memory.
"""

from __future__ import annotations

import mmap
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import default_collate

from onecopy.memory.pages import is_written, prefer_huge_pages
from onecopy.system.recycling import Bytes, batch_memory
from onecopy.system.torch_internals import collate, collate_tensor_fn, default_collate_fn_map, unwatched
from onecopy.workers.results import Sender
from onecopy.workers.stacking import (
    LEAST_JOINED_BYTES,
    Parts,
    parts_of,
    result_storage,
    stack_in_worker,
    tensor_over,
)

T = TypeVar("T")

MOST_MISSES = 3  # in a row


class Column:
    """Memory with a slot for each sample."""

    is_stacked = False

    def __init__(self, memory: Bytes, shown: list[Bytes], count: int) -> None:
        """Slots are written through `memory`, and handed out through each of `shown` in turn."""
        self.slot_bytes = nbytes = len(memory) // count
        self._memory, self._shown = memory, shown
        starts = [each.ctypes.data for each in shown]
        self.addresses = [starts[slot % len(shown)] + slot * nbytes for slot in range(count)]

    def slot(self, number: int) -> tuple[Bytes, Bytes]:
        part = slice(number * self.slot_bytes, (number + 1) * self.slot_bytes)
        return self._memory[part], self._shown[number % len(self._shown)][part]

    def close(self) -> bool:
        """Return False if the user's code does with these samples what makes a column cost more."""
        raise NotImplementedError


class _Slots:
    """The base of every sample in a column. Torch's own `numpy()` would forbid resizing the storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        shape = (storage.nbytes(),)
        self.__array_interface__ = {"data": (storage.data_ptr(), False), "shape": shape, "typestr": "|u1"}


class PlainColumn(Column):
    """For `default_collate`. Its samples and their stack are the same memory."""

    def __init__(self, storage: torch.UntypedStorage, count: int) -> None:
        memory = np.asarray(_Slots(storage))
        super().__init__(memory, [memory], count)
        self._storage = storage

    def stack(self, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        self.is_stacked, self._stacked = True, tensor_over(self._storage, dtype, shape)
        return self._stacked

    def close(self) -> bool:
        slots = weakref.ref(self._memory.base)
        del self._memory, self._shown
        if slots() is not None and self.is_stacked:
            self._stacked.set_(self._stacked.clone())  # type: ignore[call-overload]
        return slots() is None


class MirroredColumn(Column):
    """For the user's own `collate_fn`, in a worker of ours. Until it is written, a mirror takes no page."""

    def __init__(self, sender: Sender, nbytes: int, count: int) -> None:
        memory = sender.take(nbytes)
        # Neighbours may share a page, and a write to one sample would hide the other from that mirror.
        super().__init__(memory, [sender.mirror(memory), sender.mirror(memory)], count)
        self._sender, self._is_edited = sender, False

    def stack(self) -> Bytes | None:
        self._is_edited = any(map(is_written, self._shown))
        if self._is_edited:
            return None
        self._stacked = self._sender.mirror(self._memory)
        self.is_stacked = True
        return self._stacked

    def close(self) -> bool:
        mirrors = [weakref.ref(each.base) for each in self._shown]
        del self._shown
        if self._is_edited or any(mirror() is not None for mirror in mirrors):
            return False
        if self.is_stacked:
            if is_written(self._stacked):
                return False
            self._sender.send_instead(self._memory, self._stacked)
        return True


OpenColumn = Callable[[int, int], Column]  # It gets the bytes of the whole column, and the number of slots.


class Columns:
    """Those of one batch, by the place of their images among the images of a sample."""

    def __init__(self, count: int, per_sample: int, open_column: Callable[[int, int], Column | None]) -> None:
        self.by_place: dict[int, Column] = {}
        self.images = 0  # that have been finished
        self._count, self._per_sample, self._open = count, per_sample, open_column
        self._addresses: set[int] = set()

    def take(self, nbytes: int) -> tuple[Bytes, Bytes] | None:
        slot, place = divmod(self.images, self._per_sample)
        self.images += 1
        is_large = nbytes >= mmap.PAGESIZE and self._count * nbytes >= LEAST_JOINED_BYTES
        if not slot and is_large and (opened := self._open(place, self._count * nbytes)):
            self.by_place[place] = opened
            self._addresses.update(opened.addresses)
        column = self.by_place.get(place)
        return column.slot(slot) if column and column.slot_bytes == nbytes and slot < self._count else None

    def holds(self, value: object) -> bool:
        """Tell whether a value is a tensor that begins at a slot."""
        if not self._addresses or not isinstance(value, torch.Tensor):
            return False
        with unwatched(), suppress(RuntimeError):  # Not every tensor has an address.
            return value.data_ptr() in self._addresses
        return False

    def made_of(self, parts: Parts | None) -> Column | None:
        """Return the column whose slots these are, unless it has been stacked already."""
        for column in self.by_place.values():
            if parts == (column.addresses, column.slot_bytes) and not column.is_stacked:
                return column
        return None

    def collate(self, samples: Any) -> Any:
        """Do what `default_collate` does."""
        functions = default_collate_fn_map
        if not self.by_place or not all(map(_is_torchs, functions.values())):
            return default_collate(samples)
        return collate(samples, collate_fn_map={**functions, torch.Tensor: self._stack})

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        stack, first = default_collate_fn_map[torch.Tensor], batch[0]
        if not isinstance(column := self.made_of(parts_of(batch)), PlainColumn):
            return stack(batch, **options)
        if type(first) is not torch.Tensor and type(stack(batch[:1], **options)) is not torch.Tensor:
            return stack(batch, **options)
        return column.stack(first.dtype, (len(batch), *first.shape))


class InPlace:
    """Guesses for one loader in one process, until that has failed too often."""

    def __init__(self) -> None:
        self._per_sample = 1
        self._misses: Counter[int] = Counter()  # by place
        self._hits = 0  # in the last batch
        self._has_failed = False

    def make(self, count: int, open_column: OpenColumn, make_batch: Callable[[Columns], T]) -> T:
        """Return what `make_batch` does. No sample may be left in a variable of the caller's."""
        # Images that are only steps on the way must not take much memory, so hits earn further columns.
        allowed = iter(range(0 if self._has_failed else 2 * self._hits + 2))

        def try_to_open(place: int, nbytes: int) -> Column | None:
            if self._misses[place] >= MOST_MISSES or next(allowed, None) is None:
                return None
            try:
                return open_column(nbytes, count)
            except Exception:  # It is too large, or no buffer is left.
                self._misses[place] += 1
                return None

        columns = Columns(count, self._per_sample, try_to_open)
        outer, batch_memory.for_sample = batch_memory.for_sample, columns.take
        try:
            batch = make_batch(columns)
        finally:
            batch_memory.for_sample = outer
        self._learn(columns, count)
        return batch

    def fetch(self, fetcher: Any, fetch: Callable[[Any, Any], Any], indices: Any) -> Any:
        """Return `fetch(fetcher, indices)`, where that is the method of one of torch's fetchers."""
        may_stack = fetcher.collate_fn is default_collate and type(indices) is list
        if not (may_stack and fetcher.auto_collation) or self._has_failed:
            return fetch(fetcher, indices)

        def open_column(nbytes: int, count: int) -> Column:
            return PlainColumn(_new_storage(nbytes), count)

        def make_batch(columns: Columns) -> Any:
            fetcher.collate_fn = columns.collate
            try:
                return fetch(fetcher, indices)
            finally:
                fetcher.collate_fn = default_collate

        return self.make(len(indices), open_column, make_batch)

    def _learn(self, columns: Columns, count: int) -> None:
        self._hits = 0
        for place, column in columns.by_place.items():
            self._has_failed |= not column.close()
            self._misses[place] = 0 if column.is_stacked else self._misses[place] + 1
            self._hits += column.is_stacked
        columns.by_place.clear()
        if columns.images and not columns.images % count:
            self._per_sample = columns.images // count


def _new_storage(nbytes: int) -> torch.UntypedStorage:
    if batch_memory.for_result is not None:
        return result_storage(nbytes)
    storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()  # as from `torch.stack`
    prefer_huge_pages(storage.data_ptr(), nbytes)
    return storage


def _is_torchs(function: object) -> bool:
    return getattr(function, "__module__", "") in (stack_in_worker.__module__, collate_tensor_fn.__module__)
