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

import _thread
import io
import pickle
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from onecopy.memory.libc import map_file
from onecopy.memory.pages import WorkerHeap
from onecopy.memory.pressure import is_ram_short
from onecopy.system import torch_internals
from onecopy.system.recycling import Bytes, batch_memory
from onecopy.system.stalls import stand_aside
from onecopy.tally import Tally
from onecopy.workers.lending import Lender, Loan, NoBuffer
from onecopy.workers.results import LEAST_SHARED_BYTES, bytes_of
from onecopy.workers.stacking import stack_in_worker, stack_with

T = TypeVar("T")

IDLE_SECONDS = 5.0  # A worker that has made no batch for so long frees its memory.
_RAM_LOOK_SECONDS = 0.25
_HELD_BY_LOOP = 4  # batches of one worker, beside those that it has made ahead
_LOOK_EVERY = 64  # batches, while none has held a tensor or a large array

_parts: ContextVar[Sequence[object]] = ContextVar("parts")  # of the batch that is being unpickled


class Transport:
    """One worker's way of sending. It changes how its process stacks and frees, so it is for workers only."""

    def __init__(self, tally: Tally, *, prefetch_factor: int = 2) -> None:
        self._tally = tally
        self._sent, self._has_gained, self._has_failed = 0, False, False
        self._is_busy = threading.Lock()
        self._next_look = 0.0
        try:
            self._lender = Lender(prefetch_factor + _HELD_BY_LOOP)
            self._heap = WorkerHeap()
            stack_with(stack_in_worker)
            _thread.start_new_thread(_rest_when_idle, (weakref.ref(self),))
        except Exception as error:
            self._give_up(error)

    def send(self, fetch: Callable[[T], object], indices: T) -> object:
        """Call `fetch(indices)`, and return what stands for its batch on the queue. Its errors pass."""
        self._sent += 1
        if self._has_failed or not (self._has_gained or self._sent % _LOOK_EVERY == 1):
            return fetch(indices)
        with self._is_busy:
            batch_memory.for_result = self._lender.take
            try:
                return self._pack(fetch(indices), self._lender)
            finally:
                batch_memory.for_result = None
                self._limit_memory(self._lender.finish())

    def _limit_memory(self, result_bytes: int) -> None:
        try:
            self._heap.limit(result_bytes)
            if result_bytes and (now := time.monotonic()) >= self._next_look:
                if is_ram_short():
                    self._free_memory()
                else:
                    self._next_look = now + _RAM_LOOK_SECONDS
        except Exception as error:
            self._give_up(error)

    def _rest(self, sent: int) -> int:
        """Free what is kept for later batches, if none has begun since this returned `sent`."""
        with self._is_busy:
            if sent == self._sent:
                self._free_memory()
            return self._sent

    def _free_memory(self) -> None:
        self._lender.drop_idle()
        self._heap.trim()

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
        self._has_failed = True
        self._tally.problem(f"batches travel as they do without onecopy, which is slower: {error}.")


def _rest_when_idle(reference: weakref.ref[Transport]) -> None:
    """The persistent workers of one loader wait for as long as another's pass takes.

    This is no `threading.Thread`, since programs join or count those.
    """
    stand_aside()
    sent = -1
    while transport := reference():
        with suppress(OSError):
            sent = transport._rest(sent)
        del transport
        time.sleep(IDLE_SECONDS)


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
