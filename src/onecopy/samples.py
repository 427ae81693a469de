"""Samples: their plain values, their first element, and the tuples, lists and dicts that hold them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from onecopy.errors import UnsupportedError

PENDING = "_onecopy_pending"  # the attribute of a PIL image that has not been decoded yet
SCALARS = frozenset({type(None), bool, int, float, str})
Path = tuple[Any, ...]  # the keys and positions that lead to a part of a sample


class Source(Protocol):
    """A map-style dataset of the user's."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def check_callable(argument: str, value: object) -> Any:
    if value is not None and not callable(value):
        raise UnsupportedError(f"{argument} is a {type(value).__name__}. Pass a callable, such as a Compose.")
    return value


def replace_first(sample: Any, first: object) -> Any:
    """Return a tuple, named tuple or list with another first element."""
    if type(sample) is tuple:
        return (first, *sample[1:])
    items = [first, *sample[1:]]
    return sample._make(items) if hasattr(sample, "_make") else type(sample)(items)


def items_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the keys and items of a tuple, list or dict, and None for anything else."""
    if issubclass(type(value), dict):
        return value.items()  # type: ignore[no-any-return]
    return enumerate(value) if issubclass(type(value), (tuple, list)) else None


def leaves_of(value: object) -> Iterator[Any]:
    """Yield all that is no tuple, list or dict."""
    if (items := items_of(value)) is None:
        yield value
    else:
        for _, item in items:
            yield from leaves_of(item)


def map_leaves(value: object, function: Callable[[Any], Any]) -> Any:
    """Rebuild tuples, lists and dicts around what `function` makes of the rest. Scalars stay as they are."""
    if (items := items_of(value)) is None:
        return function(value)
    return _with_items(
        value, {key: map_leaves(item, function) for key, item in items if type(item) not in SCALARS}
    )


def replace_at(value: Any, path: Path, item: object) -> Any:
    """Return a value with another item at the end of a path. Only the containers on the way are copied."""
    return _with_items(value, {path[0]: replace_at(value[path[0]], path[1:], item)}) if path else item


def _with_items(container: Any, changes: dict[Any, Any]) -> Any:
    twin = list(container) if isinstance(container, tuple) else copy.copy(container)
    for key, item in changes.items():
        twin[key] = item
    if not isinstance(container, tuple):
        return twin
    return container._make(twin) if hasattr(container, "_make") else type(container)(twin)
