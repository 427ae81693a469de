"""From a list file, and perhaps a file of labels, to the blocks of a shared list."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import chain, zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from onecopy.errors import ArgumentError, MissingError
from onecopy.memory.stores.blob import BlobWriter
from onecopy.sharing.containers.blocks import BLOCK_ROWS, ListWriter
from onecopy.sharing.containers.regions import ListLayout
from onecopy.sharing.freeing import trim
from onecopy.storage.file_lists import json_files
from onecopy.storage.file_lists.batches import (
    Batch,
    OpenList,
    cell_text,
    find_missing,
    is_text,
    regroup,
    to_texts,
)
from onecopy.storage.file_lists.column_choice import Wanted
from onecopy.storage.file_lists.labels import LabelReader, OtherKind
from onecopy.storage.file_lists.names import CREDENTIALS, HasCredentials
from onecopy.storage.file_lists.npy_files import read_npy
from onecopy.storage.file_lists.parquet_files import read_parquet
from onecopy.storage.file_lists.text_files import read_text

Pair = tuple[Batch, Batch]  # a block's paths, and its columns of labels

_SNIFFED_BYTES = 1 << 16
_TOTALS = ("total", "sum", "grand total")


def write_file_list(
    writer: BlobWriter,
    wanted: Wanted,
    file: str,
    labels_file: str | None = None,
    *,
    to_file: bool = False,
    label_kinds: dict[int, str] | None = None,
) -> ListLayout:
    """`label_kinds` settles the types of labels beforehand, by their place among the labels."""
    labels, layout = LabelReader(label_kinds or {}, as_tuple=wanted.has_several_labels), None
    while layout is None:
        with suppress(OtherKind):  # The blocks written so far stay behind unused.
            layout = _write(ListWriter(writer), wanted, labels, file, labels_file, to_file)
    trim()  # Every forked worker would inherit what parsing has freed.
    if not layout.length:
        raise MissingError(f"{file!r} lists no files.", remedy="Check that it was saved in full.")
    return layout


def _write(
    blocks: ListWriter, wanted: Wanted, labels: LabelReader, file: str, labels_file: str | None, to_file: bool
) -> ListLayout:
    source = _open(file, Wanted("paths", path=wanted.path) if labels_file else wanted, labels.kinds)
    second = _open(labels_file, Wanted("labels", labels=wanted.labels), labels.kinds) if labels_file else None
    with closing(_read_ahead(_pair(source, second))) as pairs:
        for batch, labelled in pairs:
            paths = batch.columns[0]
            if wanted.path is not None and pa.types.is_integer(paths.type):  # Files are named by their ids.
                paths = paths.cast(pa.large_string())
            if not is_text(paths):
                raise source.fault(
                    batch,
                    0,
                    "a number stands where the path should. Pass labels as labels=, or path_column=.",
                )
            if (missing := find_missing(paths)).any():
                raise source.fault(
                    batch, int(missing.argmax()), "the path is empty. Complete or remove the row."
                )
            if cell_text(paths, last := len(paths) - 1).lower() in _TOTALS:
                raise source.fault(
                    batch, last, "this looks like a spreadsheet's total, not a path. Remove it."
                )
            if to_file and pc.match_substring_regex(paths, CREDENTIALS).true_count:
                raise HasCredentials
            blocks.add_columns(
                len(paths), [("str", to_texts(paths)), labels.read(second or source, labelled)]
            )
    return blocks.finish()


def _read_ahead(pairs: Iterator[Pair]) -> Generator[Pair, None, None]:
    """Read and parse the next block while this one is packed: both mostly release the GIL."""
    with ThreadPoolExecutor(1, "onecopy-list") as pool:
        coming = pool.submit(lambda: next(pairs, None))
        while pair := coming.result():
            coming = pool.submit(lambda: next(pairs, None))
            yield pair


def _open(file: str, wanted: Wanted, label_kinds: dict[int, str]) -> OpenList:
    with open(file, "rb") as stream:
        start = stream.read(_SNIFFED_BYTES)
    suffix = os.path.splitext(file)[1].lower()
    if start.startswith(b"\x93NUMPY") or suffix == ".npy":
        unit, read = "row", read_npy
    elif start.startswith(b"PAR1\x15") or suffix == ".parquet":
        unit, read = "row", read_parquet
    elif json_files.START.match(start) or suffix in (".json", ".jsonl", ".ndjson"):
        unit, read = "row", partial(json_files.read_json, kinds=label_kinds)
    else:
        unit, read = "line", read_text
    return OpenList(file, unit, regroup(read(file, wanted), BLOCK_ROWS))


def _pair(source: OpenList, second: OpenList | None) -> Iterator[Pair]:
    if second is None:
        yield from ((batch, Batch(batch.columns[1:], batch.numbers)) for batch in source.batches)
        return
    done = 0
    for paths, labels in zip_longest(source.batches, second.batches):
        if paths is None or labels is None or len(paths.numbers) != len(labels.numbers):
            path_count, label_count = (
                done + sum(len(batch.numbers) for batch in chain([current], rest) if batch)
                for current, rest in ((paths, source.batches), (labels, second.batches))
            )
            raise ArgumentError(
                f"{source.file!r} has {path_count} rows and {second.file!r} has {label_count}. The two files "
                "must be of equal length: one label for each path."
            )
        yield paths, labels
        done += len(paths.numbers)
