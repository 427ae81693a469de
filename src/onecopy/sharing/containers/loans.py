"""The rows that this process has read from a shared list or dict, so that an edit of one takes effect.

A row is an ordinary object, which cannot report a write. So it is lent:

1. While anything refers to a row or to a part of it, each read gives that same row, as a list would.
2. Once nothing does, it is compared with its digest. If they differ it stays for good, in private.
3. Code that makes a sample (see `callers.py`) gets a copy, which is not lent.
"""

from __future__ import annotations

import gc
import os
import pickle
import sys
import threading
from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import numpy as np
from xxhash import xxh3_64

from onecopy.attributes import ATOMS, is_a
from onecopy.identity.snapshots import is_constant
from onecopy.memory import codec

_READS_BETWEEN_SWEEPS = 32
_READ_BITS = 16  # A large row counts as one more read for each 64 KiB, so that few of them pile up.
_ABSENT = object()

_lock = threading.RLock()
_lenders: WeakSet[Loans] = WeakSet()


class Loans:
    """Rows by any key. It crosses `multiprocessing` with those that were edited."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, Any] = {}  # both lent and edited
        # For each that is not known to be edited: its digest, its parts, and the references to those.
        self._lent: dict[Hashable, tuple[int | None, list[object], list[int]]] = {}
        self._reads_left = 0
        self._is_sweeping = False

    def hand_out(self, key: Hashable, stored: Any, *, as_copy: bool, is_flat: bool = False) -> Any:
        """Return a row as it is now, given a fresh copy of what is stored. A flat one has no parts."""
        if self._reads_left <= 0 and self._lent:
            self.sweep()
        self._reads_left -= 1
        if as_copy:
            row = self.rows.get(key, _ABSENT)
            return stored if row is _ABSENT else _copy_of(row)
        if not is_flat and is_constant(stored):
            return stored
        with _lock:
            row = self.rows.setdefault(key, stored)
            if row is stored:
                if not self._lent:
                    _lenders.add(self)
                    if _after_collection not in gc.callbacks:
                        gc.callbacks.append(_after_collection)
                parts = [] if is_flat else _parts_of(row)
                digest, size = _digest_of(row, parts)
                self._lent[key] = digest, parts, _references(parts) if parts else []
                self._reads_left -= size >> _READ_BITS
            return row

    def sweep(self, *, held_too: bool = False) -> None:
        """Keep the rows that were edited, and let go of the others that nothing refers to."""
        with _lock:
            if self._is_sweeping:  # The collector has interrupted a sweep.
                return
            self._is_sweeping, before = True, len(self.rows)
            try:
                self._sweep(held_too)
                if before > 2 * (len(self.rows) + _READS_BETWEEN_SWEEPS):  # A dict never shrinks by itself.
                    self.rows, self._lent = dict(self.rows), dict(self._lent)
            finally:
                self._is_sweeping, self._reads_left = False, _READS_BETWEEN_SWEEPS + len(self._lent)

    def _sweep(self, held_too: bool) -> None:
        rows, lent, alone = self.rows, self._lent, {0: object()}
        unheld = sys.getrefcount(alone[0])
        for key in reversed(list(lent)):  # A row is lent after the rows that it holds.
            digest, parts, references = lent[key]
            is_held = sys.getrefcount(rows[key]) > unheld or (parts and _references(parts) != references)
            if is_held and not held_too:
                continue
            if digest is None or _digest_of(rows[key], parts)[0] != digest:
                del lent[key]
            elif not is_held:
                del lent[key], rows[key]

    def count_edits(self, *, quickly: bool = False) -> int:
        """With `quickly`, an edit may be missed while many rows are lent."""
        if self._lent and not (quickly and len(self._lent) > 2 * _READS_BETWEEN_SWEEPS):
            self.sweep(held_too=True)
        return len(self.rows) - len(self._lent)

    def edits(self) -> dict[Hashable, Any]:
        with _lock:
            listed = self.rows.copy() if self.count_edits() else {}
            return {key: row for key, row in listed.items() if key not in self._lent}

    def is_edited(self, key: Hashable) -> bool:
        if key not in self.rows:
            return False
        with _lock:
            loan = self._lent.get(key)
            return key in self.rows and (
                loan is None or _digest_of(self.rows.get(key), loan[1])[0] != loan[0]
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Loans, (), {"rows": self.edits()}  # As state, since an edited row may lead back here.


def _digest_of(row: object, parts: list[object]) -> tuple[int | None, int]:
    """Return a digest that holds within this process, if the row has one, and its size in bytes."""
    digest, size = xxh3_64(), 0
    try:
        # A plain pickle is quicker, but would copy the arrays among a row's parts.
        for piece in codec.encode(row) if parts else [pickle.dumps(row)]:
            digest.update(piece)  # type: ignore[arg-type]
            size += len(piece)
    except Exception:  # It has been given something like a lambda.
        return None, 0
    return digest.intdigest(), size


def _copy_of(row: object) -> Any:
    with suppress(Exception):  # One that cannot be pickled is given as it is, as a list would give it.
        return codec.as_stored(row)
    return row


def _parts_of(row: object) -> list[object]:
    """List the objects that only a fresh row leads to. Its class, or a member of an enum, is not one."""
    parts: list[object] = []
    met: dict[int, int] = {}
    pending = [*_held_by(row, parts), object()]
    item = pending.pop()
    unheld = sys.getrefcount(item)
    while pending:
        item = pending.pop()
        met[id(item)] = times = met.get(id(item), 0) + 1
        if sys.getrefcount(item) - times == unheld:
            parts.append(item)
            pending += _held_by(item, parts)
    return parts


def _held_by(value: Any, parts: list[object]) -> list[object]:
    """Return what a value refers to. Add to `parts` what its views would refer to in its place."""
    if type(value) is np.ndarray and value.base is not None:
        parts.append(value.base)
    elif (torch := sys.modules.get("torch")) and is_a(value, torch.Tensor) and value.layout == torch.strided:
        parts.append(_Storage(value.untyped_storage()))
    return [item for item in gc.get_referents(value) if type(item) not in ATOMS]


class _Storage:
    """A tensor's memory, whose users torch counts where Python does not see it."""

    def __init__(self, storage: Any) -> None:
        from onecopy.system.torch_internals import storage_users

        self._storage, self._count = storage, storage_users

    def users(self) -> int:
        return self._count(self._storage)


def _references(parts: list[object]) -> list[int]:
    return [part.users() if type(part) is _Storage else sys.getrefcount(part) for part in parts]


def _sweep_all() -> None:
    """Free what a dropped `list(rows)` has left, although nothing may read those rows again."""
    if _lenders and _lock.acquire(blocking=False):
        try:
            for loans in list(_lenders):
                loans.sweep()
        finally:
            _lock.release()


def _after_collection(phase: str, details: dict[str, int]) -> None:
    # torch aborts if it is used while Python ends.
    if phase == "stop" and details["generation"] == 2 and not sys.is_finalizing():
        _sweep_all()


def _before_fork() -> None:
    _lock.acquire()  # So that the child finds no sweep half done.
    _sweep_all()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock)
