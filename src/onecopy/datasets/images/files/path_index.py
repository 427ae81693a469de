"""Finding a path's position in a listing, for datasets whose `samples` have been edited."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.leaf import Indices
from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.key_hashes import key_hash


class PathIndex:
    """The sorted hashes of some paths, and their positions. One process on the machine builds them."""

    def __init__(self, paths: Sequence[str], placement: Placement) -> None:
        self._paths = paths
        identity = Identity("listing", "(index of paths)", fingerprint(["paths", paths]))
        data = Blob.obtain(identity, placement, self._write).data
        self._hashes = data[: 8 * len(paths)].view(np.uint64)
        self._positions = data[8 * len(paths) : 16 * len(paths)].view(np.int64)

    def find(self, path: str) -> int:
        """Return the position of a path, or -1."""
        hashes, wanted = self._hashes, np.uint64(key_hash(path))
        at = int(hashes.searchsorted(wanted))
        while at < len(hashes) and hashes[at] == wanted:
            if self._paths[position := int(self._positions[at])] == path:
                return position
            at += 1
        return -1

    def find_many(self, paths: list[str]) -> Indices:
        if not self._paths:
            return np.full(len(paths), -1)
        guesses = self._positions.take(self._hashes.searchsorted(_hashes(paths)), mode="clip").tolist()
        listed = self._paths.__getitem__
        found = (guess if listed(guess) == path else self.find(path) for guess, path in zip(guesses, paths))
        return np.fromiter(found, np.int64, len(paths))

    def _write(self, writer: BlobWriter) -> bytes:
        hashes = _hashes(self._paths)
        positions = hashes.argsort(kind="stable")
        writer.append(hashes[positions].view(np.uint8))
        writer.append(positions.view(np.uint8), align=8)
        return b""


def _hashes(paths: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter(map(key_hash, paths), np.uint64)
