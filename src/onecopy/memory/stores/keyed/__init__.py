"""The store with open-ended keys, and a listing's view of it."""

from onecopy.memory.stores.keyed.listed import Entries, ListedStore
from onecopy.memory.stores.keyed.store import KeyedStore

__all__ = ["Entries", "KeyedStore", "ListedStore"]
