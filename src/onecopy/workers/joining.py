"""The user's own `collate_fn` in a worker of ours, with what it stacks in the memory that travels.

`torch.stack`, `torch.cat`, `np.stack` and `default_collate` only put bytes end to end if their parts are
alike and contiguous, and are joined along the first axis. Any other call is the library's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from onecopy.system.patches import Function, Patches
from onecopy.system.recycling import Bytes, batch_memory
from onecopy.system.torch_internals import storage_over
from onecopy.workers.in_place import MOST_MISSES, Columns, MirroredColumn
from onecopy.workers.results import Sender
from onecopy.workers.stacking import LEAST_JOINED_BYTES, Parts, parts_of, tensor_over

_MOST_JOINS = 32  # for one batch. Each holds a buffer until the batch is sent.
_BYTES_PER_CALL = 32 << 10  # Copying these takes longer than watching one call of torch.
_STACK, _CAT = torch.stack, torch.cat
_RESIZES = torch.Tensor.resize_, torch.Tensor.resize_as_
_is_compiling = torch.compiler.is_compiling


class Joining:
    """Calls one `collate_fn`. It stops watching torch's calls if that costs more than it gains."""

    def __init__(self, sender: Sender, collate_fn: Callable[[Any], Any]) -> None:
        self._sender, self._collate_fn, self._misses = sender, collate_fn, 0
        _hook_numpy()

    def collate(self, samples: Any, count: int, columns: Columns) -> Any:
        joins = _Joins(self._sender, columns, count)
        outer, batch_memory.joins = batch_memory.joins, joins
        try:
            if self._misses >= MOST_MISSES:
                return self._collate_fn(samples)
            with joins:
                batch = self._collate_fn(samples)
        finally:
            batch_memory.joins = outer
        self._misses = 0 if joins.nbytes > joins.calls * _BYTES_PER_CALL else self._misses + 1
        return batch


class _Joins(TorchFunctionMode):
    """Serves one batch. A hook in place of `torch.stack` would upset TorchScript and tensor subclasses."""

    def __init__(self, sender: Sender, columns: Columns, count: int) -> None:
        self._sender, self._columns, self._count = sender, columns, count
        self._left = _MOST_JOINS
        self._tensors: list[torch.Tensor] = []
        self.calls = self.nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_compiling():
            self.calls += 1
            is_join = (func is _STACK or func is _CAT) and _is_along_first_axis(args, kwargs, "dim")
            if is_join and (joined := self.tensors(func, args[0])) is not None:
                return joined
            if func in _RESIZES and any(each is args[0] for each in self._tensors):  # A buffer cannot grow.
                args[0].set_(args[0].clone())
        return func(*args, **kwargs) if kwargs else func(*args)

    def tensors(self, join: Callable[..., Any], tensors: Sequence[Any]) -> torch.Tensor | None:
        """Return `join(tensors)`, or None to leave that to the caller."""
        if not self._are_enough(tensors) or (parts := parts_of(tensors)) is None:
            return None
        first = tensors[0]
        if type(first) is not torch.Tensor and not _joins_to_plain_tensor(join, first):
            return None
        if join is _STACK:
            shape = len(tensors), *first.shape
        elif first.ndim:
            shape = len(tensors) * len(first), *first.shape[1:]
        else:
            return None
        if (found := self._memory_for(parts)) is None:
            return None
        memory, is_filled = found
        joined = tensor_over(storage_over(memory), first.dtype, shape)
        self._tensors.append(joined)
        if not is_filled:
            join(tensors, out=joined)
        return joined

    def arrays(self, stack: Callable[..., Any], arrays: Sequence[Any]) -> np.ndarray | None:
        """Do the same for `np.stack`."""
        if not self._are_enough(arrays) or (parts := _parts_of_arrays(arrays)) is None:
            return None
        if (found := self._memory_for(parts)) is None:
            return None
        memory, is_filled = found
        joined: np.ndarray = memory.view(arrays[0].dtype).reshape(len(arrays), *arrays[0].shape)
        if not is_filled:
            stack(arrays, out=joined)
        return joined

    def _are_enough(self, parts: Sequence[Any]) -> bool:
        """Fewer parts than samples make a part of a sample, which is hardly what will be sent."""
        return type(parts) in (list, tuple) and len(parts) >= self._count > 0 and self._left > 0

    def _memory_for(self, parts: Parts) -> tuple[Bytes, bool] | None:
        """Also tell whether it holds the parts already."""
        column = self._columns.made_of(parts)
        try:
            stacked = column.stack() if isinstance(column, MirroredColumn) else None
            memory = self._sender.take(parts.nbytes) if stacked is None else stacked
        except Exception:  # No memory or descriptor is left.
            return None
        self._left -= 1
        self.nbytes += parts.nbytes
        return memory, stacked is not None


def _is_along_first_axis(args: Sequence[Any], kwargs: dict[str, Any] | None, name: str) -> bool:
    options = [*args[1:], *kwargs.values()] if kwargs else args[1:]
    is_plain = bool(args) and len(options) <= 1 and (not kwargs or name in kwargs)
    return is_plain and all(type(axis) is int and not axis for axis in options)


def _joins_to_plain_tensor(join: Callable[..., Any], part: torch.Tensor) -> bool:
    """torchvision's subclasses do, unless they are told otherwise. Other code is not called for a trial."""
    return type(part).__module__.startswith("torchvision.") and type(join([part])) is torch.Tensor


def _parts_of_arrays(arrays: Sequence[Any]) -> Parts | None:
    first = arrays[0]
    if type(first) is not np.ndarray or first.dtype.kind not in "biufc" or not first.dtype.isnative:
        return None
    if len(arrays) * first.nbytes < LEAST_JOINED_BYTES:
        return None
    like = first.dtype, first.shape, True
    if any(
        type(each) is not np.ndarray or (each.dtype, each.shape, each.flags.c_contiguous) != like
        for each in arrays
    ):
        return None
    return Parts([each.ctypes.data for each in arrays], first.nbytes)


@cache
def _hook_numpy() -> None:
    """Hook the function behind NumPy's dispatcher, which other kinds of array never reach."""
    patches, behind = Patches(), ModuleType("numpy")
    vars(behind)["stack"] = getattr(np.stack, "__wrapped__", None)
    patches.hold()
    patches.hook(behind, "stack", _stack_arrays)


def _stack_arrays(original: Function) -> Function:
    def stack(*args: Any, **kwargs: Any) -> Any:
        joins = batch_memory.joins
        is_join = joins is not None and _is_along_first_axis(args, kwargs, "axis")
        joined = joins.arrays(original, args[0]) if is_join else None
        return original(*args, **kwargs) if joined is None else joined

    return stack
