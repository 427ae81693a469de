"""What files decode to, held once for the machine."""

from __future__ import annotations

from onecopy.identity.hashing import fingerprint
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore


class FileCache:
    """Open it before workers start, and hold it while they run. It pickles, for spawned workers."""

    def __init__(self, name: str, placement: Placement) -> None:
        identity = Identity("files", name, fingerprint(["files", name]), form="what readers return")
        self.store = KeyedStore.open(identity, placement)

    def close(self) -> None:
        self.store.close()
