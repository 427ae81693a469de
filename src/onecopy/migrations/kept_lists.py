"""Finding the lists that earlier releases kept, where today's rules give the same rows.

Those releases took JSON, comments and headers for rows, dropped some quotation marks, and could make
text of fractions, `True` and `False`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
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


def find(identity: Identity, placement: Placement, build: Build, files: list[str]) -> Blob | None:
    """Return the list that such a release kept for the same call, unless its rows may differ today."""
    if not any(held.probes == () for _, held, _ in older_files(placement.directory, identity.key)):
        return None
    if any(map(_may_be_misread, files)):
        return None
    blob = Blob.obtain(replace(identity, probes=()), placement, build)
    paths, labels = zip(*islice(SharedList(blob, decode_row(blob.root)), BLOCK_ROWS))
    has_header = any(names_path(path) or names_url(path) for path in paths if not is_file(path))
    columns = zip(*labels) if type(labels[0]) is tuple else [labels]
    if has_header or any(2 * sum(map(_may_differ, column)) >= len(labels) for column in columns):
        blob.segment.close()  # The list that is kept in its place removes it.
        return None
    return blob


def _may_be_misread(file: str) -> bool:
    with open(file, "rb") as stream:
        block = stream.read(_BLOCK_BYTES)
        if block.startswith((b"\x93NUMPY", b"PAR1")):
            return False
        if block.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"[", b"{")):
            return True
        while block and b'"' not in block and b"#" not in block:
            block = stream.read(_BLOCK_BYTES)
        return bool(block)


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
