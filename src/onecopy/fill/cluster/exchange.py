"""Filling the caches of several machines, so that storage is read once for all of them.

1. The work goes block by block, so private memory does not grow with the dataset.
2. Every rank computes the same plan from the same gathered facts, so there is no coordinator.
3. All ranks of a machine read its part. Its first rank alone sends and receives.
4. What is still missing at the end, each machine reads itself. So the plan decides only the speed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.leaf import Indices
from onecopy.datasets.tree import Selection
from onecopy.fill.cluster.rendezvous import Rendezvous
from onecopy.fill.cluster.transfer import Transfer
from onecopy.memory.libc import Bytes

BLOCK_SLOTS = 1 << 20


class Holdings(NamedTuple):
    """What the machines hold of one block."""

    holder: Indices  # for each slot, a machine that has it, or -1
    wanted: NDArray[np.bool_]  # whether a machine with room lacks it
    with_room: list[int]


class Exchange:
    def __init__(
        self, rendezvous: Rendezvous, machines: list[int], fill: Callable[[Selection], bool]
    ) -> None:
        """`fill` reads from storage, and tells whether it has found the cache full."""
        self._rendezvous = rendezvous
        self._machines = machines
        self._own = machines[rendezvous.rank]
        self._leads = machines.index(self._own) == rendezvous.rank
        self._fill = fill
        self._full = False

    def run(self, parts: list[Selection]) -> None:
        with closing(Transfer(self._rendezvous, self._own, max(self._machines) + 1)) as transfer:
            for part in parts:
                self._full = False
                for slots in _blocks(part):
                    self._share(part, slots, self._read(part, slots), transfer)
                if self._own in self._with_room(part):
                    self._fill(part)

    def _share(self, part: Selection, slots: Indices, held: Holdings, transfer: Transfer) -> None:
        store, senders = part.cache.store, np.where(held.wanted, held.holder, -1)
        own = np.stack(store.measure(slots[senders == self._own])) if self._leads else None
        self._rendezvous.gather(None)  # Checking a kept file's records may take longer than gloo would wait.
        for sender, count in enumerate(np.bincount(senders + 1)[1:].tolist()):
            if count and own is not None:
                transfer.broadcast(
                    store, own if sender == self._own else np.empty((2, count), np.int64), sender
                )

    def _read(self, part: Selection, slots: Indices) -> Holdings:
        """Deal out what no machine has. When one fills up, deal its rest out to the others."""
        held, readers = self._gather_holdings(part, slots), None
        while held.with_room and held.with_room != readers and (held.holder < 0).any():
            readers = held.with_room
            if self._own in readers:
                # In runs, not strides: neighbours in a listing tend to be neighbours on a disk.
                share = np.array_split(slots[held.holder < 0], len(readers))[readers.index(self._own)]
                self._full |= self._fill(replace(part, slots=share))
            held = self._gather_holdings(part, slots)
        return held

    def _gather_holdings(self, part: Selection, slots: Indices) -> Holdings:
        with_room = self._with_room(part)
        own: Bytes | None = np.packbits(part.cache.store.cached(slots)) if self._leads else None
        maps = [bits for bits in self._rendezvous.gather(own) if bits is not None]
        holder, wanted = np.full(len(slots), -1), np.zeros(len(slots), bool)
        for machine, bits in enumerate(maps):
            has = np.unpackbits(bits, count=len(slots)).view(bool)
            holder[has] = machine
            if machine in with_room:
                wanted |= ~has
        return Holdings(holder, wanted, with_room)

    def _with_room(self, part: Selection) -> list[int]:
        """Wait until no rank is writing, and return the machines on which none has found the cache full."""
        self._full |= part.cache.store.full  # It may get room again, and dealing anew would never end.
        full = self._rendezvous.gather(self._full)
        return sorted(set(self._machines) - set(compress(self._machines, full)))


def _blocks(part: Selection) -> Iterator[Indices]:
    for start in range(0, part.total, BLOCK_SLOTS):
        end = min(start + BLOCK_SLOTS, part.total)
        yield np.arange(start, end) if part.slots is None else part.slots[start:end]
