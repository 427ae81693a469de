"""Finding the parts of a value that are worth sharing, and the objects through which they are reached."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, MappingView
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.attributes import can_copy, is_a, library_types, members
from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import is_shared
from onecopy.sharing.backing import Backings
from onecopy.sharing.containers.aliases import Aliases
from onecopy.sharing.containers.pickled_rows import MAX_DEPTH
from onecopy.sharing.containers.shared_buffers import find
from onecopy.sharing.kinds import (
    LARGE_ITEMS,
    estimate_bytes,
    holds_buffers,
    holds_overlapping_views,
    is_dataset,
    is_large,
    is_settled,
    kind_of,
    rows_of,
)
from onecopy.sharing.parts import Part
from onecopy.sharing.rebinding import captured_by

# A row is copied at each read. That will not do for the columns in {"paths": [...], "labels": array}.
_MOST_COLUMNS = 64
_LONG_ITEMS = 10_000  # Nor for a row this long, in any short list or dict.
# The insides of their objects are not ours to rearrange.
_CLOSED_MODULES = ("onecopy.", "pandas.", "scipy.", "unittest.", "datasets.table.", "datasets.info.")


def held_by(value: object) -> Iterator[tuple[str, Any]]:
    """Yield those members of an object that `share` may replace. A network's tensors must stay writable."""
    is_closed = any(f"{kind.__module__}.".startswith(_CLOSED_MODULES) for kind in type(value).__mro__)
    if can_copy(value) and not is_closed and not is_a(value, library_types("torch.nn", "Module")):
        yield from members(value)


class PartFinder:
    """With `whole`, values that are shared already, or mapped from a file, count as parts too."""

    def __init__(self, root: object, *, whole: bool) -> None:
        self.root = dict(root) if isinstance(root, np.lib.npyio.NpzFile) else root
        self.parts: dict[int, Part] = {}
        self._whole = whole
        self._backings = Backings()
        self._seen: dict[int, Any] = {}  # Holds each object, so that no id is used twice.
        self._holders: defaultdict[int, list[int]] = defaultdict(list)
        if kind := _kind_at_top(self.root):
            self._add(self.root, kind, type(root).__name__, 0)
        else:
            self._visit(self.root, type(root).__name__, 0)

    def link_rows(self) -> None:
        """Note the rows that several parts have in common. Do so before any is written."""
        tables = {
            node: rows_of(part.value, part.kind)
            for node, part in self.parts.items()
            if part.kind in ("list", "dict") and is_a(part.value, (list, tuple, dict))
        }
        aliases = Aliases(tables)  # type: ignore[arg-type]
        for node in tables:
            self.parts[node].links = aliases.links(node)

    def holders(self) -> set[int]:
        """Return the ids of the objects from which a part or the root is reached, through closures too."""
        copied = self._lead_to([*self.parts, id(self.root)])
        pending = [value for node, value in self._seen.items() if node not in self.parts]
        for value in pending:
            for item in captured_by(value, copied):
                self._holders[id(item)].append(id(value))
                if id(item) not in self._seen:
                    self._seen[id(item)] = item
                    pending.append(item)
        return self._lead_to(list(copied))

    def _lead_to(self, pending: list[int]) -> set[int]:
        found = set()
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += self._holders[node]
        return found

    def _visit(self, value: Any, name: str, depth: int) -> None:
        if id(value) in self._seen:
            return
        _check_depth(name, depth)
        self._seen[id(value)] = value
        kind = kind_of(value)
        if kind and not self._whole and holds_overlapping_views(value, kind):
            return
        if kind and (is_shared(value) or is_large(value, kind)):
            self._add(value, kind, name, depth, with_mapped=False)
            return
        for selector, item in held_by(value):
            self._holders[id(item)].append(id(value))
            self._visit(item, name + selector, depth + 1)

    def _add(self, value: Any, kind: str, name: str, depth: int, *, with_mapped: bool = True) -> None:
        """Memory that is mapped from a file may be larger than the RAM, so it moves only `with_mapped`."""
        if id(value) in self.parts:
            return
        _check_depth(name, depth)
        self._seen[id(value)] = value
        part = Part(value, kind, name)
        if kind == "buffers" and not part.moved:
            return
        if not self._whole:
            part.moved = [buffer for buffer in part.moved if self._moves(buffer, with_mapped)]
            stays = kind == "buffers" or is_settled(value) or (type(value) is np.memmap and not with_mapped)
            if stays and not part.moved:
                return
        self.parts[id(value)] = part
        if kind not in ("list", "dict") or isinstance(value, Iterator) or len(value) >= LARGE_ITEMS:
            return
        is_wanted = is_large if kind == "dict" and len(value) <= _MOST_COLUMNS else _is_long
        for position, (key, row) in enumerate(zip(value, rows_of(value, kind))):
            if _holds(row, is_wanted, {}, depth):
                part.inner[position] = row
                row_name = f"{name}[{key if kind == 'dict' else position!r}]"
                if row_kind := _kind_at_top(row):
                    self._add(row, row_kind, row_name, depth + 1)
                else:
                    self._visit(row, row_name, depth + 1)

    def _moves(self, buffer: NDArray[Any], with_mapped: bool) -> bool:
        if not buffer.flags.c_contiguous:
            return True
        backing = self._backings.at(buffer.ctypes.data)
        return with_mapped if backing == "mapped" else backing == "heap" or find(buffer) is None


def _kind_at_top(value: Any) -> str | None:
    """What is asked for by name is shared however small, unless it is a tuple of several things."""
    if (kind := kind_of(value)) == "buffers":  # SciPy has one that is a dict.
        return kind
    if is_a(value, (list, dict)) and len(value):
        first = next(iter(value.values() if is_a(value, dict) else value))
        # A subclass, such as a DatasetDict, keeps its methods. A short one shares such rows by themselves.
        if (kind is None and is_dataset(first)) or (len(value) >= LARGE_ITEMS and holds_buffers(first)):
            return None
    if isinstance(value, dict):
        return "dict"
    if isinstance(value, list | Iterator | MappingView | range):
        return "list"
    return None if type(value) is tuple and not is_large(value, "list") else kind


def _holds(value: object, is_wanted: Callable[[Any, str], bool], seen: dict[int, Any], depth: int) -> bool:
    if id(value) in seen or depth > MAX_DEPTH:
        return False
    seen[id(value)] = value
    if (kind := kind_of(value)) and (is_shared(value) or is_large(value, kind)):
        return is_shared(value) or is_wanted(value, kind)
    return any(_holds(item, is_wanted, seen, depth + 1) for _, item in held_by(value))


def _is_long(value: Any, kind: str) -> bool:
    if kind in ("array", "tensor"):  # In a row it would be stored with every repeat.
        return bool(estimate_bytes(value, kind) < value.nbytes)
    return kind == "buffers" or len(value) >= _LONG_ITEMS


def _check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise UnsupportedError(
            f"cannot share {name[:80]}...: it is nested more than {MAX_DEPTH} deep.",
            remedy="Share its large lists and arrays one by one.",
        )
