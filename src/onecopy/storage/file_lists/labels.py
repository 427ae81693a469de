"""A list's labels: integers, floats, text or none. A blank among numbers is NaN, as in a data frame."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from onecopy.storage.file_lists.batches import (
    Batch,
    Mask,
    OpenList,
    cell_text,
    find_missing,
    is_text,
    number_array,
    to_mask,
    to_numbers,
    to_texts,
)
from onecopy.storage.file_lists.names import NUMBER, redacted

_LONG_ID = r"^[+-]?[0-9]{19,}$"  # Too long for an integer, and floats would merge such ids.
_COMMA_NUMBER = r"^[+-]?([0-9]+|[0-9]+([. \x{a0}\x{202f}][0-9]{3})*,[0-9]+)$"

Cells = tuple[str, Any]  # a kind of column and its values, as a shared list stores them


class OtherKind(Exception):
    """A later block has changed a column's kind, as a fraction may do. Reading starts over."""


class LabelReader:
    """Reads the label columns of one list, block by block."""

    def __init__(self, kinds: dict[int, str], *, as_tuple: bool) -> None:
        self._as_tuple = as_tuple
        self.kinds = kinds  # by the label's place among the labels

    def read(self, source: OpenList, batch: Batch) -> Cells:
        columns = [self._column(source, batch, place) for place in range(len(batch.columns))]
        if not columns:
            return "none", None
        return ("tuple", columns) if self._as_tuple else columns[0]

    def _column(self, source: OpenList, batch: Batch, place: int) -> Cells:
        def refuse(is_odd: Mask, problem: str, remedy: str) -> None:
            if is_odd.any():
                row, which = int(is_odd.argmax()), f" in label_column[{place}]" if self._as_tuple else ""
                label = f"{redacted(cell_text(cells, row))[:80]!r}{which}"
                raise source.fault(batch, row, f"{problem.format(label=label, which=which)}. {remedy}.")

        cells = batch.columns[place]
        missing = find_missing(cells)
        filled = cells.filter(number_array(~missing).cast(pa.bool_())) if missing.any() else cells
        before = self.kinds.get(place)
        if before in (None, "none"):
            self.kinds[place] = _choose_kind(filled) if len(filled) else "float" if self._as_tuple else "none"
            if _matches(filled, _COMMA_NUMBER).all():
                problem = "the label {label} is among numbers with a comma"
                refuse(_matches(cells, ","), problem, "Write a point, or give each label a column")
            if before and len(filled):
                raise OtherKind
        if (kind := self.kinds[place]) == "none":
            return kind, None
        if kind == "str":
            refuse(missing, "this row has no label{which}", "Label every row, or none")
            return kind, to_texts(cells.cast(pa.large_string()))
        numbers = given = _to_numbers(filled)
        if missing.any():
            numbers = np.full(len(cells), np.nan)
            numbers[~missing] = given
        problem = "the label {label} is not a number, so the column mixes numbers and text"
        refuse(np.isnan(numbers) & ~missing, problem, "Correct it, leave it blank, or make every label text")
        if kind == "int" and not _are_whole(numbers):
            self.kinds[place] = "float"
            raise OtherKind
        if kind == "float" and given.dtype.kind == "i":
            problem = (
                "the label {label} is too long for a float, which blanks or fractions make of its column"
            )
            refuse(abs(numbers) >= 2**53, problem, "Label every row")
        return kind, numbers.astype(np.int64 if kind == "int" else np.float64)


def _choose_kind(cells: pa.Array) -> str:
    numbers = _to_numbers(cells)
    numbers = numbers[~np.isnan(numbers)]
    # Text with a few numbers in it is the names of classes. The reverse is a fault in the file.
    if 2 * len(numbers) < len(cells) or _matches(cells, _LONG_ID).any():
        return "str"
    return "int" if _are_whole(numbers) else "float"


def _are_whole(numbers: NDArray[Any]) -> bool:
    """Pandas and np.savetxt write whole numbers as 3.0 and 3e+00."""
    return numbers.dtype.kind == "i" or bool(((numbers == np.trunc(numbers)) & (abs(numbers) < 2**53)).all())


def _matches(cells: pa.Array, pattern: str) -> Mask:
    if not is_text(cells):
        return np.zeros(len(cells), bool)
    return to_mask(pc.match_substring_regex(cells, pattern, ignore_case=True)) & ~find_missing(cells)


def _to_numbers(cells: pa.Array) -> NDArray[Any]:
    """Return the cells as integers, or else as floats with NaN for a word."""
    if not is_text(cells):
        return to_numbers(cells, np.int64 if pa.types.is_integer(cells.type) else np.float64)
    digits = pc.ascii_ltrim(cells, "+-")
    is_long = to_numbers(pc.binary_length(digits), np.int64) > 18
    is_integer = to_mask(pc.ascii_is_decimal(digits))
    with suppress(pa.ArrowInvalid):  # Such as "--1".
        if (is_integer & ~is_long).all():
            return to_numbers(pc.ascii_ltrim(cells, "+"), np.int64)
    matches = pc.match_substring_regex(cells, NUMBER)
    if not matches.true_count and _matches(cells, "^(true|false)$").all():
        return to_numbers(cells.cast(pa.bool_()), np.int64)
    numbers = np.full(len(cells), np.nan)
    numbers[to_mask(matches)] = to_numbers(cells.filter(matches), np.float64)
    return np.where(is_integer & is_long, np.nan, numbers)
