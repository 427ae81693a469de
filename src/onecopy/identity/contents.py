"""What a value holds when it counts whole: data, open files, the user's code, or what cannot be told."""

from __future__ import annotations

import ctypes
import io
import pickle
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from onecopy.attributes import attributes, holds_only_attributes, is_a, package_of
from onecopy.identity.definitions import is_code, is_users
from onecopy.identity.draws.generators import is_generator_type
from onecopy.identity.hashing import Hasher, UnstableValueError, qualified_name
from onecopy.identity.large_values import buffer_form, may_copy
from onecopy.identity.library_objects import is_output, library_state, metadata_of
from onecopy.system.open_files import file_behind
from onecopy.system.patches import unhooked

_ROWS_AT_ONCE = 1024
_MOST_SORTED = 100_000  # Each new worker of a memoized function sorts again.


class InstancesOf(NamedTuple):
    """Stands for the code that can still run on a class's instances, which is all but their constructor."""

    kind: type


@dataclass
class Contents:
    digest: bytes = b""
    files: list[str] = field(default_factory=list)  # that it holds open
    code: list[object] = field(default_factory=list)  # The digest has only the names of these.
    generators: list[object] = field(default_factory=list)  # Nor does it have the state of these.
    opaque: str | None = None  # the class of a part whose state cannot be told
    is_fingerprint: bool = False  # whether `fingerprint` made the digest, for a table that a key holds too


def contents_of(value: Any, by_key: bool = False, *, texts: set[str] | None = None) -> Contents:
    """Look through a value, and add its text to `texts`.

    A dict that is only read `by_key` counts in any order, since it may have a set's, which differs by rank.
    """
    if by_key and type(value) is dict and len(value) <= _MOST_SORTED:
        with suppress(TypeError):
            value = {key: value[key] for key in sorted(value)}
    hasher = _ContentHasher(texts)
    try:
        hasher.found.digest = hasher.digest(value)
    except UnstableValueError:
        hasher.found.opaque = f"{type(value).__name__} that holds itself"
    return hasher.found


class _ContentHasher(Hasher):
    def __init__(self, texts: set[str] | None) -> None:
        super().__init__(strict=False, texts=texts)
        self.found = Contents()
        self._numbers: dict[tuple[int, bool], int] = {}  # of the code that it has found

    def _stand_in(self, value: Any) -> object:
        if type(value) in (list, tuple, dict) and len(value) > _ROWS_AT_ONCE:
            return self._table_digest(type(value), value.items() if type(value) is dict else value)
        return super()._stand_in(value)

    def _table_digest(self, kind: type, table: Iterable[object]) -> bytes:
        """Hash rows of plain values with no call of Python for each, which is ten times quicker."""
        hasher, rows = xxh3_128(kind.__name__.encode()), iter(table)
        while some := list(islice(rows, _ROWS_AT_ONCE)):
            if self._texts is None and _add_plain(some, trial := hasher.copy()):
                hasher = trial
            else:
                hasher.update(self._digest(some))
        return hasher.digest()

    def canonical(self, value: Any) -> object:
        kind = type(value)
        if is_code(value):
            return "code", self._number_of(unhooked(value), value)
        if is_users(kind):
            self._number_of(kind, InstancesOf(kind))
        if is_generator_type(kind):  # Its state bears only on the calls that draw, and those are watched.
            self.found.generators.append(value)
            return "generator"
        if is_output(value):
            return "output"
        if (state := library_state(value)) is not None:
            return qualified_name(kind), state
        if is_a(value, Iterator) and not is_a(value, io.IOBase):  # A hit would not move it on.
            self.found.opaque = qualified_name(kind)
            return self.found.opaque
        if is_a(value, np.lib.npyio.NpzFile):  # It holds a proxy that answers no question about itself.
            return self.unpicklable(value, TypeError())
        if is_a(value, np.memmap) and value.filename:
            self.found.files.append(str(value.filename))
        if not is_users(kind) or hasattr(kind, "_fingerprint_"):
            return super().canonical(value), metadata_of(value)
        if kind.__base__ is dict:  # Pickling one would ask its `__getattr__`, which often raises `KeyError`.
            rest: object = dict(dict.items(value))
        else:
            rest = None if holds_only_attributes(value) else super().canonical(value)
        return qualified_name(kind), rest, sorted(attributes(value).items())  # Its pickle may leave some out.

    def _number_of(self, definition: object, code: object) -> int:
        number = self._numbers.setdefault((id(definition), type(code) is InstancesOf), len(self._numbers))
        if number == len(self.found.code):
            self.found.code.append(code)
        return number

    def unpicklable(self, value: object, cause: Exception) -> object:
        kind = type(value)
        if path := file_behind(value):
            self.found.files.append(path)
            return qualified_name(kind), path, str(getattr(value, "name", ""))  # An HDF5 dataset has both.
        if package_of(kind) == "multiprocessing" and hasattr(value, "get_obj"):  # a `Value` or an `Array`
            held = value.get_obj()
            return bytes(held) if may_copy(ctypes.sizeof(held)) else buffer_form(held)
        if package_of(kind) != "_thread" and kind.__module__ != "multiprocessing.synchronize":  # Not a lock.
            self.found.opaque = qualified_name(kind)
        return qualified_name(kind)


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: object) -> types.NotImplementedType:
        raise ValueError("not plain")


def _add_plain(rows: list[object], hasher: xxh3_128) -> bool:
    """Add rows to a hash, and tell whether they were all plain."""
    # A later protocol would take sets, whose order varies.
    pickler = _PlainPickler(types.SimpleNamespace(write=hasher.update), protocol=3)
    pickler.fast = True
    try:
        pickler.dump(rows)
    except (ValueError, OverflowError):
        return False
    return True
