"""Rows on their way from a file to shared memory, each with its place in the file for messages."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from onecopy.errors import ArgumentError
from onecopy.sharing.containers.texts import Texts

MAX_LINE_BYTES = 8192  # Twice the longest path that Linux opens.
CHUNK_BYTES = 4 << 20
SAMPLE_ROWS = 500  # From which a file's layout is told.

Mask = NDArray[np.bool_]


class Batch(NamedTuple):
    columns: list[pa.Array]  # Arrow arrays: paths and any labels, or labels alone
    numbers: NDArray[np.int64]  # of lines or rows, from 1

    def where(self, mask: pa.Array) -> Batch:
        return Batch([column.filter(mask) for column in self.columns], self.numbers[to_mask(mask)])


class OpenList(NamedTuple):
    file: str
    unit: str  # "line" or "row"
    batches: Iterator[Batch]

    def fault(self, batch: Batch, row: int, what: str) -> ArgumentError:
        return ArgumentError(f"{self.file!r}, {self.unit} {batch.numbers[row]}: {what}")


def regroup(batches: Iterable[Batch], size: int) -> Iterator[Batch]:
    """Yield the same rows in batches of `size`, and a last that may be shorter."""
    held: list[Batch] = []
    room = size
    for columns, numbers in batches:
        while len(numbers):
            count = min(room, len(numbers))
            held.append(Batch([column[:count] for column in columns], numbers[:count]))
            columns, numbers, room = [column[count:] for column in columns], numbers[count:], room - count
            if not room:
                yield _join(held)
                held, room = [], size
    if held:
        yield _join(held)


def _join(batches: list[Batch]) -> Batch:
    columns = [pa.concat_arrays(pieces) for pieces in zip(*(batch.columns for batch in batches))]
    return Batch(columns, np.concatenate([batch.numbers for batch in batches]))


# Arrow's own conversions to and from NumPy import pandas, which would cost the builder 40 MB for good.


def text_array(data: object, ends: NDArray[np.int64]) -> pa.Array:
    """Return the strings that lie end to end in `data`."""
    bounds = np.concatenate(([0], ends), dtype=np.int64)
    return pa.Array.from_buffers(
        pa.large_string(), len(ends), [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    )


def strings_array(strings: Sequence[str]) -> pa.Array:
    data, _, ends = Texts.of(strings)
    return text_array(data, ends)


def number_array(numbers: NDArray[Any]) -> pa.Array:
    numbers = np.ascontiguousarray(numbers, np.float64 if numbers.dtype.kind == "f" else np.int64)
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)]
    )


def to_texts(array: pa.Array) -> Texts:
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return Texts(np.frombuffer(data or b"", np.uint8), bounds[:-1], bounds[1:])


def to_numbers(array: pa.Array, dtype: type[np.generic]) -> NDArray[Any]:
    values = array.cast(pa.from_numpy_dtype(dtype))
    return np.frombuffer(values.buffers()[1], dtype)[values.offset : values.offset + len(values)]


def to_mask(array: pa.Array) -> Mask:
    return to_numbers(array, np.uint8).view(np.bool_)


def is_text(cells: pa.Array) -> bool:
    return bool(cells.type == pa.large_string())


def find_missing(cells: pa.Array) -> Mask:
    missing = to_mask(cells.is_null(nan_is_null=True))
    if is_text(cells):
        _, starts, ends = to_texts(cells)
        missing = missing | (starts == ends)
    return missing


def cell_text(cells: pa.Array, row: int) -> str:
    return first_texts(cells[row : row + 1])[0]


def first_texts(cells: pa.Array) -> list[str]:
    encoded = cells[:SAMPLE_ROWS].cast(pa.large_string()).cast(pa.large_binary()).to_pylist()
    return [(cell or b"").decode("utf-8", "surrogatepass") for cell in encoded]
