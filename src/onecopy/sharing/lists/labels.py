"""A list's labels: integers, text or none. The first block decides, since the rest is yet to be read."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from onecopy.sharing.lists.batches import Batch, Source, to_mask, to_numbers, to_texts


class Labels:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._kind = ""

    def column(self, batch: Batch) -> tuple[str, Any]:
        """Return the kind and the cells of a batch's last column."""
        cells = batch.columns[-1]
        missing, spelled = find_missing(cells), _spell_integers(cells)
        if not self._kind:
            # Text with a few numbers in it is the names of classes. The reverse is a fault in the file.
            self._kind = (
                "none" if missing.all() else "int" if 2 * spelled.sum() >= (~missing).sum() else "str"
            )
        if (odd := missing != (self._kind == "none")).any():
            what = "a label, where the rows before have none" if self._kind == "none" else "no label"
            raise self._source.fault(
                batch, int(odd.argmax()), f"this row has {what}. Label every row, or none."
            )
        if self._kind == "none":
            return "none", None
        if self._kind == "str":
            return "str", to_texts(cells.cast(pa.large_string()))
        if not spelled.all():
            row = int(spelled.argmin())
            label = cells[row : row + 1].cast(pa.large_string()).view(pa.large_binary())[0].as_py()
            raise self._source.fault(
                batch,
                row,
                f"the label {label.decode(errors='replace')[:80]!r} is not an integer, so the column mixes "
                "numbers and text. Correct it, or make every label text.",
            )
        return "int", to_numbers(pc.ascii_ltrim(cells, "+") if is_text(cells) else cells, np.int64)


def is_text(cells: Any) -> bool:
    return bool(cells.type == pa.large_string())


def find_missing(cells: Any) -> NDArray[np.bool_]:
    missing = to_mask(cells.is_null(nan_is_null=True))
    if is_text(cells):
        _, starts, ends = to_texts(cells)
        missing = missing | (starts == ends)
    return missing


def _spell_integers(cells: Any) -> NDArray[np.bool_]:
    present = to_mask(cells.is_valid())
    if pa.types.is_integer(cells.type):
        return present
    if not is_text(cells):
        numbers = to_numbers(cells, np.float64)
        whole: NDArray[np.bool_] = (numbers == np.trunc(numbers)) & (abs(numbers) <= 2**53)
        return present & whole
    _, starts, ends = to_texts(cells)
    spelled = present & to_mask(pc.ascii_is_decimal(cells)) & (ends - starts <= 18)
    if spelled.all():
        return spelled
    return present & to_mask(pc.match_substring_regex(cells, r"^[+-]?[0-9]{1,18}$"))
