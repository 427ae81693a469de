"""Looking inside other people's objects, and copying them with some of what they hold replaced.

Nothing here runs an object's own code: no property, `__getattr__`, `__iter__` or constructor.
"""

from __future__ import annotations

import copy
import logging
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_HEAP_TYPE = 1 << 9
_BASES = (object, list, tuple, dict, defaultdict, OrderedDict, types.SimpleNamespace)
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Each of these leads to the whole program, and not to an object's own data.
_DEAD_ENDS = (type, types.ModuleType, types.FunctionType, types.FrameType, logging.Filterer)


def is_a(value: object, kinds: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, which would ask a proxy for its `__class__`."""
    return issubclass(type(value), kinds)


def library_types(module: str, *names: str) -> tuple[type, ...]:
    """Return classes of a library, or none if it is not imported: then nothing is an instance."""
    found = getattr(sys.modules.get(module), "__dict__", {})
    return tuple(found[name] for name in names if isinstance(found.get(name), type))


def frame_types() -> tuple[type, ...]:
    return library_types("pandas", "DataFrame", "Series")


def package_of(definition: object) -> str:
    """Name the top-level package that defines a class or function, such as "torchvision"."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def attributes(value: object) -> dict[str, Any]:
    """Return an object's own attributes by name, whether they lie in its `__dict__` or in slots."""
    found = {name: item for name, item in list(instance_dict(value).items()) if type(name) is str}
    return found | {slot.__name__: item for slot, item in _slots_of(value)}


def instance_dict(value: object) -> dict[Any, Any]:
    """Return an object's own `__dict__`, not a copy of it, or an empty dict if it has none."""
    for kind in type(value).__mro__:
        descriptor: Any = vars(kind).get("__dict__")
        if is_a(descriptor, _DESCRIPTORS):
            with suppress(AttributeError, TypeError):
                found: dict[Any, Any] = descriptor.__get__(value)
                return found if is_a(found, dict) else {}  # A proxy for a class gives a read-only view.
    return {}


def members(value: Any, *, max_items: int | None = None) -> Iterator[tuple[str, Any]]:
    """Yield what an object holds, each with the text that selects it, such as `.samples` or `[0]`.

    These are its attributes, a bound method's object, a partial's function and arguments, and those items
    of a list, tuple or dict that are no plain numbers or text. With more than `max_items`, it has no items.
    """
    if is_a(value, _DEAD_ENDS):
        return
    if type(value) is types.MethodType:
        yield ".__self__", value.__self__
        return
    if is_a(value, partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    base: Any = next((kind for kind in (list, tuple, dict) if is_a(value, kind)), None)
    if base and (max_items is None or base.__len__(value) <= max_items):
        items = list(dict.items(value)) if base is dict else enumerate(base.__iter__(value))
        yield from ((f"[{key!r}]", item) for key, item in items if type(item) not in ATOMS)
    yield from ((f".{name}", item) for name, item in attributes(value).items())


def walk(
    root: object, *, enter: Callable[[Any], bool] = lambda _: True, max_items: int | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield an object and all that it holds at any depth, each with its path, such as `.steps[0].size`.

    The nearest come first. An object that is reached twice comes once, but plain numbers and text come
    under each name. The members of a value for which `enter` is false are left out.
    """
    seen: dict[int, object] = {}  # Holds each object, so that no id is used twice.
    pending = deque([("", root)])
    while pending:
        path, value = pending.popleft()
        if type(value) in ATOMS:
            yield path, value
        elif id(value) not in seen:
            seen[id(value)] = value
            yield path, value
            if enter(value):
                pending += ((path + step, item) for step, item in members(value, max_items=max_items))


def holds_only_attributes(value: object) -> bool:
    """Tell an object of a plain Python class, which has no state beside its attributes."""
    return type(value).__new__ is object.__new__ and bool(type(value).__flags__ & _HEAP_TYPE)


def can_copy(value: object) -> bool:
    """Tell whether `members` are all that an object holds, so that `copy_with` can replace them."""
    return type(value) in (types.MethodType, partial) or _base_of(value) is not None


def copy_with(value: T, convert: Callable[[Any], Any], note: Callable[[Any], Any] = lambda twin: twin) -> T:
    """Copy an object, converting each thing that it holds. Unless `can_copy`, it is returned as it is.

    `note` gets the copy as soon as it exists, which lets `convert` handle cycles.
    """
    original: Any = value
    base: Any = _base_of(value)
    twin: T
    if type(value) is types.MethodType:
        twin = note(types.MethodType(original.__func__, convert(original.__self__)))
    elif type(value) is partial:
        twin = note(partial(convert(original.func), *convert(original.args), **convert(original.keywords)))
    elif base is None:
        twin = note(value)
    else:
        # Not through the class's own constructor or pickle, which may reopen files or drop attributes.
        if base is tuple:
            twin = note(tuple.__new__(type(original), map(convert, original)))
        else:
            try:
                twin = note(base.__new__(type(value)))
            except TypeError:  # A class written in C, with state of its own.
                twin = note(copy.copy(value))
        _fill(twin, value, base, convert)
    return twin


def adopt_state(blank: object, source: object) -> None:
    """Give an instance that has not been initialized all that another of its class holds."""

    def redirect(item: object) -> Any:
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
    instance_dict(twin).update({name: convert(item) for name, item in instance_dict(value).items()})
    for slot, item in _slots_of(value):
        slot.__set__(twin, convert(item))


def _base_of(value: object) -> type | None:
    """Return the built-in class under an object's own, or None if that hides state from us."""
    base = next(kind for kind in type(value).__mro__ if not kind.__flags__ & _HEAP_TYPE or kind in _BASES)
    return base if base in _BASES and not is_a(value, _DEAD_ENDS) else None


def _slots_of(value: object) -> Iterator[tuple[Any, Any]]:
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind) or kind is defaultdict:
            for slot in list(vars(kind).values()):
                if type(slot) is types.MemberDescriptorType:
                    with suppress(AttributeError):  # Never assigned.
                        yield slot, slot.__get__(value)
