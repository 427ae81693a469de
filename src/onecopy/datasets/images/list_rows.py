"""The (path, label) rows of an `ImageList`, from a list file, a data frame, or rows in memory."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from onecopy.datasets.images.files.listing import Row
from onecopy.datasets.images.rows import share_rows
from onecopy.errors import ArgumentError, SampleError
from onecopy.identity.probes import probe_indices
from onecopy.memory.segments.placement import Placement
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.storage.file_lists.batches import SAMPLE_ROWS
from onecopy.storage.file_lists.column_choice import ColumnSample, Wanted
from onecopy.storage.file_lists.reading import read_file_list
from onecopy.storage.urls import without_credentials

_ROWS_FOR_A_TYPE = 4096


def read_rows(files: object, wanted: Wanted, placement: Placement) -> Iterable[Row]:
    """Return rows that are shared already as they are, and any others as a stream."""
    if isinstance(files, str | bytes | os.PathLike):
        return read_file_list(
            os.fsdecode(files),
            path_column=wanted.path,
            label_column=wanted.labels,
            directory=placement.directory,
        )
    if not isinstance(files, Iterable):
        raise ArgumentError(
            f"files is a {type(files).__name__}.", remedy="Give a list file, or (path, label) rows."
        )
    if wanted.is_named or hasattr(files, "itertuples"):
        return _checked(_picked(files, wanted))
    if isinstance(files, SharedList) and all(_is_row(files[row]) for row in probe_indices(len(files))):
        return files
    return _checked(files.items() if isinstance(files, Mapping) else files)


def as_shared(rows: Iterable[Row], placement: Placement) -> SharedList:
    if isinstance(rows, SharedList):
        return rows
    if placement.directory is None:
        return share_rows(rows, placement)
    rest, secret = iter(rows), []

    def until_credentials() -> Iterator[Row]:
        for row in rest:
            if "://" in row[0] and row[0] != without_credentials(row[0]):
                secret.append(row)
                return
            yield row

    plain = share_rows(until_credentials(), placement)
    return share_rows(chain(plain, secret, rest), Placement()) if secret else plain  # They stay out of files.


def has_several_labels(rows: Iterable[Row], wanted: Wanted) -> bool:
    """Tell whether several columns give a row's labels. A tuple that the user has made stays one."""
    if isinstance(rows, SharedList) and rows._blob.segment.identity.kind == "list":
        return bool(rows) and type(rows[0][1]) is tuple
    return wanted.has_several_labels and wanted.labels != ()


def label_dtype(rows: SharedList) -> str:
    """Choose the type of the tensor that holds a row's labels."""
    dtype = "int64"
    for row in np.linspace(0, len(rows) - 1, min(len(rows), _ROWS_FOR_A_TYPE), dtype=int).tolist():
        for label in rows[row][1]:
            if type(label) is int or isinstance(label, Integral | np.bool_):
                continue
            if label is not None and not isinstance(label, Real):
                raise ArgumentError(
                    f"row {row} has the label {label!r:.80}, and only numbers go into a tensor of labels.",
                    remedy="Name only columns of numbers in label_column, or a single column.",
                )
            dtype = "float32"
    return dtype


def label_tensor(labels: object, dtype: str) -> object:
    """Return a row's labels as one tensor, with NaN for a gap. An edited label stays as it is."""
    if type(labels) is not tuple:
        return labels
    values = np.array([math.nan if label is None else label for label in labels])
    if dtype == "int64" and values.dtype.kind not in "biu":
        raise SampleError(
            f"the labels {labels!r:.200} are not integers, as those of the other rows are.",
            remedy="Give each column one type.",
        )
    return torch.from_numpy(values.astype(dtype, copy=False))


def _is_row(row: object) -> bool:
    return type(row) is tuple and len(row) == 2 and type(row[0]) is str


def _checked(rows: Iterable[Any]) -> Iterator[Row]:
    for number, row in enumerate(rows):
        try:
            path, label = (row, None) if isinstance(row, str | bytes | os.PathLike | int) else row
            # A number is an id, which a suffix completes.
            yield str(path if isinstance(path, int | np.integer) else os.fsdecode(path)), label
        except (TypeError, ValueError):
            shown = "'".join(map(without_credentials, repr(row)[:2000].split("'")))
            raise ArgumentError(
                f"row {number} is {shown:.200}.",
                remedy="Each row must be (path, label), or a path. Of wider rows, name the path_column and "
                "the label_column.",
            ) from None


def _picked(table: Any, wanted: Wanted) -> Iterator[tuple[object, object]]:
    """Choose columns as in a list file, from a data frame or from rows that are tuples, lists or dicts."""
    is_frame = hasattr(table, "itertuples")
    rest: Iterator[Any] = iter(table.itertuples(index=False, name=None) if is_frame else table)
    if not (sample := list(islice(rest, SAMPLE_ROWS))):
        return
    if isinstance(first := sample[0], str | bytes) or not hasattr(first, "__len__"):
        raise ArgumentError(
            "the rows have no columns to choose from.", remedy="Leave path_column and label_column out."
        )
    fields = list(first) if isinstance(first, Mapping) else list(range(len(first)))
    heads = table.columns if is_frame else getattr(first, "_fields", fields)
    cells = [[_as_text(_cell(row, field, n)) for n, row in enumerate(sample)] for field in fields]
    has_header = any(isinstance(head, str) for head in heads)
    names = [str(head) if has_header else "" for head in heads]
    path, *labels = ColumnSample("the data frame" if is_frame else "the list", names, cells).choose(wanted)
    label_fields, as_tuple = [fields[position] for position in labels], wanted.has_several_labels
    for number, row in enumerate(chain(sample, rest)):
        if not label_fields:
            label: object = None
        elif as_tuple:
            label = tuple(_cell(row, field, number) for field in label_fields)
        else:
            label = _cell(row, label_fields[0], number)
        yield _cell(row, fields[path], number), label


def _cell(row: Any, field: object, number: int) -> object:
    try:
        return row[field]
    except (LookupError, TypeError):
        raise ArgumentError(f"row {number} lacks columns that the first row has.") from None


def _as_text(cell: object) -> str:
    if isinstance(cell, str | bytes | os.PathLike):
        return os.fsdecode(cell)
    return str(cell) if isinstance(cell, Real) else ""
