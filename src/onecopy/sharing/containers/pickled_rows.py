"""A row of any shape as bytes that are the same wherever the row is equal.

A pickle records which equal strings are one object, and a set in the order of this process's hashes. So
a row is first copied into a form that has neither. Rows of built-in values are then a bare pickle, and
any other is byte 0 and the sample codec's payload.
"""

from __future__ import annotations

import pickle
import reprlib
from contextlib import suppress
from typing import Any

import numpy as np

from onecopy.attributes import is_a, library_types
from onecopy.errors import OnecopyError, UnsupportedError
from onecopy.identity.hashing import fingerprint
from onecopy.memory import codec
from onecopy.memory.libc import Buffer
from onecopy.sharing.containers.buffer_pickles import Call

MAX_DEPTH = 100
_NUMBERS = frozenset({int, float, bool, type(None)})
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__new__", "__slots__", "__del__", "__hash__")


class _NestingError(Exception):
    pass


def encode_row(row: object, number: int) -> bytes:
    return b"".join(encode_in_pieces(row, number))  # type: ignore[arg-type]


def encode_in_pieces(row: object, number: int) -> list[Buffer]:
    try:
        form = _Canonical()
        copy = form.of(row, 0)
        if form.is_built_in:
            return [pickle.dumps(copy, protocol=5)]
        return [b"\0", *codec.encode(copy)]
    except (_NestingError, RecursionError):
        raise UnsupportedError(
            f"cannot share row {number}, a {type(row).__name__}: it is cyclic (it holds itself), or is "
            f"nested more than {MAX_DEPTH} deep. Refer to other rows by index instead."
        ) from None
    except (OnecopyError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"cannot share row {number}, {reprlib.repr(row)}: {error}. Rows must be picklable."
        ) from error


def decode_row(data: bytes) -> Any:
    if data[0]:
        return pickle.loads(data)
    return codec.decode(np.frombuffer(data, np.uint8, offset=1).copy())


class _Canonical:
    """Copies a row so that equal strings are one object, tuples never are, and sets are in order."""

    def __init__(self) -> None:
        self.is_built_in = True
        self._strings: dict[object, object] = {}
        self._copies: dict[int, object] = {}

    def of(self, value: object, depth: int) -> Any:
        kind = type(value)
        if kind in _NUMBERS:
            return value
        if kind is str or kind is bytes:
            return self._strings.setdefault(value, value)
        if depth >= MAX_DEPTH:
            raise _NestingError
        if kind is tuple:
            return tuple(self._items(value, depth + 1))
        # A copy is on record only once it is whole, so a cycle runs into the limit on depth.
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value, depth + 1)
        return self._copies[id(value)]

    def _items(self, items: Any, depth: int) -> list[Any]:
        if _NUMBERS.issuperset(map(type, items)):
            return list(items)
        return [self.of(item, depth) for item in items]

    def _copy(self, value: Any, depth: int) -> object:
        kind = type(value)
        if kind is list:
            return self._items(value, depth)
        if kind is dict:
            return {self.of(key, depth): self.of(item, depth) for key, item in value.items()}
        if kind is set or kind is frozenset:
            sortable = set(map(type, value)) in ({str}, {int})
            return Call(kind, (self._items(sorted(value, key=None if sortable else fingerprint), depth),))
        self.is_built_in = False
        if is_a(value, library_types("pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array")):
            return _without_the_rest(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields") and not hasattr(value, "__dict__"):
            return tuple.__new__(kind, self._items(value, depth))
        if hasattr(value, "__dict__") and all(map(_is_default, _HOOKS, [kind] * len(_HOOKS))):
            copy = object.__new__(kind)
            vars(copy).update(self._copy(vars(value), depth))
            return copy
        return value


def _without_the_rest(piece: Any) -> Any:
    """The pickle of a slice of Arrow's has all the memory from which it was cut."""
    with suppress(NotImplementedError, TypeError):  # Arrow cannot measure, or take from, every type.
        if piece.get_total_buffer_size() > 2 * piece.nbytes:
            return piece.take(np.arange(len(piece)))
    return piece


def _is_default(hook: str, kind: type) -> bool:
    """Tell whether a class leaves a hook alone, so that a copy of its attributes pickles as it does."""
    return getattr(kind, hook, None) in (getattr(object, hook, None), None)
