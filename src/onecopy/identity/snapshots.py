"""Noticing, within microseconds, that a value has been edited in place.

Small lists, dicts, sets, arrays and objects are compared in full with copies. Large tables are compared in
their length and a few rows, and offer the row that an argument selects, which is the one that a call reads.
"""

from __future__ import annotations

import array
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import ModuleType
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from onecopy.attributes import ATOMS, attributes, frame_types, instance_dict, is_a, walk
from onecopy.memory.codec import is_plain_tensor
from onecopy.memory.stores.blob import is_shared
from onecopy.system.patches import unhooked

_CONSTANTS = (PurePath, np.generic, np.dtype, Enum, range, frozenset, type, ModuleType)
_ITEMS_COMPARED = 2048  # Each takes about 2 ns,
_ITEMS_PER_OBJECT = 24  # and one that could itself be edited takes as long as this many.
_MOST_OBJECTS = 32  # in one container. With more it is a table of records.
_MOST_SETTINGS = {list: 4, tuple: 4, set: 4, dict: 32}  # A longer container is a table too.
_BYTES_COMPARED = 16 << 10
_MOST_TABLES = 8
_SPOT_ROWS = 4
_LABELS_AT_ONCE = 1 << 16
_VALUES = operator.attrgetter("values")

Row = Callable[[Any], object]  # It raises for an argument that selects no row.


class Snapshot:
    """A value's state at one moment. It looks inside the objects for which `enter` is true."""

    def __init__(self, value: object, enter: Callable[[object], bool]) -> None:
        self.is_complete = True  # whether every edit would be noticed
        self.holds_objects = False  # other than built-in containers, arrays and frames
        self.rows: list[Row] = []  # one for each table
        self.texts: list[str] = []  # those that lie in no table
        self._containers: list[Any] = []
        self._copies: list[Any] = []
        self._readers: list[Callable[[], object]] = []
        self._budget = _ITEMS_COMPARED
        self._enter = enter
        for _, item in walk(value, enter=self._visit, max_items=_ITEMS_COMPARED):
            self._note_text(item)
        self._readings = [read() for read in self._readers]

    def __bool__(self) -> bool:
        """Tell whether there is anything to compare."""
        return bool(self._copies or self._readers)

    def is_intact(self) -> bool:
        try:
            return self._copies == self._containers and (
                not self._readers or self._readings == [read() for read in self._readers]
            )
        except Exception:  # An array has taken a number's place, or a table has lost rows.
            return False

    def has_only_grown(self) -> bool:
        """Tell whether all edits are new keys, or values in the place of None, as a cache makes them."""
        try:
            grown = all(map(_has_only_grown, self._copies, self._containers))
            return grown and all(
                read() == before or (type(before) is _Length and read() > before)  # type: ignore[operator]
                for read, before in zip(self._readers, self._readings)
            )
        except Exception:
            return False

    def _visit(self, value: Any) -> bool:
        """Take note of one value, and tell whether to go on to what it holds."""
        if type(value) is not tuple and is_constant(value):
            return False
        if is_shared(value) and value._can_change_():
            self._readers.append(value._count_edits_)
            self.is_complete = False
        if self._budget < 0 or not (is_shared(value) or self._enter(value)):
            self.is_complete = False
        elif is_shared(value) and is_a(value, (Sequence, Mapping)):
            self._add_table(value.get if is_a(value, Mapping) else value.__getitem__)
        elif is_a(value, np.ndarray):
            self._visit_array(value)
        elif (torch := sys.modules.get("torch")) and is_a(value, torch.Tensor):
            self._visit_tensor(value)
        elif is_a(value, frame_types()):
            self._visit_frame(value)
        else:
            base = next((kind for kind in _MOST_SETTINGS if is_a(value, kind)), None)
            if type(value) is not base:
                self._visit_object(value)
            return base is None or self._visit_container(value, base)
        return False

    def _visit_object(self, value: Any) -> None:
        self.holds_objects = True
        fields = instance_dict(value := unhooked(value))
        self._watch(fields, dict)
        slots = attributes(value).keys() - fields.keys()
        self._readers += [partial(_identity_of, value, name) for name in slots]
        if is_a(value, (deque, bytearray, array.array)):
            self._readers.append(lambda: len(value))
            self.is_complete = False

    def _visit_container(self, value: Any, base: Any) -> bool:
        length, items = base.__len__(value), dict.values(value) if base is dict else value
        if length <= _MOST_SETTINGS[base]:
            for item in items:
                self._note_text(item)
        elif base is not set:
            self._add_table(partial(dict.get if base is dict else base.__getitem__, value))
        objects = sum(not is_constant(item) for item in items) if length <= self._budget else length
        if objects <= _MOST_OBJECTS:
            if base is not tuple:
                self._watch(value, base)
            return bool(objects) or length <= _MOST_SETTINGS[base] or type(value) is not base
        self.is_complete = False
        self.holds_objects |= any(map(_is_object, islice(items, 1)))
        self._readers.append(lambda: (int if base is list else _Length)(base.__len__(value)))
        if base is list:
            spots = operator.itemgetter(*_spot_rows(length))
            held = spots(value)  # So that no id is used again.
            self._readers.append(lambda: held and list(map(id, spots(value))))
        return False

    def _watch(self, container: Any, base: object) -> None:
        if base is dict:
            copy: Any = {key: _pinned(item) for key, item in list(dict.items(container))}
        else:
            copy = set(container) if base is set else list(map(_pinned, container))
        self._containers.append(container)
        self._copies.append(copy)
        objects = sum(type(item) is _Same for item in (copy.values() if base is dict else copy))
        self._budget -= len(copy) + _ITEMS_PER_OBJECT * objects

    def _visit_array(self, values: Any) -> None:
        holds_text = values.dtype.kind in "OSUT"
        if is_a(values, np.memmap) and values.filename:  # Reading it would touch the storage.
            self.texts.append(str(values.filename))
            return
        is_small = values.nbytes <= _BYTES_COMPARED and not values.dtype.hasobject
        if values.ndim and (holds_text or not (is_small or is_shared(values))):
            self._add_table(partial(_array_row, values))
        if is_small:
            self._readers.append(values.tobytes)
        elif values.size and not is_shared(values):
            self.is_complete = False
            if values.flags.c_contiguous and not holds_text:
                self._readers.append(
                    values.reshape(-1)[:: max((values.size - 1) // (_SPOT_ROWS - 1), 1)].tobytes
                )
                return
            spots = np.array(_spot_rows(values.size), np.intp)
            self._readers.append(
                lambda: values.flat[spots].tolist() if holds_text else values.flat[spots].tobytes()
            )

    def _visit_tensor(self, tensor: Any) -> None:
        from onecopy.system.torch_internals import write_count

        if not is_shared(tensor):
            self._readers.append(partial(write_count, tensor))
            if tensor.layout == sys.modules["torch"].strided:  # A sparse one has no pointer.
                self._readers.append(tensor.data_ptr)
            if is_plain_tensor(data := tensor.detach()):
                with suppress(TypeError, RuntimeError):  # NumPy lacks its type.
                    self._visit_array(data.numpy())  # Torch does not count writes through `.data` or NumPy.

    def _visit_frame(self, frame: Any) -> None:
        # The public `iloc` takes tens of microseconds, so this reads the arrays behind the columns.
        def layout() -> list[object]:
            return [*map(_VALUES, frame._mgr.blocks), *frame._mgr.axes]

        held = layout()
        self._readers.append(lambda: held and list(map(id, layout())))
        row, labels = partial(_frame_row, held[: -frame.ndim]), frame.index
        self._add_table(row)
        if not _are_positions(labels):  # Then `loc` picks other rows.
            self._add_table(lambda label: row(_position_of(label, labels)))
        self.is_complete = False

    def _add_table(self, row: Row) -> None:
        if len(self.rows) < _MOST_TABLES:
            self.rows.append(row)

    def _note_text(self, value: object) -> None:
        if is_a(value, (str, PurePath)):
            self.texts.append(str(value))


class _Same:
    """Equals one object alone, whatever that object would say."""

    __slots__ = ("_value",)

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return (other._value if type(other) is _Same else other) is self._value


class _Length(int):
    """That of a dict or set."""


def is_constant(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _MOST_OBJECTS and all(map(is_constant, value))
    return type(value) in ATOMS or is_a(value, _CONSTANTS)


def _is_object(value: object) -> bool:
    return not (is_constant(value) or is_a(value, (*_MOST_SETTINGS, np.ndarray)))


def _pinned(value: object) -> object:
    is_empty = type(value) in (dict, OrderedDict, list, set) and not value  # A module of torch's has a dozen.
    return value if is_empty or is_constant(value) else _Same(value)


def _identity_of(holder: object, name: str) -> object:
    return _Same(getattr(holder, name, None))


def _has_only_grown(copy: Any, container: Any) -> bool:
    if type(copy) is set:
        return bool(copy <= container)
    pairs: Iterator[tuple[object, object]]
    if type(copy) is dict:
        pairs = ((before, dict.get(container, key)) for key, before in copy.items())
    else:
        pairs = zip(copy, container, strict=True)
    return all(before is None or [before] == [now] for before, now in pairs)


def _spot_rows(length: int) -> list[int]:
    return [(length - 1) * step // (_SPOT_ROWS - 1) for step in range(_SPOT_ROWS)]


def _array_row(values: Any, index: int) -> object:
    row = values[operator.index(index)]
    if values.dtype.kind in "OSUT":
        return row.tolist() if isinstance(row, np.ndarray | np.generic) else row
    return xxh3_64_intdigest(row.tobytes() if row.nbytes <= _BYTES_COMPARED else row.flat[:1024].tobytes())


def _are_positions(labels: Any) -> bool:
    """Tell an index that counts from 0. It is read in pieces, since a comparison converts all its labels."""
    pandas, starts = sys.modules["pandas"], range(0, len(labels), _LABELS_AT_ONCE)
    positions = pandas.RangeIndex(len(labels))
    if isinstance(labels, pandas.MultiIndex | pandas.RangeIndex):
        return labels.nlevels == 1 and bool(labels.equals(positions))
    return all(
        labels[at : at + _LABELS_AT_ONCE].equals(positions[at : at + _LABELS_AT_ONCE]) for at in starts
    )


def _position_of(label: object, labels: Any) -> Any:
    # To look for a number among text, pandas would make a hash table of all that text.
    first = labels.levels[0] if labels.nlevels > 1 else labels
    if isinstance(label, int | np.integer) and isinstance(first.dtype, sys.modules["pandas"].StringDtype):
        raise KeyError(label)
    return labels.get_loc(label)


def _frame_row(blocks: Sequence[Any], index: int) -> object:
    index = operator.index(index)
    return [block[:, index].tolist() if block.ndim == 2 else block[index] for block in blocks]
