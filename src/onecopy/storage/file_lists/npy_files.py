"""`.npy` lists, read in pieces: a mapping would leave the whole file in this process's RSS."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from tokenize import TokenError
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from onecopy.errors import ArgumentError
from onecopy.storage.file_lists.batches import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    SAMPLE_ROWS,
    Batch,
    first_texts,
    number_array,
    strings_array,
    text_array,
)
from onecopy.storage.file_lists.column_choice import ColumnSample, Wanted
from onecopy.storage.file_lists.names import names_label, names_path

_MOST_COLUMNS = MAX_LINE_BYTES // 2  # as in a line of text


def read_npy(file: str, wanted: Wanted) -> Iterator[Batch]:
    with open(file, "rb") as stream:
        shape, by_column, dtype = _read_header(file, stream)
        body, count, width = stream.tell(), shape[0], math.prod(shape[1:])

        def read(start: int, items: int) -> NDArray[Any]:
            stream.seek(body + start * dtype.itemsize)
            return np.frombuffer(stream.read(items * dtype.itemsize), dtype)

        def read_columns(start: int, rows: int) -> list[NDArray[Any]]:
            if dtype.names:
                records = read(start, rows)
                return [records[name] for name in dtype.names]
            if by_column:
                return [read(column * count + start, rows) for column in range(width)]
            return list(read(start * width, rows * width).reshape(rows, width).T)

        if not count:
            return
        chosen = _choose(file, dtype.names, read_columns(0, min(count, SAMPLE_ROWS)), wanted)
        step = max(1, CHUNK_BYTES // (width * dtype.itemsize))
        for start in range(0, count, step):
            rows = min(step, count - start)
            columns = read_columns(start, rows)
            yield Batch(
                [_to_arrow(file, columns[at]) for at in chosen], np.arange(start + 1, start + rows + 1)
            )


def _choose(
    file: str, names: tuple[str, ...] | None, first_rows: list[NDArray[Any]], wanted: Wanted
) -> list[int]:
    cells = [first_texts(_to_arrow(file, column)) if _is_plain(column) else [""] for column in first_rows]
    if not names and len(cells) == 2 and names_path(cells[0][0]) and names_label(cells[1][0]):
        raise ArgumentError(f"{file!r}, row 1: this looks like a header.", remedy="Save array[1:] instead.")
    title = repr(file) if names else f"{file!r}, whose shape is taken for (rows, columns),"
    return ColumnSample(title, names or [""] * len(cells), cells).choose(wanted)


def _read_header(file: str, stream: BinaryIO) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, by_column, dtype = read(stream)
    except (ValueError, TypeError, SyntaxError, TokenError) as error:
        raise ArgumentError(
            f"{file!r} has a damaged .npy header: {error}.", remedy="Save it again."
        ) from error
    if dtype.hasobject:
        raise ArgumentError(
            f"{file!r} holds Python objects, so it is a pickle, and loading it can run any code.",
            remedy=f"If you trust it, call onecopy.once(np.load)({file!r}, allow_pickle=True). "
            "Or save it again with np.save(path, array.astype(str)).",
        )
    is_table = len(shape) == 2 and not dtype.names and 0 < shape[1] <= _MOST_COLUMNS
    if not (len(shape) == 1 or is_table) or shape[0] < 0:
        raise ArgumentError(
            f"{file!r} has the shape {shape}.",
            remedy=f"Save it as (rows,) or (rows, columns), with up to {_MOST_COLUMNS} columns.",
        )
    if not 0 < dtype.itemsize <= 4 * MAX_LINE_BYTES:
        raise ArgumentError(f"{file!r} has cells of type {dtype}; the limit is {MAX_LINE_BYTES} characters.")
    if os.fstat(stream.fileno()).st_size < stream.tell() + math.prod(shape) * dtype.itemsize:
        raise ArgumentError(
            f"{file!r} is cut short: its header promises {shape[0]:,} rows.", remedy="Copy it again."
        )
    return shape, by_column, dtype


def _is_plain(cells: NDArray[Any]) -> bool:
    return cells.ndim == 1 and cells.dtype.kind in "biufSU"


def _to_arrow(file: str, cells: NDArray[Any]) -> pa.Array:
    if not _is_plain(cells):
        raise ArgumentError(
            f"{file!r} has cells of type {cells.dtype}.", remedy="Save paths and labels as text or numbers."
        )
    if cells.dtype.kind in "bif" or (cells.dtype.kind == "u" and cells.max() < 1 << 63):
        return number_array(cells)
    cells = np.ascontiguousarray(cells.astype(str) if cells.dtype.kind == "u" else cells)
    cells = cells.astype(cells.dtype.newbyteorder("="), copy=False)
    units = cells.view(np.uint8 if cells.dtype.kind == "S" else np.uint32).reshape(len(cells), -1)
    if (highest := int(units.max())) > sys.maxunicode:
        raise ArgumentError(f"{file!r} is damaged: a cell holds what is no text.", remedy="Save it again.")
    if highest >= 0x80:
        # Bytes are a file system's names, which need not be UTF-8.
        return strings_array(list(map(os.fsdecode, cells.tolist())))
    narrow = units.astype(np.uint8, copy=False)
    lengths = np.char.str_len(narrow.view(f"S{units.shape[1]}")[:, 0])
    used = np.arange(units.shape[1], dtype=np.uint16) < lengths.astype(np.uint16)[:, None]
    return text_array(narrow[used], lengths.cumsum())
