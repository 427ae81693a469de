"""JSON Lines, a line at a time, and JSON, whole."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

import numpy as np

from onecopy.errors import ArgumentError
from onecopy.storage.file_lists.batches import SAMPLE_ROWS, Batch, strings_array
from onecopy.storage.file_lists.column_choice import ColumnSample, Wanted
from onecopy.storage.file_lists.names import holds_files, is_file, names_path, redacted

Row = dict[Any, Any]  # by key or position

# A path may begin with a bracket too, but not with these. Python's own notation is to be refused as JSON.
START = re.compile(rb"""(\xef\xbb\xbf)?(\s|#.*\n)*[\[{][\s\[{(]*(["']|[-\d.]+\s*,|[\]}]\s*$)""")
_MOST_WHOLE_BYTES = 1 << 30
_MOST_LINE_CHARACTERS = 16 << 20
_BATCH_ROWS = 8192
_OWN_FUNCTION = (
    "Read it in a function of your own under onecopy.once, and give ImageList the (path, label) rows."
)


def read_json(file: str, wanted: Wanted, kinds: dict[int, str]) -> Iterator[Batch]:
    """Yield each value as text. Labels that JSON gives as strings are settled as text in `kinds`."""
    rows = _rows(file, wanted)
    if not (some := list(islice(rows, SAMPLE_ROWS))):
        return
    chosen, number, first_label = _choose(file, some, wanted), 1, int(wanted.role != "labels")
    width = max(map(len, some))
    for place, key in enumerate(chosen[first_label:]):
        if {type(row[key]) for row in some if _text(row.get(key)) != ""} == {str}:
            kinds.setdefault(place, "str")
    while some:
        if too_long := next((at for at, row in enumerate(some, number) if width in row), None):
            raise ArgumentError(
                f"{file!r}, row {too_long}: its JSON has more than the {width} values of the first rows.",
                remedy=_OWN_FUNCTION,
            )
        columns: list[Any] = [[_text(row.get(key)) for row in some] for key in chosen]
        for key, texts in zip(chosen, columns):
            if None in texts:
                raise ArgumentError(
                    f"{file!r}, row {number + texts.index(None)}: its JSON has a list or an object as "
                    f"{redacted(str(key))!r:.60}, where a list of files has one path or label.",
                    remedy=_OWN_FUNCTION,
                )
        if (
            wanted.role != "labels"
            and wanted.path is None
            and any(type(row.get(chosen[0])) is int for row in some)
        ):
            raise ArgumentError(
                f"{file!r} has a number where its JSON should have a path.", remedy="Pass path_column=."
            )
        yield Batch(list(map(strings_array, columns)), np.arange(number, number + len(some)))
        number, some = number + len(some), list(islice(rows, _BATCH_ROWS))


def _choose(file: str, some: list[Row], wanted: Wanted) -> list[Any]:
    """Return the keys of the wanted columns. Sparse labels may first show far down the file."""

    def among(rows: list[Row]) -> list[Any]:
        keys = list(dict.fromkeys(chain.from_iterable(rows)))
        names = [key if type(key) is str else "" for key in keys]
        cells = [[_text(row.get(key)) or "" for row in rows] for key in keys]
        return [keys[at] for at in ColumnSample(f"the JSON in {file!r}", names, cells).choose(wanted)]

    with suppress(ArgumentError):
        if len(chosen := among(some)) > 1 or wanted.role != "rows" or wanted.labels is not None:
            return chosen
    known, later = set(chain.from_iterable(some)), list[Row]()
    for row in _rows(file, wanted):
        if len(later) < SAMPLE_ROWS and not known.issuperset(row):
            known.update(row)
            later.append(row)
    return among(some + later)


def _rows(file: str, wanted: Wanted) -> Iterator[Row]:
    """An array's values go by their positions, or by the header if the first array is one."""
    header: list[str] = []
    for number, row in enumerate(_values(file, wanted)):
        is_text = not number and type(row) is list and set(map(type, row)) == {str}
        if is_text and not any(map(is_file, row)) and (any(map(names_path, row)) or wanted.is_named_in(row)):
            header = row
        else:
            yield row if type(row) is dict else dict(zip(chain(header, count(len(header))), _as_list(row)))


def _text(value: object) -> str | None:
    """Return None for what is more than one cell."""
    if value is None or value != value:
        return ""
    return None if type(value) in (list, dict) else str(value)


def _values(file: str, wanted: Wanted) -> Iterator[Any]:
    """Yield the rows. A file that begins with a whole value and goes on has one in each line."""
    number = 1
    try:
        with open(file, encoding="utf-8-sig") as stream:
            lines = enumerate(iter(lambda: stream.readline(_MOST_LINE_CHARACTERS), ""), 1)
            filled = ((number, line) for number, line in lines if line.strip() and line[0] != "#")
            if not (first := list(islice(filled, 2))):
                return
            number = first[0][0]
            is_one_row = file.endswith(".jsonl") and first[0][1].startswith('["')
            if (first[1:] or is_one_row) and _is_value(first[0][1]):
                for number, line in chain(first, filled):  # noqa: B007 (for the message)
                    yield json.loads(line.lstrip("\ufeff"))  # `cat` leaves each file's BOM.
                return
            if os.path.getsize(file) > _MOST_WHOLE_BYTES:
                raise ArgumentError(
                    f"{file!r} is JSON beyond the limit of 1 GiB.", remedy="Save it as JSON Lines."
                )
            stream.seek(0)
            for _ in range(number - 1):
                stream.readline()
            document = json.load(stream)
    except ArgumentError:
        raise
    except json.JSONDecodeError as error:
        line_number = number + error.doc.rstrip().count("\n", 0, error.pos)
        raise ArgumentError(
            f"{file!r}, line {line_number}: not valid JSON ({error.msg}).",
            remedy="Correct it, or save it again.",
        ) from None
    except (ValueError, RecursionError) as error:
        raise ArgumentError(
            f"{file!r} cannot be read as JSON in UTF-8: {error}.", remedy="Save it again."
        ) from None
    yield from _rows_of(file, document, wanted) if type(document) is dict else _as_list(document)


def _is_value(line: str) -> bool:
    try:
        json.loads(line)
    except json.JSONDecodeError:
        return False
    return True


def _as_list(value: Any) -> list[object]:
    return value if type(value) is list else [value]


def _rows_of(file: str, table: dict[str, Any], wanted: Wanted) -> Iterable[object]:
    """Find the rows in an object: by their paths, in columns, under its one key, or by their ids."""
    keys, kinds = list(islice(table, SAMPLE_ROWS)), set(map(type, table.values()))
    if holds_files(keys):
        return (
            {"path": path, **row} if type(row) is dict else [path, *_as_list(row)]
            for path, row in table.items()
        )
    has_one_file = sum(type(table[key]) is str and is_file(table[key]) for key in keys) == 1
    if has_one_file or any(map(names_path, keys)) or wanted.is_named_in(keys):
        if kinds.isdisjoint((list, dict)):
            return [table]
        if kinds == {list} and len(set(map(len, table.values()))) == 1 and len(table) > 1:
            return (dict(zip(table, row)) for row in zip(*table.values()))
        if kinds == {dict}:  # as pandas writes a frame
            places = dict.fromkeys(chain.from_iterable(table.values()))
            return ({name: column.get(place) for name, column in table.items()} for place in places)
    if kinds == {list} and len(table) == 1:
        return _as_list(table[keys[0]])
    if kinds <= {dict} and not any(holds_files(list(islice(table[key], SAMPLE_ROWS))) for key in keys):
        return table.values()
    shown = ", ".join(f"{redacted(key)!r:.40}" for key in keys[:8])
    raise ArgumentError(
        f"{file!r} is JSON with no one table of files in it. Its keys are {shown}.", remedy=_OWN_FUNCTION
    )
