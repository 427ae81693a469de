"""Cutting lines of text into cells.

A cell is *quoted* if it is all inside one pair of quotation marks, with any others doubled. It may then hold
the separator. Any other quotation mark is text.
"""

import pyarrow as pa
import pyarrow.compute as pc

from onecopy.storage.file_lists.batches import strings_array

# Beside single characters, there are three separators. NONE: a line is one cell. SPACE: a line is a path,
# which may hold spaces, and then a label. BLANKS: each run of spaces and tabs ends a cell.
NONE, SPACE, BLANKS = "", " ", " \t"
QUOTED = '"(?:[^"]|"")*"'


def split(lines: pa.Array, separator: str) -> pa.ListArray:
    """Return the cells of lines that end in a newline, with their quotes and the spaces around them."""
    is_blank = separator in (NONE, SPACE, BLANKS)
    texts = pc.ascii_trim_whitespace(lines) if is_blank else pc.ascii_rtrim(lines, "\n")
    ends = BLANKS if is_blank else separator
    inside_quotes = f'^([^"]*"[^"]*")*[^"]*"[^"]*[{ends}]'
    if not (separator and has_quotes(lines) and pc.match_substring_regex(texts, inside_quotes).true_count):
        if separator and is_blank:
            return pc.ascii_split_whitespace(
                texts, max_splits=1 if separator == SPACE else None, reverse=True
            )
        return pc.split_pattern(texts, separator or "\n")
    # A newline takes the place of each separator that ends a cell.
    if separator == SPACE:
        row = rf'^({QUOTED}|[^"].*?|"[^ \t]*)[ \t]+({QUOTED}|[^ \t]*[^ \t"]|[^ \t"][^ \t]*)$'
        return pc.split_pattern(pc.replace_substring_regex(texts, row, "\\1\n\\2"), "\n")
    cell = f"[ \t]*({QUOTED}|[^ \t\n]+)[ \t\n]+" if is_blank else f"( *{QUOTED} *|[^{ends}\n]*)[{ends}\n]"
    marked = pc.replace_substring_regex(lines, cell, "\\1\n")
    return pc.split_pattern(pc.utf8_slice_codeunits(marked, 0, -1), "\n")


def has_quotes(cells: pa.Array) -> bool:
    """It may look at the cells around a slice too."""
    return b'"' in bytes(cells.buffers()[2] or b"")


def are_quoted(cells: pa.Array) -> pa.Array:
    return pc.match_substring_regex(cells, f"^{QUOTED}$")


def unquoted(cells: pa.Array, which: pa.Array) -> pa.Array:
    inside = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
    return pc.if_else(which, pc.ascii_trim_whitespace(inside), cells)


def rows_of(lines: list[str], separator: str) -> list[list[str]]:
    """Return the plain cells of a few lines."""
    lists = split(strings_array(lines), separator)
    cells = pc.ascii_trim_whitespace(lists.values)
    rows: list[list[str]] = pa.ListArray.from_arrays(
        lists.offsets, unquoted(cells, are_quoted(cells))
    ).to_pylist()
    return rows
