"""Text, CSV and TSV lists, a few megabytes of lines at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onecopy.errors import ArgumentError
from onecopy.sharing.lists.batches import CHUNK_BYTES, MAX_LINE_BYTES, Batch, text_array, to_mask, to_texts
from onecopy.sharing.lists.dialects import NONE, SPACE, SPACED_ROW, Dialect, sniff

_SAMPLE_LINES = 500
_BLANK = ' \t\n,;"'  # All that an empty row of a spreadsheet holds.


def read_text(file: str, role: str) -> Iterator[Batch]:
    chunks = (batch for batch in _lines(file) if len(batch.numbers))
    if (first := next(chunks, None)) is None:
        return
    sample = first.columns[0][:_SAMPLE_LINES].to_pylist()
    dialect = sniff(file, dict(zip(first.numbers[:_SAMPLE_LINES].tolist(), sample)), role)
    start = int(first.numbers.searchsorted(dialect.first_line))
    for lines in chain([Batch([first.columns[0][start:]], first.numbers[start:])], chunks):
        if len(lines.numbers):
            parse = {NONE: _whole_lines, SPACE: _spaced}.get(dialect.separator, _delimited)
            yield Batch(parse(file, lines, dialect), lines.numbers)


def _lines(file: str) -> Iterator[Batch]:
    """Yield the lines that hold anything, each with its newline."""
    number = 1
    with open(file, encoding="utf-8-sig", errors="surrogateescape") as stream:
        while text := stream.read(CHUNK_BYTES) + stream.readline(MAX_LINE_BYTES + 1):
            data = _encoded(file, text if text.endswith("\n") else text + "\n", number)
            ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
            if (too_long := np.diff(ends, prepend=0) > MAX_LINE_BYTES + 1).any():
                raise ArgumentError(
                    f"{file!r}, line {number + too_long.argmax()}: longer than the limit of {MAX_LINE_BYTES} "
                    "bytes. A list has one path a line."
                )
            lines, numbers = text_array(data, ends), np.arange(number, number + len(ends))
            number += len(ends)
            filled = pc.binary_length(pc.ascii_ltrim(lines, _BLANK)).cast(pa.bool_())
            if filled.false_count:
                lines, numbers = lines.filter(filled), numbers[to_mask(filled)]
            yield Batch([lines], numbers)


def _encoded(file: str, text: str, number: int) -> bytes:
    try:
        if (position := text.find("\0")) < 0:
            return text.encode()
    except UnicodeEncodeError as error:
        position = error.start
    number += text.count("\n", 0, position)
    raise ArgumentError(
        f"{file!r}, line {number}: not UTF-8 text. Save the list as uncompressed UTF-8 text or CSV, or as "
        ".npy or Parquet."
    )


def _whole_lines(file: str, lines: Batch, dialect: Dialect) -> list[Any]:
    return [_unquoted(pc.ascii_trim_whitespace(lines.columns[0]))]


def _spaced(file: str, lines: Batch, dialect: Dialect) -> list[Any]:
    texts = pc.ascii_trim_whitespace(lines.columns[0])
    if pc.ends_with(texts, '"').true_count:
        matches = pc.extract_regex(texts, SPACED_ROW)
        short, cells = to_mask(matches.is_null()), matches.flatten()
    else:  # The same, several times as fast.
        pieces = pc.ascii_split_whitespace(texts, max_splits=1, reverse=True)
        short = ~to_mask(pc.list_value_length(pc.list_slice(pieces, 1)).cast(pa.bool_()))
        cells = [pc.list_flatten(pc.list_slice(pieces, column, column + 1)) for column in range(2)]
    if short.any():
        raise _wrong_width(file, lines, int(short.argmax()), 1, dialect)
    return [_unquoted(cells[column]) for column in dialect.columns]


def _delimited(file: str, lines: Batch, dialect: Dialect) -> list[Any]:
    data, starts, ends = to_texts(lines.columns[0])
    names, invalid = [str(column) for column in range(dialect.width)], []

    def note(row: Any) -> str:
        invalid.append(row)
        return "error"

    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data[starts[0] : ends[-1]]),
            pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator, invalid_row_handler=note),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.large_string()),
                include_columns=[names[column] for column in dialect.columns],
            ),
        )
    except pa.ArrowInvalid as error:
        row = invalid[0].number - 1 if invalid else len(starts)
        _check_quotes(file, lines, row + 1)
        if not invalid:
            raise ArgumentError(f"{file!r}, after line {lines.numbers[0]}: {error}") from error
        raise _wrong_width(file, lines, row, invalid[0].actual_columns, dialect) from None
    # A quote that is never closed takes the lines after it into its cell.
    _check_quotes(file, lines, len(starts), since=len(starts) - 1 if len(table) == len(starts) else 0)
    return [_cell(column.combine_chunks()) for column in table.columns]


def _cell(cells: Any) -> Any:
    """Drop the spaces around a cell, and the quotes that Arrow leaves where a space came before them."""
    return (
        _unquoted(pc.ascii_trim_whitespace(cells))
        if pc.starts_with(cells, " ").true_count
        else pc.ascii_rtrim_whitespace(cells)
    )


def _unquoted(cells: Any) -> Any:
    quoted = pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"'))
    if not quoted.true_count:
        return cells
    return pc.if_else(quoted, pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"'), cells)


def _check_quotes(file: str, lines: Batch, until: int, since: int = 0) -> None:
    unclosed = to_mask(pc.match_substring_regex(lines.columns[0][since:until], r'(^|[\t,;|])"([^"]|"")*\n'))
    if unclosed.any():
        raise ArgumentError(
            f"{file!r}, line {lines.numbers[since + unclosed.argmax()]}: a quote is not closed on this line. "
            "Close it, and keep each row on one line."
        )


def _wrong_width(file: str, lines: Batch, row: int, width: int, dialect: Dialect) -> ArgumentError:
    remedy = (
        "Complete or remove the row" if width < dialect.width else "Quote a cell that holds the separator"
    )
    return ArgumentError(
        f"{file!r}, line {lines.numbers[row]}: {lines.columns[0][row].as_py().strip()[:200]!r} has too "
        f"{'few' if width < dialect.width else 'many'} columns: {width}, where the list has {dialect.width}, "
        f"separated by {dialect.separator!r}. {remedy}."
    )
