"""A digest of a dataset's tables that is the same wherever its files are mounted."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np

from onecopy.attributes import attributes
from onecopy.identity.hashing import UnstableValueError, fingerprint
from onecopy.identity.probes import probe_indices

_ITEMS_PER_DIGEST = 4096


def exact_digest(tables: dict[str, object]) -> str | None:
    """Return a digest that is quick to make, and changes with the mount point too."""
    try:
        return fingerprint(tables)
    except UnstableValueError:
        return None


def portable_digest(tables: dict[str, object]) -> bytes:
    digests = []
    for table in tables.values():
        items, digest = _flattened(table, {}), ""
        try:
            while some := list(islice(items, _ITEMS_PER_DIGEST)):
                digest = fingerprint([digest, some])
        except (RecursionError, UnstableValueError):  # Rows that hold themselves are left to the probes.
            digest = ""
        digests.append(digest)
    return bytes.fromhex(fingerprint(digests))


def _flattened(value: object, first_folders: dict[bool, list[str]]) -> Iterator[object]:
    if value is None or isinstance(value, int | float | np.number):
        yield value
    elif isinstance(value, str | bytes | PurePath):
        yield _relative(os.fsdecode(value), first_folders)
    elif (parts := _parts(value)) is None:
        yield fingerprint(value)
    else:
        for part in parts:
            yield from _flattened(part, first_folders)


def _parts(value: Any) -> Any:
    """Return the parts of a value that may hold paths, or None for one that is digested whole."""
    if isinstance(value, np.memmap) and value.ndim:  # It may be far larger than RAM.
        return value.shape, [np.array(value[row]) for row in probe_indices(len(value))]
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.kind in "OSUVT" else None
    if isinstance(value, np.void):
        return [value.item()]
    if isinstance(value, Mapping | Sequence):
        return value.items() if isinstance(value, Mapping) else value
    if hasattr(value, "iloc"):  # pandas
        return map(np.asarray, [value] if value.ndim == 1 else (column for _, column in value.items()))
    if hasattr(value, "column_names") and hasattr(value, "path"):  # An Arrow file that is mapped.
        return value.shape, value.column_names, value.path
    return None if hasattr(value, "shape") else attributes(value).items() or None


def _relative(text: str, first_folders: dict[bool, list[str]]) -> object:
    """Turn a path into the way to it from the table's first path, which no mount point changes."""
    if "/" not in text:
        return text
    *folders, name = text.split("/")
    # Relative ones are kept apart, since they may be no paths at all: "AC/DC", "2020/01/02".
    first = first_folders.setdefault(os.path.isabs(text), folders)
    shared = len(os.path.commonprefix([first, folders]))  # noqa: RUF071 (lists of names)
    return len(first) - shared, folders[shared:], name
