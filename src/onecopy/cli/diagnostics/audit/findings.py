"""Which attributes of a dataset its ranks and workers will copy."""

import array
import reprlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from keyword import iskeyword
from typing import Any, NamedTuple

import numpy as np

from onecopy.attributes import attributes, is_a, package_of
from onecopy.cli.diagnostics.audit import footprint
from onecopy.cli.diagnostics.audit.footprint import CONTAINERS, Footprint, Scale, is_opaque, library_type
from onecopy.cli.diagnostics.audit.report import Finding, Report
from onecopy.stored_names import public

_LEAST_BYTES = 1 << 20
_FEW = 16  # Up to this many members of a list or dict are named one by one.
_LEAST_SAMPLE_ROWS = 64
_DEEPEST = 32  # Anything deeper is weighed as one, as befits a linked list.
_SHARE_ALL = "dataset = onecopy.share(dataset)"
_SHARE_SOURCE = "source = onecopy.share(source)  # before onecopy.cache(source, ...)"
_LIBRARIES = ("onecopy", "torch", "torchvision", "pycocotools")  # whose code is not the user's to edit


class _Place(NamedTuple):
    value: Any
    path: str = ""  # from the dataset
    line: str | None = None  # the line that shares it alone
    outer_line: str = _SHARE_ALL  # the line that shares it along with all around it
    depth: int = 0
    siblings: int = 1  # how many places have this path


@public
def audit(dataset: object) -> Report:
    """Report the attributes that will be copied per rank and per worker, with their sizes and a fix.

    It looks through `Subset`, `ConcatDataset` and nested objects. Sizes come from a sample of each
    attribute's rows. No sample is loaded, and no property is read.

    Args:
        dataset: Any dataset, or any other object that ranks build and workers read.

    Example:
        >>> [finding.fix for finding in onecopy.audit(train).findings]
        ['self.rows = onecopy.share(self.rows)  # in Photos.__init__']
    """
    scale = Scale()
    groups: dict[str, list[tuple[_Place, Footprint]]] = {}
    tables, aliased = _tables(dataset, scale)
    for place in tables:
        rows = max(footprint.SAMPLE_ROWS // place.siblings, _LEAST_SAMPLE_ROWS)
        groups.setdefault(place.path, []).append((place, scale.weigh(place.value, rows)))
    findings = [_finding(group, aliased) for group in groups.values()]
    findings = [finding for finding in findings if finding.nbytes >= _LEAST_BYTES]
    return Report(type(dataset).__name__, sorted(findings, key=lambda finding: -finding.nbytes))


def _tables(dataset: object, scale: Scale) -> tuple[list[_Place], set[int]]:
    """Return what holds data, each under its shortest path, and the ids of those with several paths."""
    tables: dict[int, _Place] = {}
    aliased = set()
    queue = deque([_Place(dataset)])
    while queue:
        place = queue.popleft()
        if id(place.value) in tables:
            aliased.add(id(place.value))
        elif (members := _members(place)) is None:
            tables[id(place.value)] = place
        elif scale.first_sight(place.value):
            queue.extend(members)
    return list(tables.values()), aliased


def _members(place: _Place) -> Iterator[_Place] | None:
    """Return the members of something that only holds other things, or None for a table of data."""
    value = place.value
    if place.depth >= _DEEPEST or is_a(value, _table_types()) or is_opaque(value):
        return None
    if not is_a(value, CONTAINERS):
        return _attributes(place)
    rows = footprint.sample(value, _FEW)
    few = footprint.length(value) <= _FEW
    if is_a(value, dict) and (few or all(_is_dataset(row) for _, row in rows)):
        return _items(place, list(dict.items(value)))
    if is_a(value, (list, tuple)) and rows and (any if few else all)(map(_is_dataset, rows)):
        return _items(place, list(enumerate(footprint.sample(value, footprint.length(value)))))
    return None


def _items(place: _Place, items: list[tuple[Any, Any]]) -> Iterator[_Place]:
    for key, value in items:
        named = len(items) <= _FEW and type(key) in (str, int)
        path = f"{place.path}[{reprlib.repr(key) if named else '*'}]"
        siblings = place.siblings * (1 if named else len(items))
        yield _Place(value, path, None, place.outer_line, place.depth + 1, siblings)


def _attributes(place: _Place) -> Iterator[_Place]:
    owner = type(place.value)
    for name, value in attributes(place.value).items():
        member = place._replace(value=value, depth=place.depth + 1)
        if is_a(place.value, library_type("onecopy.results.cached.dataset", "CachedDataset")):
            yield member._replace(line=None, outer_line=_SHARE_SOURCE)  # Its source's names read through.
        elif is_a(place.value, library_type("onecopy.datasets.images.rows", "EditableList")):
            yield member
        elif is_a(place.value, library_type("onecopy.datasets.images.base", "ImageDataset")):
            name = "samples" if name == "_current_rows" else name
            line = f"dataset.{name} = onecopy.share(rows)  # assign the new rows, with no edit in place"
            yield member._replace(path=_join(place.path, name), line=None, outer_line=line)
        else:
            is_users = package_of(owner) not in _LIBRARIES and _is_dataset(place.value)
            line = f"self.{name} = {_shared_form(value, f'self.{name}')}  # in {owner.__name__}.__init__"
            can_write = is_users and name.isidentifier() and not iskeyword(name)
            yield member._replace(path=_join(place.path, name), line=line if can_write else None)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _shared_form(value: object, name: str) -> str:
    """Return an expression that shares a value, by way of another kind where `share` leaves its own alone."""
    if is_a(value, (set, frozenset)):
        name = f"dict.fromkeys(sorted({name}, key=repr))"
    elif is_a(value, deque):
        name = f"list({name})"
    elif is_a(value, (bytes, bytearray, array.array)):
        name = f"np.asarray(memoryview({name}))"
    return f"onecopy.share({name})"


def _is_dataset(value: object) -> bool:
    if is_a(value, library_type("torch.utils.data", "Dataset")):
        return True
    has_rows = any("__getitem__" in vars(kind) for kind in type(value).__mro__)
    is_mapping = any("keys" in vars(kind) for kind in type(value).__mro__)  # A row, such as a BatchEncoding.
    return (
        has_rows
        and not is_mapping
        and not is_a(value, CONTAINERS + _table_types())
        and bool(attributes(value))
    )


def _table_types() -> tuple[type, ...]:
    return (
        *footprint.FLAT,
        np.ndarray,
        *library_type("torch", "Tensor"),
        *library_type("PIL.Image", "Image"),
        *library_type("pandas", "DataFrame", "Series", "Index"),
        *footprint.arrow_types(),
    )


def _finding(group: list[tuple[_Place, Footprint]], aliased: set[int]) -> Finding:
    place = max(group, key=lambda member: member[1].rank_bytes)[0]
    description = _describe(place.value)
    totals = (
        sum(size.rank_bytes for _, size in group),
        sum(size.fork_bytes for _, size in group),
        sum(size.spawn_bytes for _, size in group),
    )
    # An array's header beside its data is noise.
    rank, fork, spawn = (round(total) if total > max(totals) / 1000 else 0 for total in totals)
    return Finding(
        attribute=place.path or "self",
        description=description if len(group) == 1 else f"{len(group):,} times a {description}",
        rank_bytes=rank,
        fork_bytes=fork,
        spawn_bytes=spawn,
        fix=_fix(place, is_aliased=id(place.value) in aliased),
    )


def _fix(place: _Place, *, is_aliased: bool) -> str:
    if is_a(place.value, np.memmap):  # It may be larger than the RAM, so sharing it is no cure.
        return f"# {place.path}: keep the path, and open the file in __getitem__, once in each worker"
    if is_a(
        place.value, library_type("onecopy.sharing.containers.shared_frame", "SharedFrame", "SharedSeries")
    ):
        return f"# {place.path}: before sharing it, add every column, and give each a dtype other than object"
    # Sharing one name of two would leave the copy alive under the other.
    return place.outer_line if is_aliased or place.line is None else place.line


def _describe(value: Any) -> str:
    kind = type(value).__name__
    if is_a(value, dict):
        return f"{kind} of {footprint.length(value):,} items"
    if is_a(value, CONTAINERS):
        rows = {type(row).__name__ for row in footprint.sample(value, _FEW)}
        return f"{kind} of {footprint.length(value):,} {rows.pop() if len(rows) == 1 else 'rows'}"
    with suppress(Exception):
        if is_a(value, _table_types()):
            return f"{kind} of {' x '.join(f'{size:,}' for size in value.shape)}"
    return kind
