"""Finding the lists that earlier releases kept, where today's rules give the same rows.

Those releases took JSON, comments and headers for rows, dropped some quotation marks, and could make
text of fractions, `True` and `False`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from onecopy.errors import OnecopyError
from onecopy.memory.segments.folder import keeps_older
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.blob import Blob, BlobWriter, Build
from onecopy.migrations.kept_files import older_files
from onecopy.sharing.containers.blocks import BLOCK_ROWS
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.file_lists.column_choice import Wanted
from onecopy.storage.file_lists.names import is_file, names_path, names_url

_SAMPLED_LABELS = 64
_BLOCK_BYTES = 1 << 20
_NUMBER_LIKE = re.compile(r"[-+.,e\d\s]+|true|false", re.IGNORECASE)
_PLAIN_PATH, _WORD = re.compile(r"""[^\s"'#\[\]{}]+"""), re.compile(r"[\w-]+")
_NOT_A_ROW = re.compile(rb'\n[ \t]*([#\[{]|"# )')
_QUOTED_CELL = re.compile(rb'(?<=[\n,;])"[^"\n]*"(?=[\n,;])')


def find(identity: Identity, placement: Placement, build: Build, files: list[str]) -> Blob | None:
    """Return the list that such a release kept for the same call, unless its rows may differ today."""
    if not any(held.probes == () for _, held, _ in older_files(placement.directory, identity.key)):
        return None
    blob = Blob.obtain(replace(identity, probes=()), placement, build)
    rows = SharedList(blob, decode_row(blob.root))
    paths, labels = zip(*islice(rows, BLOCK_ROWS))
    columns = list(zip(*labels)) if type(labels[0]) is tuple else [labels]
    if (
        any(names_path(path) or names_url(path) for path in paths if not is_file(path))
        or any(2 * sum(map(_may_differ, column)) >= len(labels) for column in columns)
        or ((len(rows) > len(paths) or not _are_plain(paths, columns)) and any(map(_may_be_misread, files)))
    ):
        blob.segment.close()  # The list that is kept in its place removes it.
        return None
    return blob


def _are_plain(paths: Iterable[str], columns: Iterable[Iterable[object]]) -> bool:
    """Tell rows that cannot have come from JSON, a comment or speech, so that their file need not be read."""
    texts = (label for column in columns for label in column if isinstance(label, str))
    return all(map(_PLAIN_PATH.fullmatch, paths)) and all(map(_WORD.fullmatch, texts))


def _may_be_misread(file: str) -> bool:
    """Tell a file with JSON, a comment, or quotation marks other than those around CSV's cells."""
    with open(file, "rb") as stream:
        if stream.peek().startswith((b"\x93NUMPY", b"PAR1")):
            return False
        while block := stream.read(_BLOCK_BYTES) + stream.readline():
            lines = b"\n" + block.replace(b"\xef\xbb\xbf", b"").replace(b"\r", b"\n") + b"\n"
            if _NOT_A_ROW.search(lines) or (b'"' in lines and b'"' in _QUOTED_CELL.sub(b"", lines)):
                return True
    return False


def _may_differ(label: object) -> bool:
    if isinstance(label, float):
        return abs(label) >= 1e18  # It may have been a long id.
    return isinstance(label, str) and bool(_NUMBER_LIKE.fullmatch(label))


def rows_with_text_labels(
    read: SharedList, chosen: SharedList, cache: Identity, placement: Placement
) -> Iterator[tuple[str, str]] | None:
    """Return the rows chosen from a list file, with text labels, if an image cache may be keyed by those."""
    source = read._blob.segment.identity
    labels = islice(read.column(1), _SAMPLED_LABELS)
    if source.kind != "list" or not all(type(label) is float or label in (0, 1) for label in labels):
        return None
    if not keeps_older(placement.directory, cache.kind, cache.name, up_to_format=1):
        return None

    def build(writer: BlobWriter) -> bytes:
        from onecopy.storage.file_lists.writing import write_file_list

        layout = write_file_list(writer, Wanted("rows"), source.name, label_kinds={0: "str"})
        return encode_row(tuple(layout), 0)

    try:
        blob = Blob.of_content("list", source.name, Placement(), build)
    except (OnecopyError, OSError):  # Its columns have to be named, which format 1 had no way to do.
        return None
    # `chosen` has some of the same paths, in the same order.
    rest = iter(SharedList(blob, decode_row(blob.root)))
    return (next((row for row in rest if row[0] == path), ("", "")) for path in chosen.column(0))
