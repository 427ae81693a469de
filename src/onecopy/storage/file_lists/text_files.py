"""Text, CSV and TSV lists, a few megabytes of lines at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from onecopy.errors import ArgumentError
from onecopy.storage.file_lists.batches import (
    CHUNK_BYTES,
    MAX_LINE_BYTES,
    SAMPLE_ROWS,
    Batch,
    number_array,
    text_array,
    to_mask,
    to_numbers,
    to_texts,
)
from onecopy.storage.file_lists.column_choice import Wanted
from onecopy.storage.file_lists.dialects import BLANKS, NONE, SPACE, SPACED_ROW, Dialect, sniff
from onecopy.storage.file_lists.names import redacted

_BLANK = ' \t\n,;"'  # All that an empty row of a spreadsheet holds.
_IS_BLANK = np.isin(np.arange(256), list(_BLANK.encode()))


def read_text(file: str, wanted: Wanted) -> Iterator[Batch]:
    chunks = (batch for batch in _lines(file) if len(batch.numbers))
    if (first := next(chunks, None)) is None:
        return
    sample = first.columns[0][:SAMPLE_ROWS].to_pylist()
    dialect = sniff(file, dict(zip(first.numbers[:SAMPLE_ROWS].tolist(), sample)), wanted)
    parse = {NONE: _whole_lines, SPACE: _spaced, BLANKS: _between_blanks}.get(dialect.separator, _delimited)
    start = int(first.numbers.searchsorted(dialect.first_line))
    for lines in chain([Batch([first.columns[0][start:]], first.numbers[start:])], chunks):
        # In a file of nothing but labels, one of them may well be the word "class".
        if dialect.header and (wanted.role != "labels" or dialect.width > 1):
            lines = _without_header(lines, dialect.header)
        if len(lines.numbers):
            yield Batch(parse(file, lines, dialect), lines.numbers)


def _without_header(lines: Batch, header: str) -> Batch:
    """Drop the header where it comes again, as in files that `cat` has joined."""
    is_header = pc.starts_with(lines.columns[0], header)  # It ends in a newline, so only whole lines match.
    return lines.where(pc.invert(is_header)) if is_header.true_count else lines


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


def _whole_lines(file: str, lines: Batch, dialect: Dialect) -> list[pa.Array]:
    return [_unquoted(pc.ascii_trim_whitespace(lines.columns[0]))]


def _spaced(file: str, lines: Batch, dialect: Dialect) -> list[pa.Array]:
    texts = pc.ascii_trim_whitespace(lines.columns[0])
    if pc.ends_with(texts, '"').true_count:
        matches = pc.extract_regex(texts, SPACED_ROW)
        is_short, cells = to_mask(matches.is_null()), matches.flatten()
    else:  # The same, several times as fast.
        pairs = pc.ascii_split_whitespace(texts, max_splits=1, reverse=True)
        bounds = to_numbers(pairs.offsets, np.int64)
        is_short = np.diff(bounds) < 2
        cells = [pairs.values.take(number_array(places)) for places in (bounds[:-1], bounds[1:] - 1)]
    if is_short.any():
        raise _wrong_width(file, lines, int(is_short.argmax()), 1, dialect)
    return [_unquoted(cells[column]) for column in dialect.columns]


def _between_blanks(file: str, lines: Batch, dialect: Dialect) -> list[pa.Array]:
    """Make one space of each run of blanks between two cells, and read that as delimited text."""
    data, starts, ends = to_texts(lines.columns[0])
    data = data[starts[0] : ends[-1]]
    is_blank = (data == ord(" ")) | (data == ord("\t"))
    if (is_quote := data == ord('"')).any():
        is_blank &= ~np.logical_xor.accumulate(is_quote)
    is_kept = ~(is_blank & np.roll(is_blank | (data == ord("\n")), -1))
    data, is_blank = np.where(is_blank, np.uint8(ord(SPACE)), data)[is_kept], is_blank[is_kept]
    data = data[~(is_blank & np.roll(data == ord("\n"), 1))]  # Indentation.
    tidy = Batch([text_array(data, np.flatnonzero(data == ord("\n")) + 1)], lines.numbers)
    return _delimited(file, tidy, dialect._replace(separator=SPACE))


def _delimited(file: str, lines: Batch, dialect: Dialect) -> list[pa.Array]:
    data, starts, ends = to_texts(lines.columns[0])
    names, invalid = [str(column) for column in range(dialect.width)], []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        invalid.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(data[starts[0] : ends[-1]]),
        pyarrow.csv.ReadOptions(use_threads=False, column_names=names, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=dialect.separator, invalid_row_handler=note),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.large_string()),
            include_columns=[names[column] for column in set(dialect.columns)],
        ),
    )
    # A quote that is never closed takes the lines after it into its cell, so only the last leaves no trace.
    suspects = slice(-1, None) if len(table) == len(starts) else slice(invalid[0].number if invalid else None)
    _check_quotes(file, Batch([lines.columns[0][suspects]], lines.numbers[suspects]), dialect.separator)
    if invalid:
        raise _wrong_width(file, lines, invalid[0].number - 1, invalid[0].actual_columns, dialect)
    return [_cell(table[names[column]].chunk(0)) for column in dialect.columns]


def _cell(cells: pa.Array) -> pa.Array:
    """Drop the spaces around a cell, and the quotes that Arrow leaves where a space came before them."""
    data, starts, ends = to_texts(cells)
    if len(data) and (data.take(starts, mode="clip") <= ord(" ")).any():
        return _unquoted(pc.ascii_trim_whitespace(cells))
    is_padded = len(data) and (data.take(ends - 1, mode="clip") <= ord(" ")).any()
    return pc.ascii_rtrim_whitespace(cells) if is_padded else cells


def _unquoted(cells: pa.Array) -> pa.Array:
    quoted = pc.and_(pc.starts_with(cells, '"'), pc.ends_with(cells, '"'))
    if not quoted.true_count:
        return cells
    return pc.if_else(quoted, pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"'), cells)


def _check_quotes(file: str, lines: Batch, separator: str) -> None:
    opened, plain = '"([^"]|"")*', f'([^"{separator}][^{separator}]*)?'
    pattern = f'^(({opened}")?{plain}[{separator}])*{opened}$'
    if (unclosed := to_mask(pc.match_substring_regex(lines.columns[0], pattern))).any():
        raise ArgumentError(
            f"{file!r}, line {lines.numbers[unclosed.argmax()]}: a quote is not closed on this line.",
            remedy="Close it, and keep each row on one line.",
        )


def _wrong_width(file: str, lines: Batch, row: int, width: int, dialect: Dialect) -> ArgumentError:
    remedy = (
        "Complete or remove the row" if width < dialect.width else "Quote a cell that holds the separator"
    )
    line = redacted(lines.columns[0][row].as_py().strip())
    return ArgumentError(
        f"{file!r}, line {lines.numbers[row]}: {line[:200]!r} has too "
        f"{'few' if width < dialect.width else 'many'} columns: {width}, where the list has {dialect.width}, "
        f"separated by {dialect.separator!r}. {remedy}."
    )
