"""A list's labels: integers, text or none. The first block decides, since the rest is yet to be read."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from onecopy.sharing.lists.batches import (
    Batch,
    Mask,
    Source,
    cell_text,
    find_missing,
    is_text,
    to_mask,
    to_numbers,
    to_texts,
)

_INTEGER = r"^[+-]?[0-9]{1,18}$"
_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"


class Labels:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._kind = ""

    def column(self, batch: Batch) -> tuple[str, Any]:
        """Return the kind and the cells of a batch's last column."""
        cells = batch.columns[-1]
        missing = find_missing(cells)
        if self._kind in ("", "int"):
            integers, is_whole, is_number = _read_numbers(cells)
            self._kind = self._kind or _choose_kind(is_whole[~missing], is_number[~missing])
        if (odd := missing != (self._kind == "none")).any():
            what = "a label, where the rows before have none" if self._kind == "none" else "no label"
            raise self._source.fault(
                batch, int(odd.argmax()), f"this row has {what}. Label every row, or none."
            )
        if self._kind == "none":
            return "none", None
        if self._kind == "str":
            return "str", to_texts(cells.cast(pa.large_string()))
        if not is_whole.all():
            row = int(is_whole.argmin())
            raise self._source.fault(
                batch,
                row,
                f"the label {cell_text(cells, row)[:80]!r} is not an integer, so the column mixes numbers "
                "and text. Correct it, or make every label text.",
            )
        return "int", integers


def _choose_kind(is_whole: Mask, is_number: Mask) -> str:
    if not len(is_whole):
        return "none"
    if is_number.all():
        return "int" if is_whole.all() else "str"
    # Text with a few numbers in it is the names of classes. The reverse is a fault in the file.
    return "int" if 2 * is_whole.sum() >= len(is_whole) else "str"


def _read_numbers(cells: Any) -> tuple[NDArray[np.int64], Mask, Mask]:
    """Return the cells as integers, which of them are whole numbers, and which are numbers at all."""
    is_number = to_mask(cells.is_valid())
    if is_text(cells):
        _, starts, ends = to_texts(cells)
        digits = to_mask(pc.ascii_is_decimal(cells)) & (ends - starts <= 18)
        if digits.all() or to_mask(pc.match_substring_regex(cells, _INTEGER)).all():
            return to_numbers(pc.ascii_ltrim(cells, "+"), np.int64), is_number, is_number
        # Pandas and np.savetxt write whole numbers as 3.0 and 3e+00.
        matches = pc.match_substring_regex(cells, _NUMBER)
        is_number, numbers = is_number & to_mask(matches), np.full(len(cells), np.nan)
        if is_number.any():
            numbers[is_number] = to_numbers(cells.filter(matches), np.float64)
    elif pa.types.is_integer(cells.type):
        return to_numbers(cells, np.int64), is_number, is_number
    else:
        numbers = to_numbers(cells, np.float64)
    is_whole = is_number & (numbers == np.trunc(numbers)) & (abs(numbers) < 2**53)
    return np.where(is_whole, numbers, 0).astype(np.int64), is_whole, is_number
