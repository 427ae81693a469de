"""Text, CSV and TSV lists, a few megabytes of lines at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onecopy.errors import ArgumentError
from onecopy.memory.stores.log import Integers
from onecopy.storage.file_lists.batches import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    Batch,
    number_array,
    text_array,
    to_mask,
    to_numbers,
)
from onecopy.storage.file_lists.cells import NONE, QUOTED, are_quoted, has_quotes, split, unquoted
from onecopy.storage.file_lists.column_choice import Wanted
from onecopy.storage.file_lists.dialects import Dialect, sniff
from onecopy.storage.file_lists.names import redacted

_BLANK = ' \t\n,;|"'  # All that an empty row of a spreadsheet holds.
_IS_BLANK = np.isin(np.arange(256), list(_BLANK.encode()))
_OF_TRANSCRIPTS = ("|", "\t")  # the separators of lists that people write with no quoting at all


def read_text(file: str, wanted: Wanted) -> Iterator[Batch]:
    chunks = (lines for lines in _lines(file) if len(lines.numbers))
    if (first := next(chunks, None)) is None:
        return
    dialect = sniff(file, first, wanted)
    is_verbatim = cache(lambda place: _is_verbatim(file, dialect, place))
    for batch in _cells(file, chain([first], chunks), dialect):
        for place, cells in enumerate(batch.columns):
            if has_quotes(cells) and (quoted := are_quoted(cells)).true_count:
                if (place or wanted.role == "labels") and is_verbatim(place):
                    quoted = pc.and_(quoted, pc.match_substring(cells, dialect.separator[:1] or "\n"))
                batch.columns[place] = unquoted(cells, quoted)
        yield batch


def _is_verbatim(file: str, dialect: Dialect, place: int) -> bool:
    """Tell a column whose quotation marks are part of its text, since no writer of CSV would set them so."""
    has_plain = has_needless = False
    for batch in _cells(file, _lines(file), dialect):
        cells = batch.columns[place]
        if pc.match_substring_regex(cells, f'^({QUOTED}|[^"]*)$').false_count:
            return True
        has_plain |= bool(pc.match_substring_regex(cells, '^[^"]').true_count)
        has_needless |= bool(pc.match_substring_regex(cells, '^"[^"|\t]+"$').true_count) and (
            dialect.separator == "|" or bool(pc.match_substring_regex(cells, '^"[^",;\t]+"$').true_count)
        )  # A spreadsheet quotes commas even between tabs.
    return has_plain and has_needless and dialect.separator in _OF_TRANSCRIPTS


def _cells(file: str, chunks: Iterator[Batch], dialect: Dialect) -> Iterator[Batch]:
    """Yield the wanted columns, which still have their quotes."""
    for chunk in chunks:
        start = int(chunk.numbers.searchsorted(dialect.first_line))
        lines = Batch([chunk.columns[0][start:]], chunk.numbers[start:])
        for prefix in dialect.skipped:
            if (is_skipped := pc.starts_with(lines.columns[0], prefix)).true_count:
                lines = lines.where(pc.invert(is_skipped))
        if not len(lines.numbers):
            continue
        rows = split(lines.columns[0], dialect.separator)
        bounds = to_numbers(rows.offsets, np.int64)
        if dialect.separator not in (NONE, *_OF_TRANSCRIPTS) and has_quotes(rows.values):
            _check_quotes(file, rows.values, lines.numbers.repeat(np.diff(bounds)))
        if (is_odd := np.diff(bounds) != dialect.width).any():
            row = int(is_odd.argmax())
            raise _wrong_width(file, lines, row, bounds[row + 1] - bounds[row], dialect)
        columns = (rows.values.take(number_array(bounds[:-1] + column)) for column in dialect.columns)
        yield Batch(list(map(pc.ascii_trim_whitespace, columns)), lines.numbers)


def _lines(file: str) -> Iterator[Batch]:
    """Yield the lines that hold anything, each with its newline."""
    number = 1
    with open(file, encoding="utf-8", errors="surrogateescape") as stream:
        while text := stream.read(CHUNK_BYTES) + stream.readline(MAX_LINE_BYTES + 1):
            text = text.replace("\n\ufeff", "\n").removeprefix("\ufeff")  # `cat` leaves each file's BOM.
            data = _encoded(file, text if text.endswith("\n") else text + "\n", number)
            codes = np.frombuffer(data, np.uint8)
            ends = np.flatnonzero(codes == ord("\n")) + 1
            lengths = np.diff(ends, prepend=0)
            if (too_long := lengths > MAX_LINE_BYTES + 1).any():
                raise ArgumentError(
                    f"{file!r}, line {number + too_long.argmax()}: longer than the limit of {MAX_LINE_BYTES} "
                    "bytes. A list has one path a line."
                )
            lines = Batch([text_array(data, ends)], np.arange(number, number + len(ends)))
            number += len(ends)
            if _IS_BLANK[codes[ends - lengths]].any():
                is_filled = pc.binary_length(pc.ascii_ltrim(lines.columns[0], _BLANK)).cast(pa.bool_())
                lines = lines.where(is_filled)
            yield lines


def _encoded(file: str, text: str, number: int) -> bytes:
    try:
        if (position := text.find("\0")) < 0:
            return text.encode()
    except UnicodeEncodeError as error:
        position = error.start
    number += text.count("\n", 0, position)
    raise ArgumentError(
        f"{file!r}, line {number}: not UTF-8 text.",
        remedy="Save the list as uncompressed UTF-8 text or CSV, or as .npy or Parquet.",
    )


def _check_quotes(file: str, cells: pa.Array, line_numbers: Integers) -> None:
    """A cell that opens a quote and does not close it may go on in the next line."""
    if (unclosed := to_mask(pc.match_substring_regex(cells, '^ *"([^"]|"")*$'))).any():
        raise ArgumentError(
            f"{file!r}, line {line_numbers[unclosed.argmax()]}: a quote is not closed in its cell.",
            remedy="Close it, double any quotes inside the cell, and keep each row on one line.",
        )


def _wrong_width(file: str, lines: Batch, row: int, width: int, dialect: Dialect) -> ArgumentError:
    remedy = (
        "Complete the row on its one line, or remove it"
        if width < dialect.width
        else "Quote a cell that holds the separator"
    )
    line = redacted(lines.columns[0][row].as_py().strip())
    return ArgumentError(
        f"{file!r}, line {lines.numbers[row]}: {line[:200]!r} has too "
        f"{'few' if width < dialect.width else 'many'} columns: {width}, where the list has {dialect.width}, "
        f"separated by {dialect.separator!r}. {remedy}."
    )
