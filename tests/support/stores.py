"""Keys, payloads and listings for the tests of the stores. Any process can check any payload."""

import os

import numpy as np
from xxhash import xxh3_128_digest

from onecopy.memory.segments.header import Identity

EARLIER = 1000  # An earlier release would give a row a stamp that is so much higher.


def new_identity(name=None, slots=0, **more):
    key = os.urandom(16).hex()
    return Identity("images", name or f"test-{key}", key, slots, **more)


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
