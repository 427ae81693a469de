"""One handle of each store in a process, since a thousand datasets may each wrap the same function."""

from weakref import WeakValueDictionary

from onecopy.memory.header import Identity
from onecopy.memory.keyed import KeyedStore
from onecopy.memory.placement import Placement

_open: WeakValueDictionary[tuple[str, Placement], KeyedStore] = WeakValueDictionary()


def open_store(identity: Identity, placement: Placement) -> KeyedStore:
    store = _open.get((identity.key, placement))
    if store is None:
        store = _open[identity.key, placement] = KeyedStore.open(identity, placement)
    return store
