"""Noticing, at the read of a sample, that its row of a long table has been edited."""

from __future__ import annotations

import marshal
import sys
from collections.abc import Callable
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from onecopy.attributes import frame_types, is_a
from onecopy.identity.snapshots import is_constant
from onecopy.memory.codec import is_plain_tensor
from onecopy.memory.stores.blob import is_shared

_MOST_COPIED_BYTES = 32_000_000  # of one table. A list's rows are not copied, so it may have 4 million.
_MOST_HASHED_ROWS, _MOST_ROW_BYTES = 100_000, 512
_MOST_COLUMNS = 16
_SPOT_ROWS = 64
_MARSHAL_VERSION = 2  # Later ones record which equal values are one object.

Cell = Callable[[int], object]
Column = tuple[Cell, Cell]  # what a row holds, and what it held


def columns_of(table: Any, length: int) -> list[Column]:
    """Copy a list, array, tensor or frame with a row for each sample. Return nothing for any other value."""
    if type(table) is list:
        return _of_list(table) if len(table) == length and sys.getsizeof(table) <= _MOST_COPIED_BYTES else []
    arrays = []
    if is_a(table, frame_types()):
        blocks = [block.values for block in table._mgr.blocks if type(block.values) is np.ndarray]
        arrays = [column for block in blocks for column in np.atleast_2d(block)][:_MOST_COLUMNS]
    elif type(table) is np.ndarray:
        arrays = [table]
    elif is_plain_tensor(table):
        with suppress(TypeError, RuntimeError):  # NumPy lacks its type.
            arrays = [table.detach().numpy()]
    fit = [each for each in arrays if each.shape[:1] == (length,) and each.nbytes <= _MOST_ROW_BYTES * length]
    if is_shared(table) or sum(each.nbytes for each in fit) > _MOST_COPIED_BYTES:
        return []
    return [(_cells(each), _cells(each.copy())) for each in fit]


def has_row(columns: list[Column], index: int) -> bool:
    """Tell whether a row is as it was."""
    try:
        for now, before in columns:
            if (cell := now(index)) is not (held := before(index)) and cell != held:
                return False
    except Exception:  # The table is shorter, or has an array in the place of a number.
        return False
    return True


def has_its_constants(table: Any, columns: list[Column]) -> bool:
    """Tell a list whose rows cannot be edited and are all in place, far sooner than hashing it would."""
    held = getattr(columns[0][1], "__self__", None) if columns else None
    if type(held) is not list or len(held) != len(table) or not all(map(is_, table, held)):
        return False
    return all(map(is_constant, held[:: len(held) // _SPOT_ROWS + 1]))


def _of_list(rows: list[Any]) -> list[Column]:
    def digest(index: int) -> int:
        return xxh3_64_intdigest(marshal.dumps(rows[index], _MARSHAL_VERSION))

    with suppress(ValueError):  # The rows hold objects.
        is_editable = 0 < len(rows) <= _MOST_HASHED_ROWS and type(rows[0]) in (list, dict)
        if is_editable and len(marshal.dumps(rows[0], _MARSHAL_VERSION)) <= _MOST_ROW_BYTES:
            return [(digest, np.fromiter(map(digest, range(len(rows))), np.uint64).item)]
    return [(rows.__getitem__, rows.copy().__getitem__)]


def _cells(array: Any) -> Cell:
    if array.dtype.hasobject:
        return array.item if array.ndim == 1 else lambda index: array[index].tolist()
    if array.ndim == 1 and array.itemsize in (1, 2, 4, 8):
        return array.view(f"u{array.itemsize}").item  # type: ignore[no-any-return]  # NaN then equals itself.
    return lambda index: array[index : index + 1].tobytes()
