"""Looking inside the objects that hold data, and copying them with some of what they hold replaced."""

from __future__ import annotations

import copy
import logging
import sys
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

_HEAP_TYPE = 1 << 9
_BASES = (object, list, tuple, dict, defaultdict, OrderedDict, types.SimpleNamespace)
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


def held_by(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, each with the text that selects it, such as `.samples` or `[0]`."""
    if type(value) is types.MethodType:
        yield ".__self__", value.__self__
    elif type(value) is partial:
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif base := _base_of(value):
        if base in (list, tuple) or issubclass(base, dict):
            items = dict.items(value) if issubclass(base, dict) else enumerate(value)
            yield from ((f"[{key!r}]", item) for key, item in items if type(item) not in _ATOMS)
        yield from ((f".{name}", item) for name, item in _dict_of(value).items())
        yield from ((f".{slot.__name__}", item) for slot, item in _slots_of(value))


def copy_holder(value: Any, convert: Callable[[Any], Any], note: Callable[[Any], Any]) -> Any:
    """Copy an object, converting what it holds. `note` gets the copy as soon as it exists."""
    if type(value) is types.MethodType:
        return note(types.MethodType(value.__func__, convert(value.__self__)))
    if type(value) is partial:
        return note(partial(convert(value.func), *convert(value.args), **convert(value.keywords)))
    base: Any = _base_of(value)
    if base is None:
        return note(value)
    # Not through the class's own constructor or pickle, which may reopen files or drop attributes.
    if base is tuple:
        twin = note(tuple.__new__(type(value), map(convert, value)))
    else:
        try:
            twin = note(base.__new__(type(value)))
        except TypeError:  # A class written in C, with state of its own.
            twin = note(copy.copy(value))
    _fill(twin, value, base, convert)
    return twin


def adopt_state(blank: Any, source: Any) -> None:
    """Give an instance that has not been initialized all that another of its class holds."""

    def redirect(item: Any) -> Any:
        if type(item) is types.MethodType and item.__self__ is source:
            return types.MethodType(item.__func__, blank)
        return blank if item is source else item

    _fill(blank, source, _base_of(source) or object, redirect)


def _fill(twin: Any, value: Any, base: Any, convert: Callable[[Any], Any]) -> None:
    if base is list:
        list.extend(twin, map(convert, value))
    elif issubclass(base, dict):
        for key, item in base.items(value):
            base.__setitem__(twin, key, convert(item))
    _dict_of(twin).update({name: convert(item) for name, item in _dict_of(value).items()})
    for slot, item in _slots_of(value):
        slot.__set__(twin, convert(item))


def _base_of(value: object) -> type | None:
    """Return the built-in under an object's class, or None if what the object holds is not its data."""
    classes = type(value).__mro__
    base = next(kind for kind in classes if not kind.__flags__ & _HEAP_TYPE or kind in _BASES)
    # A network's tensors must stay writable, and the insides of the others are not ours to rearrange.
    torch = sys.modules.get("torch")
    if isinstance(value, logging.Filterer) or (torch and isinstance(value, torch.nn.Module)):
        return None
    if any(
        str(kind.__module__).startswith(("onecopy.", "pandas", "scipy.", "unittest.")) for kind in classes
    ):
        return None
    return base if base in _BASES else None


def _dict_of(value: object) -> dict[str, Any]:
    with suppress(AttributeError):
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
        return attributes
    return {}


def _slots_of(value: object) -> Iterator[tuple[Any, Any]]:
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind) or kind is defaultdict:
            for slot in vars(kind).values():
                if isinstance(slot, types.MemberDescriptorType):
                    with suppress(AttributeError):  # Never assigned.
                        yield slot, slot.__get__(value)
