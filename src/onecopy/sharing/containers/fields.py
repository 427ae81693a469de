"""One field of a block's rows, stored side by side. A column's description is its kind and its places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import PosixPath
from typing import Any

import numpy as np

from onecopy.sharing.containers.regions import Region, RegionWriter
from onecopy.sharing.containers.texts import Texts, read_texts, text_reader, write_texts

Column = tuple[Any, ...]

_TEXT_TYPES: dict[str, Any] = {"str": str, "path": PosixPath, "numpy.str": np.str_}
_NUMPY_TYPES = {f"numpy.{np.dtype(code).name}": np.dtype(code).type for code in "?bBhHiIlLefd"}
_TYPES = {"none": type(None), "bool": bool, "int": int, "float": float, **_TEXT_TYPES, **_NUMPY_TYPES}
KINDS = {cell_type: kind for kind, cell_type in _TYPES.items()}
_READ_AS_STORED = ("str", "bool", "int", "float")


def prepare(kind: str, cells: Sequence[Any]) -> Any:
    """Return what `write_column` takes. Raises OverflowError for an integer beyond 64 bits."""
    if kind in _TEXT_TYPES:
        return Texts.of(cells if kind == "str" else list(map(str, cells)))
    return None if kind == "none" else np.array(cells, np.int64 if kind == "int" else _TYPES[kind])


def write_column(region: RegionWriter, kind: str, cells: Any) -> Column:
    if cells is None:
        return (kind,)
    if kind == "tuple":  # Its cells are the kind and the prepared cells of each inner column.
        return kind, *(write_column(region, *inner) for inner in cells)
    if isinstance(cells, Texts):
        return kind, *write_texts(region, cells)
    if cells.dtype.kind in "iu":
        return kind, region.append_integers(cells)
    # A memoryview cannot read half floats.
    return kind, region.append_numbers(cells, "f" if cells.dtype == np.float16 else cells.dtype.char)


def cell_reader(region: Region, column: Column) -> Callable[[int], Any]:
    kind, *places = column
    if kind == "none":
        return lambda _: None
    if kind == "tuple":
        readers = [cell_reader(region, inner) for inner in places]
        return lambda row: tuple([read(row) for read in readers])
    read = text_reader(region, *places) if kind in _TEXT_TYPES else region.numbers(*places).__getitem__
    cell_type = _TYPES[kind]
    return read if kind in _READ_AS_STORED else lambda row: cell_type(read(row))


def read_cells(region: Region, column: Column, start: int, stop: int) -> list[Any]:
    kind, *places = column
    if kind == "none":
        return [None] * (stop - start)
    if kind == "tuple":
        return list(zip(*(read_cells(region, inner, start, stop) for inner in places)))
    if kind in _TEXT_TYPES:
        cells: list[Any] = read_texts(region, places[0], places[1], start, stop)
    else:
        cells = region.numbers(*places)[start:stop].tolist()
    return cells if kind in _READ_AS_STORED else list(map(_TYPES[kind], cells))
