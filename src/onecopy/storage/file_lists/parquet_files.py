"""Parquet lists, a batch at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from onecopy.errors import ArgumentError
from onecopy.storage.file_lists.batches import CHUNK_BYTES, SAMPLE_ROWS, Batch, first_texts, strings_array
from onecopy.storage.file_lists.column_choice import ColumnSample, Wanted


def read_parquet(file: str, wanted: Wanted) -> Iterator[Batch]:
    try:
        with (
            open(file, "rb") as stream,
            pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False) as table,
        ):
            chosen, number = _choose(file, table, wanted), 1
            for batch in table.iter_batches(columns=list(dict.fromkeys(chosen)), use_threads=False):
                numbers = np.arange(number, number + len(batch))
                yield Batch([_plain(file, name, batch.column(name)) for name in chosen], numbers)
                number += len(batch)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ArgumentError(
            f"{file!r} cannot be read as Parquet: {error}.", remedy="Copy or save it again."
        ) from error


def _choose(file: str, table: pyarrow.parquet.ParquetFile, wanted: Wanted) -> list[str]:
    """Return the names of the columns that are wanted."""
    names: list[str] = table.schema_arrow.names
    fields = [field for field in table.schema_arrow if names.count(field.name) == 1]
    # Only text is sampled: a column of bytes may hold whole images.
    texts = [field.name for field in fields if field.type in (pa.string(), pa.large_string())]
    cells = {
        name: first_texts(_plain(file, name, batch.column(name)))
        for batch in islice(table.iter_batches(SAMPLE_ROWS, columns=texts, use_threads=False), 1)
        for name in texts
    }
    sample = ColumnSample(repr(file), names, [cells.get(name, []) for name in names])
    chosen = [names[column] for column in sample.choose(wanted)]
    if repeated := [name for name in chosen if names.count(name) > 1]:
        raise ArgumentError(
            f"{file!r} has several columns named {repeated[0]!r}.", remedy="Give each its own name."
        )
    return chosen


def _plain(file: str, name: str, cells: pa.Array) -> pa.Array:
    """Return a column as integers, floats or text."""
    cells.validate(full=True)  # The reader takes it on trust that text is UTF-8.
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
        return cells.cast(pa.int64())
    if pa.types.is_floating(cells.type):
        return cells.cast(pa.float64())
    if pa.types.is_nested(cells.type):
        raise ArgumentError(
            f"{file!r} has {cells.type} in its column {name!r}, where a list has one path or label.",
            remedy="Read the table in a function of your own, under onecopy.once.",
        )
    if cells.type in (pa.binary(), pa.large_binary()):
        return strings_array([os.fsdecode(cell or b"") for cell in cells.to_pylist()])
    return cells.cast(pa.large_string())
