"""Parquet lists, a batch at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from onecopy.errors import ArgumentError
from onecopy.sharing.lists.batches import CHUNK_BYTES, Batch, text_array
from onecopy.sharing.lists.names import choose_columns
from onecopy.sharing.texts import Texts


def read_parquet(file: str, role: str) -> Iterator[Batch]:
    try:
        with (
            open(file, "rb") as stream,
            pyarrow.parquet.ParquetFile(stream, buffer_size=CHUNK_BYTES, pre_buffer=False) as table,
        ):
            names = table.schema_arrow.names
            chosen, number = [names[column] for column in choose_columns(file, names, [], role)], 1
            for batch in table.iter_batches(columns=chosen, use_threads=False):
                numbers = np.arange(number, number + len(batch))
                yield Batch([_plain(file, name, batch.column(name)) for name in chosen], numbers)
                number += len(batch)
    except (pa.ArrowException, OSError) as error:
        raise ArgumentError(f"{file!r} cannot be read as Parquet: {error}. Copy or save it again.") from error


def _plain(file: str, name: str, cells: Any) -> Any:
    """Return a column as integers, floats or text."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type):
        return cells.cast(pa.int64())
    if pa.types.is_floating(cells.type):
        return cells.cast(pa.float64())
    if pa.types.is_nested(cells.type):
        raise ArgumentError(
            f"{file!r} has {cells.type} in its column {name!r}, where a list has one path or label. Read "
            "the table in a function of your own, under onecopy.once."
        )
    if cells.type in (pa.binary(), pa.large_binary()):
        data, _, ends = Texts.of([os.fsdecode(cell or b"") for cell in cells.to_pylist()])
        return text_array(data, ends)
    return cells.cast(pa.large_string())
