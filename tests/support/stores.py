"""Keys, payloads and listings for the tests of the stores. Any process can check any payload."""

import os
from dataclasses import replace

import numpy as np
from xxhash import xxh3_128_digest

from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.memory.stores.records import RecordStore

SLOTS = 16
EARLIER = 1000  # An earlier release would give a row a stamp that is so much higher.


def new_identity(name=None, slots=0, **more):
    key = os.urandom(16).hex()
    return Identity("images", name or f"test-{key}", key, slots, **more)


def by_slot(identity, **placement):
    return RecordStore.open(replace(identity, slots=SLOTS), Placement.of(**placement))


def by_key(identity, slots=SLOTS, changed=None, **placement):
    keyed = KeyedStore.open(identity, Placement.of(**placement))
    listing = replace(identity, key=key_of(slots).hex(), slots=slots)
    return ListedStore.over(keyed, listing, Rows(range(slots), changed))


def store_of(dataset):
    from onecopy.datasets.tree import selections  # It imports torch.

    (part,) = selections(dataset)
    return part.cache.store


def give_back(store, nbytes):
    """Shrink a store as the thread that watches the RAM would."""
    log = store.log if isinstance(store, KeyedStore) else store._log
    log.give_back(iter([int(nbytes), 0]).__next__)


def key_of(number):
    return xxh3_128_digest(b"%d" % number)


def keys_of(numbers):
    return np.frombuffer(b"".join(map(key_of, numbers)), np.uint64).reshape(-1, 2)


def payload_of(number, size=100, stamp=0):
    return (b"%d.%d " % (number, stamp) * size)[:size]


def fill(store, numbers, size=100, stamp=0):
    for number in numbers:
        assert store.put(key_of(number), [payload_of(number, size, stamp)], stamp)


def read(store, number, stamp=0):
    payload = store.get(key_of(number), stamp)
    return None if payload is None else payload.tobytes()


class Rows:
    """A listing of numbered files, each with the stamp 1 unless `changed` gives another."""

    def __init__(self, numbers, changed=None):
        self.numbers, self.changed, self.stamped = np.array(numbers), changed or {}, 0

    def keys(self, slots):
        return keys_of(self.numbers[slots].tolist())

    def stamps(self, slots):
        self.stamped += len(slots)
        return np.array([self.changed.get(number, 1) for number in self.numbers[slots].tolist()], np.uint64)

    def stamps_now(self, slots):
        now = np.array([self.changed.get(number, 1) for number in self.numbers[slots].tolist()], np.uint64)
        return now, now + np.uint64(EARLIER)

    def note(self, slot):
        return b"%d.jpg" % self.numbers[slot]
