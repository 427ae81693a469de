"""Reaching every tensor of a batch, in all containers that `default_collate` returns or `DataLoader` pins."""

from __future__ import annotations

import array
import copy
import dataclasses
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from onecopy.attributes import ATOMS, attributes
from onecopy.system.torch_internals import tree_map

_WITHOUT_TENSORS = (str, bytes, bytearray, memoryview, range, array.array, UserString, torch.Size, type)


class OnDevice:
    """Stands in a batch for `function(*parts)`, which is computed once the parts are on the device."""

    def __init__(self, function: Callable[..., torch.Tensor], *parts: torch.Tensor) -> None:
        self.function = function
        self.parts = parts

    def on_host(self) -> torch.Tensor:
        return self.function(*self.parts)


def map_tensors(batch: object, function: Callable[[Any], Any], *, compute: bool = False) -> Any:
    """Apply a function to all that has a `to`. With `compute`, each `OnDevice` then becomes its value.

    A container of the user's is copied only if something in it has changed.
    """
    changes = 0

    def within(value: object) -> Any:
        if type(value) is torch.Tensor:  # These two spare the usual batch most of the time.
            return visit(value)
        if type(value) is list:
            return list(map(within, value))
        return tree_map(visit, value, is_leaf=_is_whole)  # It knows the containers registered with torch.

    def visit(leaf: Any) -> Any:
        nonlocal changes
        if type(leaf) in ATOMS or isinstance(leaf, _WITHOUT_TENSORS):
            return leaf
        if _moves_itself(leaf):
            moved = function(leaf)
            if moved is None or moved is leaf:  # Some custom batches move in place.
                return leaf
            changes += 1
            return moved
        if isinstance(leaf, OnDevice):
            changes += 1
            parts = within(leaf.parts)
            return leaf.function(*parts) if compute else OnDevice(leaf.function, *parts)
        before = changes
        items = {key: within(item) for key, item in _items(leaf).items()}
        return leaf if changes == before else _with_items(leaf, items)

    return within(batch)


def _is_whole(value: object) -> bool:
    return type(value) is torch.Size or _moves_itself(value)  # torch would turn a Size into a tuple.


def _moves_itself(value: object) -> bool:
    """Tensors do, and so do a PackedSequence, a TensorDict and many custom batches.

    A mutable mapping that leaves its pinning to the loader, as a tokenizer's does, is entered instead, so
    that its tensors are copied ahead of time.
    """
    kind = type(value)
    if not callable(getattr(kind, "to", None)):
        return False
    return hasattr(kind, "pin_memory") or not isinstance(value, MutableMapping)


def _items(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, Sequence):
        return dict(enumerate(value))
    # `pin_memory` is how a class tells DataLoader that it is a batch. Other objects may lead anywhere.
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace)
    return attributes(value) if is_record or hasattr(type(value), "pin_memory") else {}


def _with_items(container: Any, items: dict[Any, Any]) -> Any:
    """Rebuild a container around other items. As in `default_collate`, a plain one is the last resort."""
    if not isinstance(container, Mapping | Sequence):
        twin = copy.copy(container)
        for name, item in items.items():
            object.__setattr__(twin, name, item)
        return twin
    if isinstance(container, MutableMapping | MutableSequence):
        with suppress(TypeError):  # A copy keeps the attributes that a constructor would not be given.
            twin = copy.copy(container)
            for key, item in items.items():
                twin[key] = item
            return twin
    plain = items if isinstance(container, Mapping) else list(items.values())
    with suppress(TypeError):
        return type(container)(*plain) if hasattr(container, "_fields") else type(container)(plain)  # type: ignore[call-arg]
    return plain
