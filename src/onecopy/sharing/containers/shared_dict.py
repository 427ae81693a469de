"""A read-only dict in shared memory: a list of keys, a list of values, and an index of the keys."""

from __future__ import annotations

import copy
import reprlib
from collections import Counter, defaultdict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, Reversible, ValuesView
from functools import partial
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any, NamedTuple

from onecopy.errors import UnsupportedError
from onecopy.memory.stores.blob import Blob, BlobWriter, Shared
from onecopy.sharing.containers.pickled_rows import decode_row, encode_row
from onecopy.sharing.containers.positions import Positions, write_positions
from onecopy.sharing.containers.read_only import refusal
from onecopy.sharing.containers.regions import Numbers
from onecopy.sharing.containers.shared_list import SharedList, write_rows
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
class SharedDict(Shared, Mapping[Any, Any]):
    """A dict that every process on the machine reads from one copy. Made by `share`.

    It is read-only, keeps its order, and each value that you read is a fresh copy. A copy or a pickle of it
    is an ordinary dict. One made from a defaultdict gives the default for a missing key, and stores nothing.

    Example:
        >>> boxes = onecopy.share({"cat.jpg": [[0, 0, 8, 8]], "dog.jpg": []})
        >>> boxes["cat.jpg"], "bird.jpg" in boxes
        ([[0, 0, 8, 8]], False)
    """

    def __init__(self, blob: Blob, layout: DictLayout, parts: dict[int, Any] | None = None) -> None:
        if not isinstance(blob, Blob):
            raise UnsupportedError("a SharedDict is not constructed directly. Call onecopy.share(items).")
        self._blob = blob
        self._layout = layout = DictLayout(*layout)
        self._keys = SharedList(blob, layout.keys)
        self._values = SharedList(blob, layout.values, parts)
        self._find = Positions(self._keys, blob, (layout.region, layout.buckets, layout.rows)).find

    @property
    def nbytes(self) -> int:
        """The shared memory that the items and their index take."""
        return self._keys.nbytes + self._values.nbytes + self._layout.region[1]

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._keys)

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
        return copy.copy(self)  # type: ignore[arg-type]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping):
            return NotImplemented
        return len(other) == len(self) and all(
            key in other and other[key] == value for key, value in self.items()
        )

    def __or__(self, other: object) -> dict[Any, Any]:
        return dict([*self.items(), *other.items()]) if isinstance(other, Mapping) else NotImplemented

    def __ror__(self, other: object) -> dict[Any, Any]:
        return dict([*other.items(), *self.items()]) if isinstance(other, Mapping) else NotImplemented

    def __repr__(self) -> str:
        shown = [f"{reprlib.repr(key)}: {reprlib.repr(value)}" for key, value in islice(self.items(), 3)]
        return f"<SharedDict of {len(self):,} items: {{{', '.join(shown + ['...'] * (len(self) > 3))}}}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._layout.missing:
            return dict, (), None, None, iter(self.items())
        default = decode_row(self._layout.missing)
        return defaultdict, (partial(copy.deepcopy, default),), None, None, iter(self.items())

    def _fingerprint_(self) -> object:
        return "shared dict", self._keys, self._values, self._layout.missing

    update = pop = popitem = clear = setdefault = move_to_end = refusal("dict", "dict(items)")
    __setitem__ = __delitem__ = __ior__ = update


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
        return iter(_values_of(self._mapping))

    def __reversed__(self) -> Iterator[Any]:
        return reversed(_values_of(self._mapping))


@pickled_by_stored_name
class _Items(ItemsView[Any, Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping, _values_of(self._mapping))

    def __reversed__(self) -> Iterator[tuple[Any, Any]]:
        return zip(reversed(self._mapping), reversed(_values_of(self._mapping)))

    def __contains__(self, item: Any) -> bool:
        return item[0] in self._mapping and super().__contains__(item)


def _values_of(mapping: SharedDict | dict[Any, Any]) -> Reversible[Any]:
    """A view that comes from a pickle has a plain dict."""
    return mapping._values if isinstance(mapping, SharedDict) else mapping.values()


ForkingPickler.register(
    SharedDict, lambda items: (SharedDict, (items._blob, items._layout, items._values._parts))
)
