"""How a batch gets from a worker of torch's own `DataLoader` to the loop, in recycled memory.

    transport = Transport(tally, prefetch_factor=2)     # in the worker, once, and for all its passes
    sent = transport.send(fetch, indices)               # in place of `fetch(indices)`
    sent = accompanied(sent, callback, counts)          # if something is to ride along

`sent` goes on the loader's queue, and unpickles in the parent as the batch itself, with no hook there.
Only a fetch whose result goes on that queue may be sent: not that of a loader inside the worker's dataset.

1. A batch is pickled as the queue would pickle it. Only the bytes of storages and arrays take another way.
2. A tensor arrives in a shared storage of torch's own, as it always does. Large ones lie in lent buffers.
3. Whatever cannot take that way, or fails on it, is left to the queue.
"""

from __future__ import annotations

import io
import os
import pickle
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from onecopy.errors import StorageError
from onecopy.memory.libc import map_file
from onecopy.system import torch_internals
from onecopy.system.recycling import Bytes
from onecopy.tally import Tally
from onecopy.workers.lending import Lender, Loan, NoBuffer
from onecopy.workers.results import LEAST_SHARED_BYTES, bytes_of
from onecopy.workers.stacking import stack, stack_with

T = TypeVar("T")

_HELD_BY_LOOP = 4  # batches of one worker, beside those that it has made ahead
_LOOK_EVERY = 64  # batches, while none has held a tensor or a large array

_parts: ContextVar[Sequence[object]] = ContextVar("parts")  # of the batch that is being unpickled


class Transport:
    """One worker's way of sending. It changes how its process collates, so make none in the loop's."""

    def __init__(self, tally: Tally, *, prefetch_factor: int = 2) -> None:
        self._tally = tally
        self._fetching: tuple[int, int] | None = None  # which process and thread
        self._has_gained, self._sent = False, 0
        self._lender: Lender | None = None
        try:
            self._lender = Lender(prefetch_factor + _HELD_BY_LOOP)
        except (OSError, StorageError) as error:
            self._give_up(error)
        stack_with(self._stack)

    def send(self, fetch: Callable[[T], object], indices: T) -> object:
        """Call `fetch(indices)`, and return what stands for its batch on the queue. Its errors pass."""
        self._sent += 1
        if (lender := self._lender) is None or not (self._has_gained or self._sent % _LOOK_EVERY == 1):
            return fetch(indices)
        self._fetching = os.getpid(), threading.get_ident()
        try:
            return self._pack(fetch(indices), lender)
        finally:
            self._fetching = None
            lender.finish()

    def _stack(self, batch: Sequence[torch.Tensor], **options: Any) -> Any:
        if self._lender is not None and self._fetching == (os.getpid(), threading.get_ident()):
            with suppress(Exception):  # Torch then says what is wrong with the samples, if anything is.
                return stack(batch, self._lender.take)
        return torch_internals.collate_tensor_fn(batch, **options)

    def _pack(self, batch: object, lender: Lender) -> object:
        pickler = _Pickler(file := io.BytesIO())
        try:
            pickler.dump(batch)
        except Exception:
            return batch  # The queue reports it.
        try:
            parts = [_pack_part(part, pickler.used_bytes, lender) for part in pickler.parts]
            is_large = file.tell() >= LEAST_SHARED_BYTES
            pickled = np.frombuffer(file.getbuffer(), np.uint8)
            self._has_gained |= is_large or bool(parts)
            return _Call(_unpack, _pack_bytes(pickled, lender) if is_large else file.getvalue(), parts)
        except Exception as error:
            self._give_up(error)
            return batch

    def _give_up(self, error: Exception) -> None:
        # Batches that are on their way need the lender's files.
        self._former_lender, self._lender = self._lender, None
        self._tally.problem(f"batches travel as they do without onecopy, which is slower: {error}.")


def accompanied(sent: object, callback: Callable[..., object], *args: object) -> object:
    """Return what unpickles as `sent` does, and then calls `callback(*args)`.

    The callback is pickled by its name. It runs on whichever thread reads the queue, and must not raise.
    """
    return _Call(_first, sent, _Call(callback, *args))


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


class _Pickler(ForkingPickler):
    """Sets storages and large arrays aside, and leaves their numbers in the pickle."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[torch.UntypedStorage | Bytes] = []
        self.used_bytes: Counter[int] = Counter()  # by the batch's tensors, for each storage's address

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.UntypedStorage:
            self.parts.append(value)
            return _part, (len(self.parts) - 1,)
        if kind is np.ndarray:
            if value.nbytes >= LEAST_SHARED_BYTES and value.dtype.kind in "biufc" and value.dtype.isnative:
                order: Literal["C", "F"] = "F" if value.flags.fnc else "C"
                self.parts.append(np.asarray(value, order=order).reshape(-1, order=order).view(np.uint8))
                return _array, (len(self.parts) - 1, value.shape, value.dtype, order)
        elif issubclass(kind, torch.Tensor):
            with suppress(RuntimeError), torch_internals.as_plain_tensors():  # Not all have a storage.
                self.used_bytes[value.untyped_storage().data_ptr()] += value.nbytes
        return NotImplemented


def _pack_part(part: torch.UntypedStorage | Bytes, used_bytes: Counter[int], lender: Lender) -> object:
    if isinstance(part, np.ndarray):
        return _pack_bytes(part, lender)
    if part.device.type != "cpu" or part.is_shared() or not part.nbytes():
        return part
    if part.nbytes() > 2 * used_bytes[part.data_ptr()]:
        return part  # Torch copies a table once, however many of its rows are sent.
    if part.nbytes() < LEAST_SHARED_BYTES:
        return _Call(_small_storage, bytes_of(part).tobytes())
    try:
        return _Call(_lent_storage, lender.lend(bytes_of(part)))
    except NoBuffer:
        return part


def _pack_bytes(data: Bytes, lender: Lender) -> object:
    try:
        return _Call(_lent_bytes, lender.lend(data))
    except NoBuffer:
        return data.copy()


def _unpack(pickled: bytes, parts: Sequence[object]) -> object:
    token = _parts.set(parts)
    try:
        return pickle.loads(pickled)
    finally:
        _parts.reset(token)


def _part(number: int) -> Any:
    return _parts.get()[number]


def _array(number: int, shape: tuple[int, ...], dtype: np.dtype[Any], order: Literal["C", "F"]) -> object:
    return np.ndarray(shape, dtype, _part(number), order=order)


def _first(value: object, _: object) -> object:
    return value


def _lent_bytes(loan: Loan) -> Bytes:
    with loan.opened() as fd:
        return map_file(fd, 0, loan.nbytes, "private")  # A fork's edits of an array are its own.


def _lent_storage(loan: Loan) -> torch.UntypedStorage:
    with loan.opened() as fd:
        if torch.multiprocessing.get_sharing_strategy() == "file_descriptor":
            return torch_internals.storage_in_file(fd, loan.nbytes)
        # The other strategy is chosen so that kept tensors hold no descriptors.
        return torch_internals.storage_over(map_file(fd, 0, loan.nbytes, "write"))


def _small_storage(data: bytes) -> torch.UntypedStorage:
    storage = torch_internals.shared_storage(len(data))
    bytes_of(storage).data[:] = data
    return storage
