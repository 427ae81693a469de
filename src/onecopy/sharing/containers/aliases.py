"""Rows that are one object in several places, as a COCO annotation is in a list and in two indexes.

Each place stores the row's value. So that an edit shows in all of them, such a list has a second one of
*links*, which give each object a number to be lent under. That covers rows and their direct items.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np

from onecopy.attributes import ATOMS
from onecopy.identity.snapshots import is_constant
from onecopy.sharing.containers.loans import Loans

# A row's number. If it holds aliases, they follow as pairs of a key in the row and a number.
Link = int | tuple[Any, ...]


class Aliases:
    """Finds the objects that several tables, or several rows of one, have in common."""

    def __init__(self, tables: dict[int, Collection[Any]]) -> None:
        ids = {
            name: np.fromiter(map(id, _objects_in(rows)), np.uint64)
            for name, rows in tables.items()
            if not is_constant(next(iter(rows), None))
        }
        found, times = np.unique(np.concatenate([np.empty(0, np.uint64), *ids.values()]), return_counts=True)
        repeated = found[times > 1]
        self._tables = {name: tables[name] for name in ids if np.isin(ids[name], repeated).any()}
        self._numbers: dict[int, int | None] = dict.fromkeys(repeated.tolist())
        self._unused = count()

    def links(self, name: int) -> Iterator[Link] | None:
        return map(self._link, self._tables[name]) if name in self._tables else None

    def _link(self, row: object) -> Link:
        inner = [(key, self._number(item)) for key, item in _items(row) if id(item) in self._numbers]
        return (self._number(row), *inner) if inner else self._number(row)

    def _number(self, value: object) -> int:
        """Count in the order of writing, which unlike an address is the same on every rank."""
        number = self._numbers.get(id(value))
        if number is None:
            number = next(self._unused)
            if id(value) in self._numbers:
                self._numbers[id(value)] = number
        return number


def hand_out_linked(loans: Loans, link: Link, stored: Any, *, as_copy: bool) -> Any:
    number, *inner = (link,) if isinstance(link, int) else link
    if inner:
        items = list(stored) if type(stored) is tuple else stored
        for key, item_number in inner:
            items[key] = loans.hand_out(item_number, items[key], as_copy=as_copy)
        stored = tuple(items) if type(stored) is tuple else items
    return loans.hand_out(number, stored, as_copy=as_copy)


def cells_of(row: Any) -> Collection[Any]:
    """Return the items of a dict, list or tuple. Any other row is its own one cell."""
    cells: Collection[Any] = (
        row.values() if type(row) is dict else row if type(row) in (list, tuple) else [row]
    )
    return cells


def _items(row: Any) -> Iterable[tuple[Any, Any]]:
    return row.items() if type(row) is dict else enumerate(row) if type(row) in (list, tuple) else ()


def _objects_in(rows: Iterable[Any]) -> Iterator[object]:
    for row in rows:
        if not is_constant(row):
            yield row
            if not ATOMS.issuperset(map(type, items := cells_of(row))):
                yield from (item for item in items if item is not row and not is_constant(item))
