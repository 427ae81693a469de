"""A source's per-sample tables, which are part of its key: paths, targets, a data frame."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from onecopy.attributes import package_of
from onecopy.identity.contents import Contents
from onecopy.identity.draws.watching import GeneratorWatch
from onecopy.identity.hashing import UnstableValueError, fingerprint, qualified_name
from onecopy.identity.values import Inspect
from onecopy.sharing.containers.shared_list import SharedList

_MOST_MEMBERS = 1024  # of a container that may hold tables, as TensorDataset's and ConcatDataset's do
_DEEPEST = 3
_MOST_LABELS = 30_000  # ImageNet-21k has fewer.


def tables(source: Any, seen: frozenset[int] = frozenset()) -> dict[str, Any]:
    """Return a source's attributes that are as long as it is, also those inside small containers.

    A dataset that it wraps adds its own tables, and not the rest of its state.
    """
    length, seen = _length(source), seen | {id(source)}

    def search(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if id(value) in seen or isinstance(value, str | bytes | type):
            return
        is_small = type(value) in (list, tuple, dict) and len(value) <= _MOST_MEMBERS
        members = list(value.items() if type(value) is dict else enumerate(value)) if is_small else []
        if isinstance(value, Dataset):
            yield name, (qualified_name(type(value)), _length(value), tables(value, seen))
        elif (
            not callable(value)  # First, since `len` of MONAI's `Compose` seeds its steps anew.
            and _length(value) == length
            and not any(isinstance(m, Dataset) for _, m in members)
        ):
            yield name, value
        elif depth < _DEEPEST:
            for key, member in members:
                if isinstance(key, str | int):
                    yield from search(f"{name}[{key!r}]", member, depth + 1)

    attributes = sorted(_attributes(source).items()) if length is not None else []
    found = {name: table for attribute in attributes for name, table in search(*attribute, 0)}
    if isinstance(source, list | tuple | dict | SharedList) or hasattr(source, "__array__"):
        found["itself"] = source
    return found


def table_digests(source: object) -> dict[str, str]:
    digests = {}
    for name, table in tables(source).items():
        try:
            digests[name] = fingerprint(table)
        except UnstableValueError:  # Rows that hold themselves. The probes still stand for them.
            digests[name] = qualified_name(type(table))
    return digests


def reusing(digests: dict[str, str], source: object, inspect: Inspect) -> Inspect:
    """Do not hash a source's tables of numbers and text again. Objects may hold code or files."""
    known = {
        id(table): Contents(digests.get(name, "").encode(), is_fingerprint=True)
        for name, table in tables(source).items()
        if package_of(type(table)) in ("numpy", "torch", "pandas", "pyarrow", "datasets")
        and not (type(table) is np.ndarray and table.dtype.hasobject)
    }
    return lambda value, by_key: known.get(id(value)) or inspect(value, by_key)


def relabelling(source: object) -> str | None:
    """Return a digest of what `target_transform` makes of each label, since probes meet only a few."""
    transform, targets = map(_attributes(source).get, ("target_transform", "targets"))
    if not callable(transform) or targets is None:
        return None
    try:
        distinct = set(targets.tolist() if hasattr(targets, "tolist") else targets)
        # No classes, but perhaps the files of masks, which it would read.
        if 2 * len(distinct) > len(targets):
            return None
        labels = sorted(label for label in distinct if label == label)  # NaN has no place in an order.
        with GeneratorWatch() as watch:
            digests = [fingerprint(transform(label)) for label in labels[:_MOST_LABELS]]
    except Exception:  # They are no plain labels, or not what it takes.
        return None
    return None if watch.moved else fingerprint(digests)


def _attributes(source: object) -> dict[str, Any]:
    slots = (name for kind in type(source).__mro__ for name in getattr(kind, "__slots__", ()))
    found = {name: getattr(source, name, None) for name in slots} | dict(getattr(source, "__dict__", {}))
    return {name: found[name] for name in found.keys() - getattr(type(source), "_no_tables_", set())}


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except Exception:
        return None
