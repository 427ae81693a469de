"""One handle of each store in a process, since a thousand datasets may each wrap the same function."""

from weakref import WeakValueDictionary

from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore

_open: WeakValueDictionary[tuple[str, Placement], KeyedStore] = WeakValueDictionary()


def open_store(identity: Identity, placement: Placement) -> KeyedStore:
    store = _open.get((identity.key, placement))
    if store is None:
        store = _open[identity.key, placement] = KeyedStore.open(identity, placement)
    return store
