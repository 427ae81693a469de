"""What `share` leaves in private memory, and what the user can do about it."""

from __future__ import annotations

import array
from collections import deque
from typing import Any

import numpy as np

from onecopy.attributes import frame_types, is_a, library_types
from onecopy.errors import warn
from onecopy.memory.sizes import format_size
from onecopy.sharing.survey.places import LEAST_BYTES, survey
from onecopy.text import printable

_MOST_NAMED = 8


def warn_of_private(result: object, name: str) -> None:
    """Name each large value that every process still holds for itself."""
    private = [holding for holding in survey(result) if holding.rank_bytes >= LEAST_BYTES]
    lines = [
        f"{holding.place.path or 'the value itself'} ({holding.description}, "
        f"{format_size(holding.rank_bytes)}): {remedy(holding.place.value)}."
        for holding in private[:_MOST_NAMED]
    ]
    if rest := private[_MOST_NAMED:]:
        lines.append(f"Also: {', '.join(holding.place.path for holding in rest)}.")
    if lines:
        warn(printable(f"part of {name} stays private, so each rank holds a copy of it. {' '.join(lines)}"))


def shareable_form(value: object) -> str | None:
    """Return an expression, with `{}` for the value, that gives its data as a kind which `share` takes."""
    forms: dict[str, tuple[type, ...]] = {
        "dict.fromkeys(sorted({}, key=repr))": (set, frozenset),
        "list({})": (deque,),
        "np.asarray(memoryview({}))": (bytes, bytearray, array.array),
        "{}.tocsr()": library_types("scipy.sparse", "lil_matrix", "lil_array", "dok_matrix", "dok_array"),
        "{}.to_arrow()": library_types("polars", "DataFrame", "Series"),
    }
    return next((form for form, kinds in forms.items() if is_a(value, kinds)), None)


def remedy(value: Any) -> str:
    """Say how to hold once what `share` leaves alone."""
    if form := shareable_form(value):
        return f"hold it as {form.format('value')}"
    if is_a(value, frame_types()):
        columns = value.dtypes.items() if value.ndim == 2 else [(value.name, value.dtype)]
        names = [repr(name) for name, dtype in columns if dtype == np.dtype(object)][:_MOST_NAMED]
        what = (
            f"the Python objects in column {', '.join(names)}"
            if names
            else "its index, categories and new columns"
        )
        return f"give {what} a NumPy or Arrow dtype, or hold them in a list"
    return "hold its data as plain values in one list, dict, array or Arrow table of the dataset's own"
