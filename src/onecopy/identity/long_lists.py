"""The digest of a pickle that ends in a long list, whose items never exist all at once.

Keys hold the digests of such pickles, so every byte must be as it would be with a real list. That includes
the places at which the pickler cuts its output into frames. The pickler takes items from an iterator only for
an object that it can rebuild by a call. So it gets such an object, whose pickle is made exactly as long as
the real one, and the few bytes that differ are replaced on their way to the hash.
"""

from __future__ import annotations

import pickle
import struct
import types
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from xxhash import xxh3_128

_PROTOCOL = pickle.PROTO + b"\4"
_FRAME = struct.Struct("<cQ")
_BATCH = 1000  # The pickler appends this many items at once.
_CALL_BYTES = 5  # what calling a persistent id takes, beside the bytes of that id

StandIn = Callable[[Any], object]


class Pickler(pickle.Pickler):
    """It has no memo. A subclass, since Python 3.13.0 forbids assigning `persistent_id` on a plain one."""

    persistent_id: Any = None

    def __init__(self, write: Callable[[bytes], None], stand_in: StandIn) -> None:
        self.persistent_id = stand_in
        super().__init__(types.SimpleNamespace(write=write), protocol=4)
        self.fast = True


@dataclass
class LongList:
    """Stands for the tuple `(tag, shape, list(items))`, in which the list has `shape[0]` items."""

    tag: str
    shape: tuple[int, ...]
    items: Iterator[object]
    nbytes: int  # that the items take in their table

    def digest(self, stand_in: StandIn) -> bytes:
        hasher = xxh3_128(_PROTOCOL)
        held: deque[bytes] = deque()  # The last two writes may have to be joined.
        Pickler(held.append, stand_in).dump((self.tag, self.shape, []))
        opening = held.pop()[len(_PROTOCOL) + _FRAME.size : -len(pickle.TUPLE3 + pickle.STOP)]
        # The last batch of an iterator is written in another way if it has one item, so that gets a second.
        filler = [None] if self.shape[0] % _BATCH == 1 and self.shape[0] > 1 else []
        rebuilt, name = _Rebuilt(chain(self.items, filler)), bytes(len(opening) - _CALL_BYTES)

        def write(data: bytes) -> None:
            if not held:
                data = data[len(_PROTOCOL) :]
                data = data[: _FRAME.size] + opening + data[_FRAME.size + len(opening) :]
            held.append(data)
            if len(held) > 2:
                hasher.update(held.popleft())

        def stand_in_too(value: object) -> object:
            return None if value is rebuilt else name if value is _Rebuilt else stand_in(value)

        Pickler(write, stand_in_too).dump((rebuilt,))
        last = held.pop()
        if filler:
            body = last[_FRAME.size : -len(pickle.NONE + pickle.APPENDS + pickle.TUPLE1 + pickle.STOP)]
            if not body and _is_frame(held[-1]):  # The filler has begun a frame of its own.
                body = held.pop()[_FRAME.size :]
            ending = body + pickle.APPENDS + pickle.TUPLE3 + pickle.STOP
            last = (_FRAME.pack(pickle.FRAME, len(ending)) if body else b"") + ending
        for data in (*held, last[:-2], pickle.TUPLE3, pickle.STOP):
            hasher.update(data)
        return hasher.digest()


@dataclass
class _Rebuilt:
    items: Iterator[object]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rebuilt, (), None, self.items


def _is_frame(data: bytes) -> bool:
    return len(data) > _FRAME.size and data.startswith(_FRAME.pack(pickle.FRAME, len(data) - _FRAME.size))
