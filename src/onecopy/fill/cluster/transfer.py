"""Stored records on their way from one machine's cache to all others, in gloo broadcasts."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from onecopy.datasets.leaf import Indices
from onecopy.errors import ClusterError
from onecopy.fill.cluster.rendezvous import Rendezvous
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.records import RecordStore
from onecopy.system.threads import ThreadPool

CHUNK_BYTES = 16 << 20  # A receiver checks its budget once for each, which takes a millisecond.
_CHUNKS_PER_POLL = 64  # So often, the sender asks whether any machine still has room.
_POLL_SECONDS = 0.1
_REMEDY = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines, or raise ONECOPY_TIMEOUT."


class Transfer:
    """A gloo group of one rank for each machine. It is ours alone: other ranks need not know of it."""

    def __init__(self, rendezvous: Rendezvous, machine: int, machines: int) -> None:
        self._rendezvous = rendezvous
        self._machine = machine
        self._machines = machines
        self._gloo: Any = None
        self._buffers = [np.empty(CHUNK_BYTES, np.uint8) for _ in range(2)]

    def broadcast(self, store: RecordStore, table: Indices, sender: int) -> None:
        """Copy records to every machine that lacks them. The sender's `table` holds their slots and sizes."""
        sends = sender == self._machine
        self._wait(self._start(table, sender))
        slots, sizes = table[:, table[1] > 0]
        in_flight: tuple[Any, slice, Bytes] | None = None

        def finish(work: object, chunk: slice, data: Bytes) -> None:
            self._wait(work)
            if not sends:
                store.put_records(slots[chunk], sizes[chunk], data)

        # One chunk is on the wire while the next is read, or the last is stored.
        for number, chunk in enumerate(_chunks(sizes), 1):
            size = int(sizes[chunk].sum())
            data = self._buffers[number % 2][:size] if size <= CHUNK_BYTES else np.empty(size, np.uint8)
            if sends:
                store.read_records(slots[chunk], sizes[chunk], data)
            previous, in_flight = in_flight, (self._start(data, sender), chunk, data)
            if previous:
                finish(*previous)
            if number % _CHUNKS_PER_POLL == 0 and not self._any(not sends and not store.full):
                break
        if in_flight:
            finish(*in_flight)

    def close(self) -> None:
        self._gloo = None  # Its connections end with it, which wakes any peer that waits for us.

    def _start(self, array: NDArray[Any], sender: int) -> Any:
        self._rendezvous.check()
        if self._gloo is None:
            self._connect()
        with self._explaining_errors():
            return self._gloo.broadcast(torch.from_numpy(array), sender)

    def _connect(self) -> None:
        rendezvous, timeout = self._rendezvous, timedelta(seconds=self._rendezvous.timeout_seconds)
        arguments = rendezvous.store.plain, self._machine, self._machines, timeout
        # On a thread, since gloo may wait several timeouts for a peer that has already posted its failure.
        with closing(ThreadPool(1)) as pool:
            connecting = pool.submit(dist.ProcessGroupGloo, *arguments)
            while wait([connecting], _POLL_SECONDS).not_done:
                rendezvous.check()
        try:
            self._gloo = connecting.result()
        except RuntimeError as error:
            # At once: the peers wait for us in the store, which stops their heartbeats, and would seem dead.
            rendezvous.report_failure(
                f"gloo cannot connect rank {dist.get_rank()} to its peers: {error}. {_REMEDY}"
            )
            rendezvous.check()

    def _any(self, value: bool) -> bool:
        count = torch.tensor([int(value)], device="cpu")
        self._wait(self._gloo.allreduce([count]))
        return bool(count)

    def _wait(self, work: Any) -> None:
        with self._explaining_errors():
            work.wait()

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.close()
            self._rendezvous.wait_for_failure()
            raise ClusterError(
                f"every rank is alive, but gloo cannot carry data between the machines: {error}. {_REMEDY}"
            ) from error


def _chunks(sizes: Indices) -> Iterator[slice]:
    """Cut records into runs that fit a buffer. A larger record goes alone."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        end = max(start + 1, int(ends.searchsorted(ends[start] - sizes[start] + CHUNK_BYTES, "right")))
        yield slice(start, end)
        start = end
