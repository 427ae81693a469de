"""How a result of any structure gets from a worker to its pool.

It is pickled. Small arrays and tensors travel inside the pickle, and each large one in a buffer of shared
memory that both sides keep mapped. A buffer is a memfd, so the size of /dev/shm does not limit it, and
only the worker holds descriptors, for a few of them.

1. The worker lends a buffer with a result, and writes to it again only after the pool has returned it.
2. The pool returns it once the caller has dropped every view of it.
3. A buffer that was lent while the pool's process forked is not used again: the child may still read it.
"""

from __future__ import annotations

import io
import os
import pickle
import resource
import weakref
from dataclasses import dataclass
from itertools import count
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from onecopy.memory.libc import MappedFile, map_file, memfd_create
from onecopy.memory.pages import fill_with_huge_pages, sees_writes
from onecopy.system.recycling import Bytes, Lease, Recycler
from onecopy.workers.channel import Channel

# Below this, copying is quicker than mapping, and a label that the caller keeps holds no buffer.
LEAST_SHARED_BYTES = 256 << 10
_MOST_FILES = 64

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)


@dataclass
class NewBuffer:
    """The message that carries a buffer's descriptor. Its address in the worker is its name."""

    address: int
    nbytes: int


class ArrayPart(NamedTuple):
    """Where in a buffer the bytes of one array lie."""

    loan: int
    address: int
    offset: int
    nbytes: int


@dataclass
class Packed:
    pickled: bytes | ArrayPart
    parts: list[ArrayPart]
    reusable: set[int]  # the addresses of the buffers that the worker may lend again


@dataclass
class Returned:
    """The message that ends loans. Each says whether its buffer may be used again."""

    loans: dict[int, bool]


class Sender:
    """The worker's side."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._recycler = Recycler(self._allocate)
        self._loan_numbers = count()
        self._lent: dict[int, Lease] = {}
        self._taken: dict[int, Lease] = {}  # for the result that is being made, by loan
        self._files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()
        self._originals: list[tuple[Bytes, Bytes]] = []  # each with the mirror that it is sent for
        self._results_at_once = 1
        self.most_result_bytes = 0

    def begin(self, results_at_once: int) -> None:
        """Start on a result. The buffers of so many results are worth keeping."""
        self._taken, self._originals, self._results_at_once = {}, [], results_at_once

    def take(self, nbytes: int) -> Bytes:
        """Return memory that reaches the pool without a copy."""
        so_far = nbytes + sum(len(lease.memory) for lease in self._taken.values())
        self.most_result_bytes = max(self.most_result_bytes, so_far)
        self._recycler.limit_bytes = self._results_at_once * self.most_result_bytes
        lease = self._taken[next(self._loan_numbers)] = self._recycler.take(nbytes)
        return np.asarray(lease)

    def mirror(self, memory: Bytes) -> Bytes:
        """Return a copy-on-write mapping of what `take` gave, or raise `OSError`."""
        if (file := self._files.get(memory.ctypes.data)) is None or not sees_writes():
            raise OSError("this buffer cannot be mapped again")
        return map_file(file.fileno(), 0, len(memory), "private", owner=memory)

    def send_instead(self, memory: Bytes, mirror: Bytes) -> None:
        """Spare the copy of a mirror that has not been written."""
        self._originals.append((memory, mirror))

    def pack(self, result: object) -> Packed:
        parts: list[ArrayPart] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LEAST_SHARED_BYTES:
                return True
            parts.append(self._share(np.frombuffer(buffer.raw(), np.uint8)))
            return False

        file = io.BytesIO()
        _Pickler(file, 5, True, stays_in_pickle).dump(result)
        is_large = file.tell() >= LEAST_SHARED_BYTES
        pickled = self._share(np.frombuffer(file.getbuffer(), np.uint8)) if is_large else file.getvalue()
        lent = {
            part.loan: self._taken[part.loan] for part in (*parts, pickled) if isinstance(part, ArrayPart)
        }
        self._taken, self._originals, reusable = {}, [], self._recycler.addresses()
        self._lent.update(lent)
        for loan, lease in list(self._lent.items()):
            if lease.memory.ctypes.data not in reusable:
                self._lent.pop(loan, None)
        return Packed(pickled, parts, reusable)

    def take_back(self, returned: Returned) -> None:
        for loan, is_reusable in returned.loans.items():
            if (lease := self._lent.pop(loan, None)) and not is_reusable:
                self._recycler.disown(lease.memory)

    def _share(self, data: Bytes) -> ArrayPart:
        for memory, mirror in self._originals:
            if 0 <= (offset := data.ctypes.data - mirror.ctypes.data) < len(mirror):
                data = memory[offset : offset + len(data)]
        for loan, lease in self._taken.items():
            if 0 <= (offset := data.ctypes.data - lease.memory.ctypes.data) < len(lease.memory):
                return ArrayPart(loan, lease.memory.ctypes.data, offset, len(data))
        copy = self.take(len(data))
        copy[:] = data
        return self._share(copy)

    def _allocate(self, nbytes: int) -> Bytes:
        file = MappedFile(memfd_create("batch"), "r+")
        file.truncate(nbytes)
        fill_with_huge_pages(file.fileno(), nbytes)
        is_kept = len(self._files) < min(_MOST_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)
        memory = map_file(file.fileno(), 0, nbytes, "write", owner=file if is_kept else None)
        self._files[memory.ctypes.data] = file
        self._channel.send(NewBuffer(memory.ctypes.data, nbytes), file.fileno())
        return memory


class _Loan(NamedTuple):
    address: int
    lease: weakref.ref[Lease]
    forks: int


class Receiver:
    """The pool's side, for one worker. One thread receives, and any may ask for `returned`."""

    def __init__(self) -> None:
        self._mapped: dict[int, Bytes] = {}
        self._loans: dict[int, _Loan] = {}

    def add(self, buffer: NewBuffer, fd: int) -> None:
        try:
            self._mapped[buffer.address] = map_file(fd, 0, buffer.nbytes, "write")
        finally:
            os.close(fd)

    def unpack(self, packed: Packed) -> Any:
        leases: dict[int, Lease] = {}

        def view(part: ArrayPart) -> memoryview:
            if part.loan not in leases:
                memory = self._mapped[part.address]
                leases[part.loan] = lease = Lease(memory, len(memory))
                self._loans[part.loan] = _Loan(part.address, weakref.ref(lease), _forks)
            return np.asarray(leases[part.loan])[part.offset : part.offset + part.nbytes].data

        pickled = view(packed.pickled) if isinstance(packed.pickled, ArrayPart) else packed.pickled
        buffers = [view(part) for part in packed.parts]
        self._mapped = {address: self._mapped[address] for address in packed.reusable}
        for number, loan in list(self._loans.items()):
            if loan.address not in packed.reusable:
                self._loans.pop(number, None)
        return pickle.loads(pickled, buffers=buffers)

    def returned(self) -> Returned:
        """End the loans of which no view is left."""
        over = {n: loan.forks == _forks for n, loan in list(self._loans.items()) if loan.lease() is None}
        for number in over:
            self._loans.pop(number, None)
        return Returned(over)

    def clear(self) -> None:
        self._mapped, self._loans = {}, {}


class _Pickler(ForkingPickler):
    """Turns the memory of CPU tensors into arrays. Left alone, torch would move each to /dev/shm."""

    def reducer_override(self, value: object) -> Any:
        if type(value) is torch.UntypedStorage and value.device.type == "cpu":
            return _storage_of, (bytes_of(value),)
        if isinstance(value, torch.Tensor) and _is_small_part_of_its_storage(value):
            return _as_is, (value.clone(),)
        if type(value) is np.ndarray and not value.flags.writeable:
            return _as_is, (value.copy("K"),)
        return NotImplemented


def bytes_of(storage: torch.UntypedStorage) -> Bytes:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _is_small_part_of_its_storage(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    return is_plain and not tensor.requires_grad and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes


def _storage_of(data: Bytes) -> torch.UntypedStorage:
    tensor = torch.from_numpy(data)
    # A small tensor gets memory of torch's own, which is aligned and can be resized.
    return (tensor if len(data) >= LEAST_SHARED_BYTES else tensor.clone()).untyped_storage()


def _as_is(value: object) -> object:
    return value
