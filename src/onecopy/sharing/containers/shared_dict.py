"""A dict in shared memory: a list of keys, a list of values, and an index of the keys."""

from __future__ import annotations

import copy
import reprlib
from collections import Counter, defaultdict
from collections.abc import Hashable, ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from functools import partial
from itertools import chain, islice
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from onecopy.identity.snapshots import is_constant
from onecopy.memory.stores.blob import Blob, BlobWriter
from onecopy.sharing.containers.callers import wants_copy
from onecopy.sharing.containers.loans import Loans
from onecopy.sharing.containers.look_alikes import BUILT_INS, LookAlike
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.containers.positions import Positions, write_positions
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.regions import Numbers
from onecopy.sharing.containers.shared_list import Editing, SharedList, write_rows
from onecopy.stored_names import pickled_by_stored_name, public


class DictLayout(NamedTuple):
    keys: Any  # a list's layout
    values: Any
    region: tuple[int, int]  # the start and size of the index
    buckets: Numbers  # where each starts in `rows`
    rows: Numbers
    missing: bytes  # what a defaultdict gives for a missing key, or nothing


def write_items(writer: BlobWriter, source: Mapping[Any, Any], values: Iterable[object]) -> DictLayout:
    """Write the keys of `source`, with `values` for its values."""
    keys, stored = tuple(write_rows(writer, source)), tuple(write_rows(writer, values))
    return DictLayout(keys, stored, *write_positions(writer, source), _missing(source))


def _missing(source: Mapping[Any, Any]) -> bytes:
    if isinstance(source, SharedDict):
        return source._layout.missing
    factory = int if isinstance(source, Counter) else getattr(source, "default_factory", None)
    # Not a bound method, such as a counter's `__next__`: calling that would change the original.
    return encode_row(factory(), 0) if isinstance(factory, type | FunctionType | partial) else b""


@public
class SharedDict(LookAlike, Mapping[Any, Any]):
    """A dict that every process on the machine reads from one copy. Made by `share`.

    It passes `isinstance(items, dict)` and keeps its order. Keys cannot be set or removed, and values can be
    edited as a `SharedList`'s rows can. One made from a defaultdict gives the default for a missing key, and
    gains the key if that default is edited. A copy or a pickle of it is an ordinary dict.

    Example:
        >>> boxes = onecopy.share({"cat.jpg": [[0, 0, 8, 8]], "dog.jpg": []})
        >>> boxes["cat.jpg"], "bird.jpg" in boxes
        ([[0, 0, 8, 8]], False)
    """

    _origin = "dict"

    def __init__(
        self,
        blob: Blob,
        layout: DictLayout,
        parts: dict[int, Any] | None = None,
        editing: Editing | None = None,
        origin: str = "dict",
    ) -> None:
        self._blob = blob
        self._layout = layout = DictLayout(*layout)
        self._keys = SharedList(blob, layout.keys)
        self._values = SharedList(blob, layout.values, parts, editing=editing)
        self._find = Positions(self._keys, blob, (layout.region, layout.buckets, layout.rows)).find
        self._origin = origin
        self._defaults = Loans()  # those given for missing keys. The edited ones follow the stored items.
        self.default_factory = partial(decode_row, layout.missing) if layout.missing else None

    @property
    def nbytes(self) -> int:
        """The shared memory that the items and their index take."""
        return self._keys.nbytes + self._values.nbytes + self._layout.region[1]

    def __len__(self) -> int:
        return len(self._keys) + self._defaults.count_edits()

    def __iter__(self) -> Iterator[Any]:
        return chain(self._keys._rows(), self._defaults.edits())

    def __reversed__(self) -> Iterator[Any]:
        return chain(reversed(self._defaults.edits()), reversed(self._keys))

    def __getitem__(self, key: object) -> Any:
        if (row := self._find(key)) >= 0:
            return self._values[row]
        if self._layout.missing:
            return decode_row(self._layout.missing)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self._find(key) >= 0

    def get(self, key: object, default: object = None) -> Any:
        row = self._find(key)
        return default if row < 0 else self._values[row]

    def keys(self) -> KeysView[Any]:
        return _Keys(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def copy(self) -> dict[Any, Any]:
        kind, arguments = self._maker()
        private: dict[Any, Any] = kind(*arguments)
        private.update(self.items())
        return private

    fromkeys = dict.fromkeys

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return len(other) == len(self) and all(
            key in other and other[key] == value for key, value in self._items()
        )

    def __or__(self, other: object) -> dict[Any, Any]:
        return dict([*self.items(), *other.items()]) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: object) -> dict[Any, Any]:
        return dict([*other.items(), *self.items()]) if isinstance(other, Mapping) else NotImplemented

    def __repr__(self) -> str:
        shown = [f"{reprlib.repr(key)}: {reprlib.repr(value)}" for key, value in islice(self._items(), 3)]
        return f"<SharedDict of {len(self):,} items: {{{', '.join(shown + ['...'] * (len(self) > 3))}}}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return *self._maker(), None, None, self._items()

    def _can_change_(self) -> bool:
        return self._values._can_change_()

    def _count_edits_(self) -> int:
        return self._defaults.count_edits(quickly=True) + self._values._count_edits_()

    def _edits_(self) -> dict[Any, Any]:
        return self._defaults.edits() or self._values._edits_()

    def _fingerprint_(self) -> object:
        return "shared dict", self._keys, self._values, self._layout.missing, *self._defaults.edits().items()

    def _maker(self) -> tuple[Any, tuple[Any, ...]]:
        if self._layout.missing:
            return defaultdict, (partial(copy.deepcopy, decode_row(self._layout.missing)),)
        return BUILT_INS[self._origin], ()

    def _items(self) -> Iterator[tuple[Any, Any]]:
        """Iterate without lending, for code that only looks."""
        return chain(zip(self._keys._rows(), self._values._rows()), self._defaults.edits().items())

    update = pop = popitem = clear = setdefault = move_to_end = refusal("dict", "dict(items)")
    __setitem__ = __delitem__ = __ior__ = update


@public
class SharedDefaults(SharedDict):
    """One whose default, such as a list, can be edited."""

    __qualname__ = "SharedDict"  # Keys know any shared dict by this name. No pickle names this class.

    def __getitem__(self, key: Hashable) -> Any:
        if (row := self._find(key)) >= 0:
            return self._values[row]
        return self._defaults.hand_out(key, decode_row(self._layout.missing), as_copy=wants_copy())

    def __contains__(self, key: Hashable) -> bool:
        return self._find(key) >= 0 or self._defaults.is_edited(key)

    def get(self, key: Hashable, default: object = None) -> Any:
        return self[key] if self._defaults.is_edited(key) else super().get(key, default)

    def _can_change_(self) -> bool:
        return True


def open_dict(blob: Blob, layout: Any, *arguments: Any) -> SharedDict:
    missing = DictLayout(*layout).missing
    kind = SharedDefaults if missing and not is_constant(decode_row(missing)) else SharedDict
    return kind(blob, layout, *arguments)


@pickled_by_stored_name
class _Keys(KeysView[Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._mapping)


@pickled_by_stored_name
class _Values(ValuesView[Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[Any]:
        return _values_of(self._mapping)

    def __reversed__(self) -> Iterator[Any]:
        return map(self._mapping.__getitem__, reversed(self._mapping))


@pickled_by_stored_name
class _Items(ItemsView[Any, Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, _values_of(self._mapping))

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return ((key, self._mapping[key]) for key in reversed(self._mapping))

    def __contains__(self, item: Any) -> bool:
        return item[0] in self._mapping and super().__contains__(item)


def _values_of(mapping: SharedDict | dict[Any, Any]) -> Iterator[Any]:
    if not isinstance(mapping, SharedDict):  # A view that comes from a pickle has a plain dict.
        return iter(mapping.values())
    return chain(iter(mapping._values), map(mapping.__getitem__, mapping._defaults.edits()))


def _send(items: SharedDict) -> tuple[Any, ...]:
    arguments = items._blob, items._layout, items._values._parts, items._values._editing, items._origin
    return open_dict, arguments, {"_defaults": items._defaults}


ForkingPickler.register(SharedDict, _send)
ForkingPickler.register(SharedDefaults, _send)
