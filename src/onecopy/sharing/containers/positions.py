"""An index from the items of a list to their positions: of a shared dict's keys, or a dataset's paths.

It lists the positions in the order of their buckets, which are the high bits of their items' hashes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.key_hashes import key_hash
from onecopy.sharing.containers.regions import Numbers, Region, RegionWriter

# The start and size of its region; where each bucket starts among the positions; and the positions.
IndexLayout = tuple[tuple[int, int], Numbers, Numbers]


def write_positions(writer: BlobWriter, keys: Collection[object]) -> IndexLayout:
    bits = max(1, len(keys).bit_length())
    buckets = (np.fromiter(map(key_hash, keys), np.uint64, len(keys)) >> np.uint64(64 - bits)).view("i8")
    index = RegionWriter(writer)
    starts = index.append_integers(np.bincount(buckets + 1, minlength=(1 << bits) + 1).cumsum())
    rows = index.append_integers(buckets.argsort(kind="stable"))
    return (index.start, index.size), starts, rows


class Positions:
    def __init__(self, keys: Sequence[object], blob: Blob, layout: IndexLayout) -> None:
        extent, buckets, rows = layout
        region = Region(blob, *extent)
        self._keys, self._buckets, self._rows = keys, region.numbers(buckets), region.numbers(rows)
        self._shift = 65 - (len(self._buckets) - 1).bit_length()

    def find(self, key: object) -> int:
        """Return a key's first position, or -1."""
        hash(key)  # Raises for a list, as a dict does.
        try:
            bucket = key_hash(key) >> self._shift
        except UnsupportedError:
            return -1
        for place in range(self._buckets[bucket], self._buckets[bucket + 1]):
            row: int = self._rows[place]
            if self._keys[row] == key:
                return row
        return -1
