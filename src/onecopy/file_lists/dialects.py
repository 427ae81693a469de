"""Telling from its first lines how a text list is laid out: its separator, title, header and columns."""

from __future__ import annotations

import csv
import re
from collections import Counter
from typing import NamedTuple

from onecopy.errors import ArgumentError
from onecopy.file_lists.column_choice import ColumnSample, Wanted
from onecopy.file_lists.names import (
    bare_word,
    holds_files,
    is_file,
    is_number,
    names_index,
    names_label,
    names_path,
    redacted,
)

# Beside single characters, there are three separators. NONE: a line is one cell. SPACE: a line is a path,
# which may hold spaces, and then a label. BLANKS: each run of spaces and tabs ends a cell.
NONE, SPACE, BLANKS = "", " ", " \t"
# The label is the last field, which may be quoted. Python's `re` and Arrow's RE2 both read this.
SPACED_ROW = r'^(?P<path>.*?)[ \t]+(?P<label>"[^"]*"|[^ \t]+)$'
_SEPARATORS = ("\t", ",", ";", "|", SPACE)
_MOST_TITLE_LINES = 20
_INTEGER = re.compile(r"[+-]?[0-9]+")
_URL = re.compile(r"(image|img)?url")

Row = list[str]


class Dialect(NamedTuple):
    first_line: int  # of data
    separator: str
    width: int
    columns: list[int]
    header: str  # its whole line, or nothing


def sniff(file: str, lines: dict[int, str], wanted: Wanted) -> Dialect:
    """`lines` are the first that hold anything, by number."""
    texts, numbers = list(lines.values()), [*lines, max(lines) + 1]
    separator = _separator(texts, wanted)
    if separator in (SPACE, NONE) and _has_blank_columns(texts, separator, wanted):
        separator = BLANKS
    rows = [_split(text, separator) for text in texts]
    start, header = _find_start(file, rows, numbers, wanted)
    data = rows[start:]
    width = max(map(len, [header, *data[:1]]), default=1) if header else _usual_width(data)
    if header and (width != len(header) + 1 or _usual_width(data) != width or any(map(names_path, header))):
        width = len(header)  # Otherwise the first column has no name, as in CelebA's lists and R's tables.
    cells = [[row[column] for row in data if len(row) > column] for column in range(width)]
    with_files = [column for column in range(width) if holds_files(cells[column])]
    table = ColumnSample(
        repr(file), [""] * (width - len(header)) + header, ["".join(c[:1]) for c in cells], with_files
    )
    if separator == SPACE:
        _check_single_labels(file, dict(zip(numbers[start:], data)))
    if header:
        columns = table.choose(wanted)
    elif wanted.is_named:
        with_text = [column for column in range(width) if not all(map(is_number, cells[column]))]
        columns = table._replace(with_files=with_files or with_text).choose(wanted)
    else:
        columns = _positional(table, cells, separator, wanted, numbers[start])
    return Dialect(numbers[start], separator, width, columns, texts[start - 1] if header else "")


def _split(text: str, separator: str) -> Row:
    if separator == BLANKS:  # `np.savetxt` puts "# " before a header.
        cells = re.findall(r'"[^"]*"|[^ \t\n]+', text.removeprefix("# "))
        return [cell.strip('"') for cell in cells] or [""]
    if separator not in (SPACE, NONE):
        return [cell.strip() for cell in next(csv.reader([text], delimiter=separator, skipinitialspace=True))]
    text = text.strip()
    match = separator and not re.fullmatch(r'"[^"]*"', text) and re.match(SPACED_ROW, text)
    return [cell.strip('"') for cell in (match.groups() if match else [text])]


def _shown(row: Row) -> str:
    return repr(redacted(" ".join(row))[:80])


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row) for row in rows if len(row) > 1)
    return max(widths, key=widths.__getitem__, default=1)


def _separator(texts: list[str], wanted: Wanted) -> str:
    """Prefer a separator that cuts a file's name cleanly out of the lines, since paths hold all of them."""
    whole = [is_file(_split(text, NONE)[0]) for text in texts]
    splits = {separator: [_split(text, separator) for text in texts] for separator in _SEPARATORS}
    for separator in _SEPARATORS[:-1]:
        if any(len(row) > 1 and wanted.names_in(row) for row in splits[separator][: _MOST_TITLE_LINES + 1]):
            return separator
    votes = {}
    for separator, rows in splits.items():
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
        if 2 * sum(whole) >= len(texts) or (separator == SPACE and wanted.role != "rows"):
            break
        # A label may well hold a comma.
        is_plausible = wanted.role != "labels" or wanted.is_named or _is_header(rows[0])
        if is_plausible and 2 * sum(len(row) > 1 for row in rows) >= len(rows):
            return separator
    return NONE


def _has_blank_columns(texts: list[str], separator: str, wanted: Wanted) -> bool:
    """Tell whether spaces lie between columns, though a plain list would have them inside its paths."""
    rows = [_split(text, BLANKS) for text in texts]
    width, plain_width = _usual_width(rows[::-1]), 2 if separator == SPACE else 1
    with_data = [at for at, row in enumerate(rows) if any(is_file(cell) or is_number(cell) for cell in row)]
    start = next((at for at in with_data if len(rows[at]) == width), 0)
    data, header = [row for row in rows[start:] if len(row) == width], rows[start - 1] if start else []
    share = len(data) / (len(rows) - start)
    if width <= plain_width or share <= 0.5:
        return False
    plain_header = _split(texts[start - 1], separator) if start else [""]
    if names_path(plain_header[0]) or names_label(plain_header[0]):  # Such as "File name  Label".
        return len(header) == width and wanted.names_in(header) > wanted.names_in(plain_header)
    # The columns that a plain list's first cell would take in.
    inside = list(zip(*data))[: width - plain_width + 1]
    numeric = [all(map(is_number, column)) for column in inside]
    if any(map(holds_files, inside[:-1])) or (len(header) == width and any(map(names_path, header))):
        return True
    if wanted.is_named and (wanted.path is not None or wanted.labels not in (plain_width - 1, -1)):
        return share > 0.9 or any(numeric)
    if wanted.role == "labels":
        return share > 0.9 and all(numeric)
    return share > 0.9 and (numeric[0] or numeric[-1])


def _check_single_labels(file: str, rows: dict[int, Row]) -> None:
    for number, row in rows.items():
        first, *more = row[0].split() or [""]
        if is_file(first) and more and all(map(is_number, more)):
            raise ArgumentError(
                f"{file!r}, line {number}: {_shown(row)} has more labels than most rows.",
                remedy="Give every row equally many, and pass label_column=. Or quote a row's labels as one.",
            )


def _is_header(row: Row) -> bool:
    if row in (["0", "1"], ["", "0", "1"], ["", "0"]):  # What pandas calls columns that have no names.
        return True
    if len(row) > 2 and names_path(row[0]) and row[1:] == [*map(str, range(len(row) - 1))]:
        return True  # A column for each class, by its number.
    is_data = any(is_file(cell) or _INTEGER.fullmatch(cell) for cell in row)
    named = [cell for cell in row if names_path(cell) or names_label(cell) or _URL.fullmatch(bare_word(cell))]
    return not is_data and bool(named) and (len(named) > 1 or row[0] in named or names_index(row[0]))


def _find_named_header(rows: list[Row], has_files: bool) -> tuple[int, Row] | None:
    found = None
    for at, row in enumerate(rows[:_MOST_TITLE_LINES]):
        cells = [cell for cell in row if cell]
        if cells and is_file(cells[0]) and (len(cells) > 1 or " " not in cells[0]):
            break
        # Where no cell looks like a file, one word below the first line may be data.
        is_clear = has_files or at == 0 or sum(names_path(cell) or names_label(cell) for cell in row) > 1
        if is_clear and _is_header(row) and len(row) >= len(rows[-1]):
            found = at + 1, row
        elif found and len(cells) > 1:
            break
    return found


def _find_start(file: str, rows: list[Row], numbers: list[int], wanted: Wanted) -> tuple[int, Row]:
    """Return the first row of data, and the header if there is one."""
    with_file = [any(map(is_file, row)) for row in rows]
    if len(rows) > 1 and _has_dotted_names(*rows[:2]):
        return 1, rows[0]
    first_file = with_file.index(True) if any(with_file) else 0
    has_files = 2 * sum(with_file) > len(rows) - first_file
    for at, row in enumerate(rows[: min(first_file if has_files else len(rows), _MOST_TITLE_LINES + 1)]):
        if wanted.names_in(row) and len(row) >= _usual_width(rows[at:]) - 1:
            return at + 1, row
    if found := _find_named_header(rows, has_files):
        return found
    if has_files:
        return _find_start_above(file, rows[:first_file], rows[first_file], numbers)
    return (0, []) if wanted.role == "labels" and not wanted.is_named else _find_header_of_numbers(rows)


def _has_dotted_names(first: Row, second: Row) -> bool:
    """Tell a header with a name such as `Roi.X1`, which looks like a file, by the number below that."""
    dotted = [below for name, below in zip(first, second) if is_file(name)]
    is_named = any(map(names_path, first)) and not any(map(is_number, first))
    return is_named and len(first) == len(second) and bool(dotted) and all(map(is_number, dotted))


def _find_header_of_numbers(rows: list[Row]) -> tuple[int, Row]:
    """A word above a column of numbers is its name. Only a wide table is told from titles in this way."""
    width = _usual_width(rows)
    for at, row in enumerate(rows[:-2][: _MOST_TITLE_LINES if width > 2 else 1]):
        columns = zip(*rows[at:]) if len(row) == len(rows[at + 1]) else ()
        if any(name and not is_number(name) and all(map(is_number, rest)) for name, *rest in columns):
            return at + 1, row
        if len(row) == width and any(map(is_number, row)):
            break
    return 0, []


def _find_start_above(file: str, above: list[Row], first: Row, numbers: list[int]) -> tuple[int, Row]:
    """Tell titles, the header and rows of data apart, above the first row that names a file."""
    if len(above) > _MOST_TITLE_LINES:
        return 0, []  # Paths with no extension.
    if len(first) > 2 and above:
        is_data = [*map(is_number, above[-1])] == [*map(is_number, first)] and any(map(is_number, first))
        is_header = names_path(above[-1][0]) or not is_data
        is_short = len(above[-1]) == len(first) - 1 and is_file(first[0])
        if is_header and (len(above[-1]) == len(first) or is_short) and sum(map(bool, above[-1])) > 1:
            return len(above), above[-1]
    if any("/" in row[0] and " " not in row[0] for row in above):
        return 0, []
    has_text_labels = not _INTEGER.fullmatch(first[-1])
    for number, row in zip(numbers, above):
        is_like_data = _INTEGER.fullmatch(row[-1]) or (has_text_labels and any(map(is_file, row[0].split())))
        if len(row) == len(first) > 1 and is_like_data and not row[0].startswith("#"):
            if " " not in row[0]:
                return numbers.index(number), []
            raise ArgumentError(
                f"{file!r}, line {number}: {_shown(row)} may be a title, or a path and its label.",
                remedy="Remove it, or put a header 'path label' above the first row.",
            )
    last = above[-1] if above else []
    return len(above), last if len(last) == len(first) > 1 and all(last[1:]) and " " not in last[0] else []


def _positional(
    table: ColumnSample, cells: list[Row], separator: str, wanted: Wanted, line: int
) -> list[int]:
    """Choose the columns of a list with no header, which must be a path and perhaps a label."""
    if separator in (SPACE, NONE):
        return {"rows": [0, 1][: len(cells)], "paths": [0], "labels": [len(cells) - 1]}[wanted.role]
    used = [column for column, values in enumerate(cells) if any(values)]
    if len(used) == 3 and table.with_files[:1] == used[1:2] and all(map(str.isdecimal, cells[used[0]])):
        used = used[1:]  # Pandas' index.
    if separator == BLANKS or len(used) > 2 or (table.with_files and used[0] not in table.with_files):
        one = "label" if wanted.role == "labels" else "path"
        raise table.unclear(wanted, f" from line {line} on", f" If one {one} holds the separator, quote it.")
    names = dict(zip(used, ("path", "label")))
    return table._replace(names=[names.get(column, "") for column in range(len(cells))]).choose(wanted)
