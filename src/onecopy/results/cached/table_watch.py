"""Noticing that a row of a source's tables is edited after its key was made.

A shuffle or a new label would otherwise store samples under a key that stands for others. Hashing the tables
again would take seconds in every worker, so a miss compares its own row.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from onecopy.identity.hashing import UnstableValueError, fingerprint
from onecopy.memory.codec import tensor_bytes
from onecopy.samples import Source

_MOST_COPIED_BYTES = 32_000_000  # of one table. A list's rows are not copied, so it may have 4 million.


class TableWatch:
    """Holds a shallow copy of each list, array, tensor and frame that has a row for every sample."""

    def __init__(self, source: Source, length: int) -> None:
        self._copies = {
            name: table.clone() if isinstance(table, torch.Tensor) else copy.copy(table)
            for name, table in getattr(source, "__dict__", {}).items()
            if 0 < _own_bytes(table) <= _MOST_COPIED_BYTES and len(table) == length
        }

    @property
    def names(self) -> list[str]:
        return list(self._copies)

    def edited(self, source: Source, rows: list[int]) -> list[str]:
        """Name the tables that differ from their copies in length, or in one of some rows."""
        held: dict[str, Any] = getattr(source, "__dict__", {})
        now: Any
        return [
            name
            for name, before in self._copies.items()
            # Another type is the source's own doing, such as a table that it leaves out of its pickle.
            if (type(now := held.get(name)) is type(before) or _own_bytes(now))
            and (len(now) != len(before) or not all(_is_as_before(now, before, i) for i in rows))
        ]

    def forget(self, names: Iterable[str]) -> None:
        """Stop watching what the source's own loads change: a counter, or a cache of its own."""
        if not self._copies.keys().isdisjoint(names):
            self._copies = {name: table for name, table in self._copies.items() if name not in names}


def _own_bytes(table: Any) -> int:
    """Return what a shallow copy takes, or 0 for what is no private table."""
    if type(table) is list:
        return sys.getsizeof(table)
    if type(table) is np.ndarray:
        return table.nbytes if table.ndim else 0
    if type(table) is torch.Tensor:
        is_plain = table.ndim and table.layout == torch.strided and table.is_cpu and not table.requires_grad
        return table.nbytes if is_plain and not table.is_nested and not table.is_shared() else 0
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and type(table) in (pandas.DataFrame, pandas.Series)
    return 8 * table.size if is_frame else 0


def _row(table: Any, index: int) -> Any:
    if type(table) is list:
        return table[index]
    if type(table) is np.ndarray:
        return table[index] if table.dtype.hasobject else table[index : index + 1].tobytes()
    if type(table) is torch.Tensor:
        return tensor_bytes(table[index]).tobytes()
    return table.iloc[index].tolist() if table.ndim == 2 else table.iloc[index]


def _cells(frame: Any, index: int) -> list[object]:
    """Return what changes with a frame's row, many times sooner than `iloc` gives the row."""
    cells: list[object] = []
    for block in frame._mgr.blocks:
        values = block.values
        if type(values) is np.ndarray:
            cell = values[..., index : index + 1]
            cells.append(cell.tolist() if values.dtype.hasobject else cell.tobytes())
        elif hasattr(values, "_pa_array"):  # Arrow's arrays never change, so an edit replaces this one.
            cells.append(id(values._pa_array))
        else:
            cells.append(values[..., index : index + 1].tolist() if values.ndim == 2 else values[index])
    return cells


def _is_as_before(table: object, before: object, index: int) -> bool:
    if type(table) is type(before) and hasattr(type(table), "iloc"):
        with suppress(Exception):
            if _cells(table, index) == _cells(before, index):
                return True
    now, then = _row(table, index), _row(before, index)
    if now is then or then is None:  # None is a place for the source's own cache to fill.
        return True
    if hasattr(before, "columns") and type(now) is list:  # New columns, as for predictions, are harmless.
        now = now[: len(then)]
    with suppress(Exception):  # Arrays inside a row have no plain answer.
        if (now == then) is True:
            return True
    try:
        return fingerprint(now) == fingerprint(then)
    except UnstableValueError:
        return True
