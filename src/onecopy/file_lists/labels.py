"""A list's labels: integers, floats, text or none. The first block decides, as the rest is yet to be read."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from onecopy.file_lists.batches import (
    Batch,
    Mask,
    OpenList,
    cell_text,
    find_missing,
    is_text,
    to_mask,
    to_numbers,
    to_texts,
)
from onecopy.file_lists.column_choice import Wanted
from onecopy.file_lists.names import NUMBER, redacted

_INTEGER = r"^[+-]?[0-9]{1,18}$"
_COMMA_NUMBER = r"^[+-]?([0-9]+|[0-9]+([. \x{a0}\x{202f}][0-9]{3})*,[0-9]+)$"

Cells = tuple[str, Any]  # a kind of column and its values, as a shared list stores them


class LateFraction(Exception):
    """A column that began with whole numbers has turned out to hold fractions."""


class Labels:
    """Reads the label columns of one list, block by block."""

    def __init__(self, wanted: Wanted) -> None:
        self._wanted = wanted
        self._is_named = wanted.labels is not None  # Only then are fractions floats, and True is 1.
        self._kinds: dict[int, str] = {}  # by the label's place among the labels

    def with_floats(self) -> Labels:
        """Take every column of integers for one of floats from now on."""
        self._kinds = {place: "float" if kind == "int" else kind for place, kind in self._kinds.items()}
        return self

    def read(self, source: OpenList, batch: Batch) -> Cells:
        columns = [self._column(source, batch, place) for place in range(len(batch.columns))]
        if not columns:
            return "none", None
        return ("tuple", columns) if self._wanted.has_several_labels else columns[0]

    def _column(self, source: OpenList, batch: Batch, place: int) -> Cells:
        cells, kind = batch.columns[place], self._kinds.get(place)
        missing, is_first = find_missing(cells), kind is None
        if kind not in ("str", "none"):
            numbers, is_whole, is_number = _read_numbers(cells, truths=self._is_named)
            if is_first:
                kind = self._choose_kind(is_whole[~missing], is_number[~missing])
                if kind == "float" and _all_match(cells, "^[0-9]+$"):  # Long ids, which floats would merge.
                    kind = "str"
                self._kinds[place] = kind
        several = self._wanted.has_several_labels
        which = f" in label_column[{place}]" if several else ""
        if (odd := missing != (kind == "none" and not several)).any():
            what = "no label" if missing[odd.argmax()] else "a label, where the rows before have none"
            raise source.fault(
                batch, int(odd.argmax()), f"this row has {what}{which}. Label every row, or none."
            )
        if kind == "none":
            return "none", None
        if kind == "str":
            if (
                is_first
                and self._is_named
                and _all_match(cells, _COMMA_NUMBER)
                and not _all_match(cells, "^[^,]*$")
            ):
                problem = f"the label {cell_text(cells, 0)[:80]!r}{which} is among numbers with a comma."
                raise source.fault(batch, 0, f"{problem} Write a point, or give each label a column.")
            return "str", to_texts(cells.cast(pa.large_string()))
        if not (is_valid := is_number if self._is_named else is_whole).all():
            row = int(is_valid.argmin())
            raise source.fault(
                batch,
                row,
                f"the label {redacted(cell_text(cells, row))[:80]!r}{which} is not "
                f"{'a number' if self._is_named else 'an integer'}, so the column mixes numbers and text. "
                "Correct it, or make every label text.",
            )
        if kind == "float":
            return "float", numbers.astype(np.float64)
        if not is_whole.all():
            raise LateFraction
        return "int", numbers.astype(np.int64)

    def _choose_kind(self, is_whole: Mask, is_number: Mask) -> str:
        if not len(is_whole):
            return "none"
        if self._is_named and (is_number & ~is_whole).any() and 2 * is_number.sum() >= len(is_number):
            return "float"
        if is_number.all():
            return "int" if is_whole.all() else "str"
        # Text with a few numbers in it is the names of classes. The reverse is a fault in the file.
        return "int" if 2 * is_whole.sum() >= len(is_whole) else "str"


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return is_text(cells) and pc.match_substring_regex(cells, pattern).true_count == len(cells)


def _read_numbers(cells: pa.Array, *, truths: bool) -> tuple[NDArray[Any], Mask, Mask]:
    """Return the cells as numbers, which of them are whole numbers, and which are numbers at all."""
    is_number = to_mask(cells.is_valid())
    if is_text(cells):
        _, starts, ends = to_texts(cells)
        digits = to_mask(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-"))) & (ends - starts <= 18)
        digits &= ~to_mask(pc.starts_with(cells, "--"))
        if digits.all() or to_mask(pc.match_substring_regex(cells, _INTEGER)).all():
            return to_numbers(pc.ascii_ltrim(cells, "+"), np.int64), is_number, is_number
        if truths and to_mask(pc.match_substring_regex(cells, "^(true|false)$", ignore_case=True)).all():
            return to_numbers(cells.cast(pa.bool_()), np.int64), is_number, is_number
        # Pandas and np.savetxt write whole numbers as 3.0 and 3e+00.
        matches = pc.match_substring_regex(cells, NUMBER)
        is_number, numbers = is_number & to_mask(matches), np.full(len(cells), np.nan)
        if is_number.any():
            numbers[is_number] = to_numbers(cells.filter(matches), np.float64)
    elif pa.types.is_integer(cells.type):
        return to_numbers(cells, np.int64), is_number, is_number
    else:
        numbers = to_numbers(cells, np.float64)
    return numbers, is_number & (numbers == np.trunc(numbers)) & (abs(numbers) < 2**53), is_number
