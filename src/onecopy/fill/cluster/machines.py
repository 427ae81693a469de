"""Which ranks form a machine: those that share a dataset's caches, whatever their host names say."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from onecopy.datasets.tree import leaves
from onecopy.system.processes import boot_id


def machine_id(dataset: object) -> Hashable:
    """Name this boot of this kernel, and the caches behind a dataset, if it has any."""
    return boot_id(), frozenset(leaf._machine_cache.store.segment.inode() for leaf in leaves(dataset))


def number_machines(ids: Iterable[Hashable]) -> list[int]:
    """Return each rank's machine. Machines count from 0, in the order of their first ranks."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(machine, len(numbers)) for machine in ids]
