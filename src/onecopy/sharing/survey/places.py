"""The places in a dataset that hold data, with the memory that each takes."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from onecopy.attributes import attributes, can_copy, is_a, library_types
from onecopy.sharing.containers.buffer_pickles import is_buffered
from onecopy.sharing.containers.shared_dict import SharedDict
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.sharing.survey import footprint
from onecopy.sharing.survey.footprint import CONTAINERS, Footprint, Scale, is_opaque

LEAST_BYTES = 1 << 20
_FEW = 16  # Up to this many members of a list or dict are named one by one.
_LEAST_SAMPLE_ROWS = 64
_DEEPEST = 32  # Anything deeper is weighed as one, as befits a linked list.
# The attributes of these are not in the path, since those of what they hold read through.
_SEE_THROUGH = {
    "onecopy.results.cached.dataset": "CachedDataset",
    "onecopy.datasets.images.rows": "EditableList",
}
_PUBLIC_NAMES = {"_current_rows": "samples"}  # of our image datasets


class Place(NamedTuple):
    value: Any
    path: str = ""  # from the dataset
    holder: Place | None = None
    attribute: str | None = None  # None for an item
    depth: int = 0
    siblings: int = 1  # how many places have this path


class Holding(NamedTuple):
    """What all places with one path hold together."""

    place: Place  # the largest
    places: int
    is_aliased: bool  # whether another path leads to it too
    rank_bytes: int
    fork_bytes: int
    spawn_bytes: int

    @property
    def description(self) -> str:
        one = _describe(self.place.value)
        return one if self.places == 1 else f"{self.places:,} times a {one}"


def survey(dataset: object, *, without: Iterable[object] = ()) -> list[Holding]:
    """Return what takes at least `LEAST_BYTES`, largest first. The values in `without` count for nothing."""
    scale = Scale(without)
    groups: dict[str, list[tuple[Place, Footprint]]] = {}
    tables, aliased = _tables(dataset, scale)
    for place in tables:
        rows = max(footprint.SAMPLE_ROWS // place.siblings, _LEAST_SAMPLE_ROWS)
        groups.setdefault(place.path, []).append((place, scale.weigh(place.value, rows)))
    holdings = (_add_up(group, aliased) for group in groups.values())
    return sorted((each for each in holdings if _one_copy(each) >= LEAST_BYTES), key=_one_copy, reverse=True)


def _one_copy(holding: Holding) -> int:
    return holding.rank_bytes or holding.spawn_bytes


def _add_up(group: list[tuple[Place, Footprint]], aliased: set[int]) -> Holding:
    place = max(group, key=lambda member: member[1].rank_bytes)[0]
    totals = (
        sum(size.rank_bytes for _, size in group),
        sum(size.fork_bytes for _, size in group),
        sum(size.spawn_bytes for _, size in group),
    )
    # An array's header beside its data is noise.
    sizes = (round(total) if total > max(totals) / 1000 else 0 for total in totals)
    return Holding(place, len(group), id(place.value) in aliased, *sizes)


def _tables(dataset: object, scale: Scale) -> tuple[list[Place], set[int]]:
    """Return what holds data, each under its shortest path, and the ids of those with several paths."""
    tables: dict[int, Place] = {}
    aliased = set()
    queue = deque([Place(dataset)])
    while queue:
        place = queue.popleft()
        if id(place.value) in tables:
            aliased.add(id(place.value))
        elif (members := _members(place)) is None:
            tables[id(place.value)] = place
        elif scale.first_sight(place.value):
            queue.extend(members)
    return list(tables.values()), aliased


def _members(place: Place) -> Iterator[Place] | None:
    """Return the members of something that only holds other things, or None for a table of data."""
    value = place.value
    if place.depth >= _DEEPEST or _is_table(value):
        return None
    if is_a(value, SharedList):  # Its rows that are shared by themselves may hold private parts.
        return _items(place, list(value._parts.items()))
    if is_a(value, SharedDict):
        return _items(place, [(value._keys[row], item) for row, item in value._values._parts.items()])
    if is_opaque(value):
        return None
    if not is_a(value, CONTAINERS):
        return _attributes(place) if can_copy(value) or attributes(value) else None
    rows = footprint.sample(value, _FEW)
    few = footprint.length(value) <= _FEW
    if is_a(value, dict) and (few or all(is_dataset(row) for _, row in rows)):
        return _items(place, list(dict.items(value)))
    if is_a(value, (list, tuple)) and rows and (any if few else all)(map(is_dataset, rows)):
        return _items(place, list(enumerate(footprint.sample(value, footprint.length(value)))))
    return None


def _items(place: Place, items: list[tuple[Any, Any]]) -> Iterator[Place]:
    for key, value in items:
        named = len(items) <= _FEW and type(key) in (str, int)
        path = f"{place.path}[{reprlib.repr(key) if named else '*'}]"
        yield Place(value, path, place, None, place.depth + 1, place.siblings * (1 if named else len(items)))


def _attributes(place: Place) -> Iterator[Place]:
    is_hidden = any(is_a(place.value, library_types(*home)) for home in _SEE_THROUGH.items())
    for own_name, value in attributes(place.value).items():
        name = _PUBLIC_NAMES.get(own_name, own_name)
        path = place.path if is_hidden else f"{place.path}.{name}" if place.path else name
        yield Place(value, path, place, name, place.depth + 1, place.siblings)


def is_dataset(value: object) -> bool:
    if is_a(value, library_types("torch.utils.data", "Dataset")):
        return True
    has_rows = any("__getitem__" in vars(kind) for kind in type(value).__mro__)
    is_mapping = any("keys" in vars(kind) for kind in type(value).__mro__)  # A row, such as a BatchEncoding.
    is_data = is_a(value, CONTAINERS) or _is_table(value)
    return has_rows and not is_mapping and not is_data and bool(attributes(value))


def _is_table(value: object) -> bool:
    kind: type = type(value)
    return is_buffered(value) or _is_table_type(kind)


@lru_cache(maxsize=1024)
def _is_table_type(kind: type) -> bool:
    others = (
        *footprint.FLAT,
        np.ndarray,
        *library_types("torch", "Tensor"),
        *library_types("PIL.Image", "Image"),
        *library_types("pandas", "DataFrame", "Series", "Index"),
        *library_types("polars", "DataFrame", "Series"),
        *library_types("datasets.arrow_dataset", "Dataset"),
    )
    return issubclass(kind, others)


def _describe(value: Any) -> str:
    kind = type(value).__name__
    if _is_table(value):
        with suppress(Exception):
            return f"{kind} of {' x '.join(f'{size:,}' for size in value.shape)}"
    elif is_a(value, dict):
        return f"{kind} of {footprint.length(value):,} items"
    elif is_a(value, CONTAINERS):
        rows = {type(row).__name__ for row in footprint.sample(value, _FEW)}
        return f"{kind} of {footprint.length(value):,} {rows.pop() if len(rows) == 1 else 'rows'}"
    return kind
