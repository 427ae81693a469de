"""Telling from its first lines how a text list is laid out: its separator, title, header and columns."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from onecopy.errors import ArgumentError, MissingError
from onecopy.storage.file_lists.batches import SAMPLE_ROWS, Batch, to_mask
from onecopy.storage.file_lists.cells import BLANKS, NONE, SPACE, rows_of
from onecopy.storage.file_lists.column_choice import ColumnSample, Wanted
from onecopy.storage.file_lists.names import (
    holds_files,
    is_file,
    is_number,
    names_index,
    names_label,
    names_path,
    names_url,
    redacted,
)

_SEPARATORS = ("\t", ",", ";", "|", SPACE)
_MOST_TITLE_LINES = 20
_PANDAS_HEADERS = (["0", "1"], ["", "0", "1"], ["", "0"])  # of columns that have no names

Row = list[str]


class Dialect(NamedTuple):
    first_line: int  # of data
    separator: str
    width: int
    columns: list[int]
    skipped: list[str]  # the starts of lines that are no rows, though they lie among them


def sniff(file: str, lines: Batch, wanted: Wanted) -> Dialect:
    """`lines` are the first that hold anything."""
    sample, commented_header = _without_comments(file, lines, wanted)
    texts, numbers = list(sample.values()), [*sample, max(sample) + 1]
    splits = {each: rows_of(texts, each) for each in (*_SEPARATORS, NONE, BLANKS)}
    separator = _separator(splits, wanted)
    if separator in (SPACE, NONE) and _has_blank_columns(splits, separator, wanted):
        separator = BLANKS
    start, header = _find_start(file, splits[separator], numbers, wanted)
    data = splits[separator][(start := max(start, commented_header)) :]
    width = _usual_width(data)
    if header and (width != len(header) + 1 or any(map(names_path, header))):
        width = len(header)  # Otherwise the first column has no name, as in CelebA's lists and R's tables.
    cells = [[row[column] for row in data if len(row) > column] for column in range(width)]
    ignored = [] if header or separator == BLANKS else _unused_columns(cells, wanted)
    columns = ColumnSample(repr(file), [""] * (width - len(header)) + header, cells, ignored).choose(wanted)
    # Files that `cat` has joined repeat their comments and headers. But a label may be the word "class".
    skipped = [texts[start - 1]] if header and (wanted.role != "labels" or width > 1) else []
    skipped += ["# "] if wanted.role != "labels" and columns[0] == 0 else []
    return Dialect(numbers[start], separator, width, columns, skipped)


def _without_comments(file: str, lines: Batch, wanted: Wanted) -> tuple[dict[int, str], bool]:
    """Return a sample of lines by number, and whether the first is a header that stood in a comment."""
    comment = r'^ *"?#\s' if wanted.role == "labels" else '^ *(#|"# )'  # A label may be a tag or a colour.
    count = int(np.append(to_mask(pc.match_substring_regex(lines.columns[0], comment)), False).argmin())
    numbers, texts = (
        lines.numbers[: count + SAMPLE_ROWS].tolist(),
        lines.columns[0][: count + SAMPLE_ROWS].to_pylist(),
    )
    for number, text in zip(numbers, texts[:count]):
        if (match := re.match(r" *(#[^\s#][^,;|\t]*?)([,;|\t].*| \S+)?$", text)) and is_file(match[1]):
            raise ArgumentError(
                f"{file!r}, line {number}: {redacted(match[1])[:80]!r} may be a comment, or a path.",
                remedy="Put a space after the # of a comment, or quotes around a path.",
            )
    sample = {number: text for number, text in zip(numbers[count:], texts[count:]) if text[:2] != "# "}
    if not sample:
        raise MissingError(
            f"{file!r} lists no files, only comments.", remedy="Check that it was saved in full."
        )
    last = texts[count - 1].lstrip("# ")
    for separator in (*_SEPARATORS, BLANKS) if count and last.strip() else ():
        header, row = rows_of([last, texts[count]], separator)
        has_names = wanted.is_named_in(header) or (_is_header(header) and any(map(names_path, header)))
        if has_names and len(header) == len(row) and not _is_header(row):
            return {numbers[count - 1]: last, **sample}, True
    return sample, False


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths, key=widths.__getitem__, default=1)


def _separator(splits: dict[str, list[Row]], wanted: Wanted) -> str:
    """Prefer a separator that cuts a file's name cleanly out of the lines, since paths hold all of them."""
    whole, votes = [is_file(line) for (line,) in splits[NONE]], {}
    for separator in _SEPARATORS:
        rows = splits[separator]
        cut = [len(row) > 1 and any(map(is_file, row[:1] if separator == SPACE else row)) for row in rows]
        # A line that ends in a file's name may be one path, unless nearly all are cut in the same way.
        doubtful = sum(is_cut and is_whole for is_cut, is_whole in zip(cut, whole))
        votes[separator] = sum(cut) - (0 if doubtful > 0.9 * sum(whole) else doubtful)
    if votes[best := max(votes, key=votes.__getitem__)]:
        return best
    # Where decimal commas stand between semicolons, only the semicolon also cuts the header.
    by_cuts = sorted(_SEPARATORS[:-1], key=lambda each: sum(len(row) == 1 for row in splits[each]))
    for separator in [*by_cuts, SPACE]:
        rows = splits[separator]
        if 2 * sum(whole) >= len(rows) or (separator == SPACE and wanted.role != "rows"):
            break
        # A label may well hold a comma.
        is_plausible = wanted.role != "labels" or wanted.is_named or _is_header(rows[0])
        if is_plausible and 2 * sum(len(row) > 1 for row in rows) >= len(rows):
            return separator
    return NONE


def _has_blank_columns(splits: dict[str, list[Row]], separator: str, wanted: Wanted) -> bool:
    """Tell whether spaces lie between columns, though a plain list would have them inside its paths."""
    rows = splits[BLANKS]
    width, plain_width = _usual_width(rows[::-1]), 2 if separator == SPACE else 1
    first_fields = [row[0] for row in rows]
    path_ends = [row[-plain_width] for row in rows if len(row) > plain_width and is_file(row[0])]
    if holds_files(first_fields) and not all(map(is_file, path_ends)):  # A path stops at its extension.
        return True
    with_data = [at for at, row in enumerate(rows) if any(is_file(cell) or is_number(cell) for cell in row)]
    start = next((at for at in with_data if len(rows[at]) == width), 0)
    data, header = [row for row in rows[start:] if len(row) == width], rows[start - 1] if start else []
    share = len(data) / (len(rows) - start)
    if width <= plain_width or share <= 0.5:
        return False
    plain_header = splits[separator][start - 1] if start else [""]
    if _is_header(plain_header[:1]):  # Such as "File name  Label".
        return len(header) == width and wanted.is_named_in(set(header) - set(plain_header))
    # The columns that a plain list's first cell would take in.
    inside = list(zip(*data))[: width - plain_width + 1]
    if any(map(holds_files, inside[:-1])) or (len(header) == width and any(map(names_path, header))):
        return True
    numeric = [all(map(is_number, column)) for column in inside]
    # Whoever names more than a plain list's label has counted the columns.
    if wanted.path is not None or wanted.labels not in (None, plain_width - 1, -1):
        return share > 0.9 or any(numeric)
    return share > 0.9 and (all(numeric) if wanted.role == "labels" else numeric[0] or numeric[-1])


def _unused_columns(cells: list[Row], wanted: Wanted) -> list[int]:
    """Return the empty columns of a list that has no header, and pandas' index."""
    used = [column for column, values in enumerate(cells) if any(values)]
    has_index = len(used) == 3 and all(map(str.isdecimal, cells[used[0]])) and holds_files(cells[used[1]])
    if has_index and wanted.labels is None:  # Named labels may be those files, and the numbers their ids.
        used = used[1:]
    return [column for column in range(len(cells)) if column not in used]


def _find_start(file: str, rows: list[Row], numbers: list[int], wanted: Wanted) -> tuple[int, Row]:
    """Return the first row of data, and the header if there is one. All else above the data is a title."""
    width = _usual_width(rows)
    first = _first_file(rows, width)
    above = rows[:first][: _MOST_TITLE_LINES + 1]
    # Where no files show where the data starts, a row below the first may be data though it says "image".
    headers = [
        (at + 1, row)
        for at, row in enumerate(above)
        if (len(row) >= width - 1 and wanted.is_named_in(row))
        or (len(row) >= width and _is_header(row) and (first or not at or len(_usual_names(row)) > 1))
    ]
    if first is None:
        return headers[0] if headers else _find_header_of_numbers(rows, width)
    if headers:
        return headers[-1]
    if not 0 < first <= _MOST_TITLE_LINES:
        return 0, []
    shape = [*map(is_number, rows[first])]
    for at, row in enumerate(above):
        is_like_data = any(shape) and [*map(is_number, row)] == shape
        if " " not in row[0] and (is_like_data or "/" in row[0]):  # A path with no extension.
            return at, []
        if is_like_data:
            raise ArgumentError(
                f"{file!r}, line {numbers[at]}: {redacted(' '.join(row))[:80]!r} may be a title, or a path "
                "and its label.",
                remedy="Remove it, or put a header 'path label' above the first row.",
            )
    is_wide_enough = len(last := above[-1]) == width or (len(last) == width - 1 and is_file(rows[first][0]))
    return first, last if is_wide_enough and sum(map(bool, last)) > 1 else []


def _first_file(rows: list[Row], width: int) -> int | None:
    """Return the row from which on a column mostly holds files. A name such as `Roi.X1` starts none."""
    is_title = [len(row) < width and " " in row[0] for row in rows]  # It may end in a file's name.
    firsts = []
    for column in range(width):
        cells = ["".join(row[column : column + 1]) for row in rows]
        found = [at for at, cell in enumerate(cells) if is_file(cell) and not is_title[at]]
        if found and holds_files(cells[found[0] :]):
            firsts.append(found[0])
    return min(firsts, default=None)


def _usual_names(row: Row) -> Row:
    return [cell for cell in row if names_path(cell) or names_label(cell)]


def _is_header(row: Row) -> bool:
    """Tell a header by the names that people give to columns."""
    known = [*_usual_names(row), *filter(names_url, row)]
    if not known or any(map(is_file, row)):
        return row in _PANDAS_HEADERS
    if any(map(is_number, row)):  # A column for each class or year.
        return len(row) > 2 and names_path(row[0])
    return len(known) > 1 or row[0] in known or names_index(row[0])


def _are_numbers(cells: Row) -> bool:
    return any(cells) and all(is_number(cell) for cell in cells if cell)


def _find_header_of_numbers(rows: list[Row], width: int) -> tuple[int, Row]:
    """A word above a column of numbers is its name. Only a wide table is told from titles in this way."""
    for at, row in enumerate(rows[:-2][: _MOST_TITLE_LINES if width > 2 else 1]):
        columns = zip(*rows[at:]) if len(row) == len(rows[at + 1]) else ()
        if any(name and not is_number(name) and _are_numbers(rest) for name, *rest in columns):
            return at + 1, row
        if len(row) == width and any(map(is_number, row)):
            break
    return 0, []
