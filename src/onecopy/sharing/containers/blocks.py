"""A list as blocks of 65,536 rows: by column where the rows have one shape, else one pickle a row.

A block's description is JSON: the form of its rows, their keys if they are dicts, and its columns.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from onecopy.memory.stores.blob import BlobWriter
from onecopy.sharing.containers.fields import KINDS, Column, cell_reader, prepare, read_cells, write_column
from onecopy.sharing.containers.pickled_rows import decode_row, encode_in_pieces
from onecopy.sharing.containers.regions import ListLayout, Region, RegionWriter
from onecopy.sharing.containers.texts import text_reader

BLOCK_BITS = 16
BLOCK_ROWS = 1 << BLOCK_BITS
_RUN_ROWS = 512  # Read at once while iterating. A whole number of a text column's groups.
_MOST_FIELDS = 32
_SAMPLED_ROW = 64  # Every so many rows, one is weighed.
_MOST_HELD_CHARACTERS = 32 << 20
_WRITE_BYTES = 1 << 20

Reader = Callable[[int], Any]


class _Shape(NamedTuple):
    form: str  # "cell", "tuple", "list" or "dict"
    keys: tuple[str, ...]
    types: tuple[type, ...]


class ListWriter:
    """Writes blocks, of which all but the last must be full."""

    def __init__(self, writer: BlobWriter) -> None:
        self._region = RegionWriter(writer)
        self._descriptions: list[bytes] = []
        self._length = 0

    def add_rows(self, rows: Iterable[object]) -> None:
        rows = iter(rows)
        for first in rows:
            self._add_block(first, islice(rows, BLOCK_ROWS - 1))

    def add_columns(
        self, count: int, columns: Iterable[tuple[str, Any]], form: str = "tuple", keys: Sequence[str] = ()
    ) -> None:
        """Add a block, from the kind and the prepared cells of each column."""
        self._close_block(count, form, keys, [write_column(self._region, *column) for column in columns])

    def finish(self) -> ListLayout:
        region = self._region
        start = region.append(b"".join(self._descriptions))
        blocks = region.append_integers(np.cumsum([start, *map(len, self._descriptions)]))
        return ListLayout(region.start, region.size, self._length, blocks, region.hexdigest())

    def _add_block(self, first: object, rest: Iterator[object]) -> None:
        rows = chain([first], rest)
        if shape := _shape_of(first):
            held, others = _hold(shape, rows)
            if others is None and (columns := _to_columns(shape, held)):
                self.add_columns(len(held), columns, shape.form, shape.keys)
                return
            rows = chain(held, others or (), rows)
        self._add_pickles(rows)

    def _add_pickles(self, rows: Iterator[object]) -> None:
        start, bounds, pending = self._region.append(b""), array("q", [0]), bytearray()
        for number, row in enumerate(rows, self._length):
            end = bounds[-1]
            for piece in encode_in_pieces(row, number):
                end += len(piece)
                if len(pending) + len(piece) < _WRITE_BYTES:
                    pending += memoryview(piece)  # type: ignore[arg-type]
                else:  # A row's large array goes straight from where it lies.
                    self._region.append(pending, align=1)
                    self._region.append(piece, align=1)
                    pending = bytearray()
            bounds.append(end)
        self._region.append(pending, align=1)
        places = start, self._region.append_integers(np.asarray(bounds))
        self._close_block(len(bounds) - 1, "pickle", (), [places])

    def _close_block(self, count: int, form: str, keys: Sequence[str], columns: list[Column]) -> None:
        self._descriptions.append(json.dumps([count, form, keys, columns], separators=(",", ":")).encode())
        self._length += count


def _shape_of(row: Any) -> _Shape | None:
    kind = type(row)
    if kind in KINDS:
        return _Shape("cell", (), (kind,))
    if kind not in (tuple, list, dict) or not 0 < len(row) <= _MOST_FIELDS:
        return None
    keys = tuple(row) if kind is dict else ()
    types = tuple(map(type, row.values() if kind is dict else row))
    fits = all(type(key) is str and key.isascii() for key in keys) and KINDS.keys() >= set(types)
    return _Shape(kind.__name__, keys, types) if fits else None


def _hold(shape: _Shape, rows: Iterator[Any]) -> tuple[list[Any], list[Any] | None]:
    """Take rows while they fit the shape and RAM. Return them and, if that stops early, the next row."""
    held: list[Any] = []
    form, _, types = shape
    characters = 0
    for number, row in enumerate(rows):
        if form == "cell":
            fits = type(row) is types[0]
        elif form == "tuple":
            fits = type(row) is tuple and tuple(map(type, row)) == types
        elif fits := _shape_of(row) == shape:
            row = row.copy()  # A generator may fill the same one again.
        if fits and not number % _SAMPLED_ROW:
            cells = (row,) if form == "cell" else row.values() if form == "dict" else row
            characters += _SAMPLED_ROW * sum(len(cell) for cell in cells if isinstance(cell, str))
            fits = characters <= _MOST_HELD_CHARACTERS
        if not fits:
            return held, [row]
        held.append(row)
    return held, None


def _to_columns(shape: _Shape, rows: list[Any]) -> list[tuple[str, Any]] | None:
    kinds = [KINDS[cell_type] for cell_type in shape.types]
    fields = shape.keys or range(len(kinds))
    try:
        return [
            (kind, prepare(kind, rows if shape.form == "cell" else list(map(itemgetter(field), rows))))
            for kind, field in zip(kinds, fields)
        ]
    except OverflowError:
        return None


class Block:
    def __init__(self, region: Region, layout: ListLayout, number: int) -> None:
        bounds = region.numbers(layout.blocks)
        self._region = region
        self._count, self._form, self._keys, self._columns = json.loads(
            region.chars()[bounds[number] : bounds[number + 1]]
        )
        self.is_flat = self._form != "pickle"  # whether no field of a row can be edited
        self.is_constant = self._form in ("cell", "tuple")

    def reader(self, field: object) -> Reader:
        """Return a function from a row's place in the block to the row, or to one field of it."""
        if column := self._column(field):
            return cell_reader(self._region, column)
        read = self._pickle_reader() if self._form == "pickle" else self._row_reader()
        return read if field is None else lambda row: read(row)[field]

    def rows(self, field: object) -> Iterator[Any]:
        if self._form == "pickle":
            return map(self.reader(field), range(self._count))
        return chain.from_iterable(self._run(field, start) for start in range(0, self._count, _RUN_ROWS))

    def integers(self, field: object) -> Any:
        """Return a view of the rows, or of one field, if they are stored as integers."""
        column = self._column(field)
        return self._region.numbers(column[1]) if column and column[0] == "int" else None

    def _column(self, field: object) -> Column | None:
        if field is None:
            return self._columns[0] if self._form == "cell" else None
        if self._form in ("cell", "pickle"):
            return None
        column: Column = (dict(zip(self._keys, self._columns)) if self._keys else self._columns)[field]
        return column

    def _run(self, field: object, start: int) -> Iterable[Any]:
        stop = min(start + _RUN_ROWS, self._count)
        if column := self._column(field):
            return read_cells(self._region, column, start, stop)
        columns = [read_cells(self._region, column, start, stop) for column in self._columns]
        if self._form == "cell":
            return map(itemgetter(field), columns[0])
        if self._form == "dict":
            return map(dict, map(zip, repeat(self._keys), zip(*columns)))
        return zip(*columns) if self._form == "tuple" else map(list, zip(*columns))

    def _row_reader(self) -> Reader:
        if self._form == "tuple" and [column[0] for column in self._columns] == ["str", "int"]:
            _, templates, middles = self._columns[0]
            return text_reader(self._region, templates, middles, self.integers(1))
        readers, keys = [cell_reader(self._region, column) for column in self._columns], self._keys
        if self._form == "cell":
            return readers[0]
        if self._form == "dict":
            return lambda row: {key: read(row) for key, read in zip(keys, readers)}
        if self._form == "list":
            return lambda row: [read(row) for read in readers]
        if len(readers) == 2:
            first, second = readers
            return lambda row: (first(row), second(row))
        return lambda row: tuple([read(row) for read in readers])

    def _pickle_reader(self) -> Reader:
        start, places = self._columns[0]
        chars, bounds = self._region.chars(start), self._region.numbers(places)
        return lambda row: decode_row(chars[bounds[row] : bounds[row + 1]])
