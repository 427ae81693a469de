"""Where code finds a value, such as `self.config["size"]`, so that the same place can be read again."""

from __future__ import annotations

import builtins
import importlib.util
import os
import sys
import threading
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

from onecopy.attributes import ATOMS, attributes, is_a, package_of
from onecopy.identity.bytecode import SUPER, TESTED, Call, Use, attribute_returned
from onecopy.identity.definitions import (
    class_of,
    counts_whole,
    definitions_of,
    is_torch_dataset,
    is_users,
    is_users_file,
    is_users_module,
)

ABSENT = ...  # the value of a name that is not there
LOOK_UPS = ("get", "__getitem__", "__contains__")  # the methods of a mapping that take one key

Path = tuple[str | Call, ...]
Read = Callable[[Any], Any]


class Place(NamedTuple):
    label: str
    value: Any
    # It takes the instance whose method is followed, and must not hold that. None gives the instance itself.
    read: Read | None
    slot: tuple[int, object]  # the id of what holds the value, and the value's name there
    attribute: str = ""  # what `read` takes from the instance, if it takes only attributes

    @classmethod
    def of_instance(cls, instance: object) -> Place:
        return cls("self", instance, None, (id(instance), None))

    @classmethod
    def fixed(cls, label: str, value: object) -> Place:
        return cls(label, value, lambda _: value, (id(value), None))

    @classmethod
    def of_item(cls, label: str, mapping: Mapping[str, object], name: str) -> Place:
        return cls(label, mapping.get(name, ABSENT), lambda _: mapping.get(name, ABSENT), (id(mapping), name))

    def attribute_at(self, name: str) -> Place:
        value, slot = getattr(self.value, name, ABSENT), (id(self.value), name)
        if self.read is None or self.attribute:
            dotted = f"{self.attribute}.{name}".lstrip(".")
            return Place(f"{self.label}.{name}", value, attrgetter(dotted), slot, dotted)
        return Place(f"{self.label}.{name}", value, self._then(attrgetter(name)), slot)

    def item_at(self, key: str | int) -> Place:
        get: Any = methodcaller("get", key, ABSENT) if type(key) is str else methodcaller("__getitem__", key)
        return Place(f"{self.label}[{key!r}]", get(self.value), self._then(get), (id(self.value), key))

    def derived(self, name: str, get: Read) -> Place:
        return Place(f"{self.label}.{name}", get(self.value), self._then(get), (id(self.value), name))

    def _then(self, get: Read) -> Read:
        first = self.read
        return get if first is None else lambda instance: get(first(instance))

    def descend(self, path: Path) -> tuple[Place, Path]:
        """Go along a path as far as it selects plain data. Return that place, and the rest of the path."""
        place = self
        while path and type(name := path[0]) is str and name not in (SUPER, TESTED):
            call = path[1] if path[1:] and name in LOOK_UPS else None
            key = call.first.text if type(call) is Call and call.first else None
            if key is not None and _has_plain_item(place.value, name, key):
                place, path = place.item_at(key), path[2:]
            elif _has_plain_attribute(place, name):
                place, path = place.attribute_at(name), path[1:]
            elif held := _attribute_behind(place.value, name):
                place, path = place.attribute_at(held), path[1:]
            else:
                break
        return place, path


def place_of(use: Use, function: types.FunctionType) -> Place | None:
    """Return where a function finds a global, a variable of its closure, or a module that it imports."""
    if use.scope == "global" and (use.name in function.__globals__ or not hasattr(builtins, use.name)):
        return Place.of_item(use.name, function.__globals__, use.name)
    if use.scope == "import":
        return imported(function, *use.name)
    if use.scope == "local" and use.name in function.__code__.co_freevars:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index(use.name)]
        return Place(use.name, _held_in(cell), partial(_held_in, cell), (id(cell), None))
    return None


def _held_in(cell: types.CellType, _: object = None) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # It has not been assigned yet.
        return ABSENT


def imported(function: types.FunctionType, name: str, names: tuple[str, ...], level: int) -> Place | None:
    """Import a module of the user's as the function would. A library is left for the function to import."""
    with suppress(Exception, SystemExit):  # The function will meet the error itself.
        package = name.partition(".")[0]
        if level or package == "os" or _is_users_package(package):
            return Place.fixed(name, __import__(name, function.__globals__, None, names, level))
    return None


def _is_users_package(name: str) -> bool:
    if name in sys.modules:
        return is_users_module(name)
    spec = importlib.util.find_spec(name)
    paths = [] if spec is None else [spec.origin] if spec.has_location else spec.submodule_search_locations
    return any(is_users_file(str(path)) for path in paths or ())


def _has_plain_item(holder: Any, method: str, key: str) -> bool:
    kind = type(holder)
    if package_of(kind) == "omegaconf":
        return is_a(holder, Mapping) and _is_steady(lambda: holder.get(key, ABSENT))
    if issubclass(kind, dict):
        is_dicts_own = getattr(kind, method) is getattr(dict, method) and kind.get is dict.get
        return is_dicts_own and (dict.__contains__(holder, key) or not hasattr(kind, "__missing__"))
    return kind is types.MappingProxyType


def _has_plain_attribute(place: Place, name: str) -> bool:
    """Tell whether an attribute is data, which can be read without running a property or binding a method."""
    holder, kind = place.value, class_of(place.value)
    if is_a(holder, types.ModuleType):
        is_open = (
            is_users_module(holder.__name__) or holder in (os, os.path) or (holder, name) == (sys, "argv")
        )
        return is_open and name in vars(holder)
    if package_of(kind) in ("multiprocessing", "ctypes"):
        return name == "value"  # How a trainer changes a setting of its workers.
    is_open = place.read is None or not counts_whole(kind) or is_namespace(holder) or is_dataset(holder)
    is_open = is_open or (is_users(holder) and name in attributes(holder))  # a function's
    if type(holder) in ATOMS or not is_open or name.startswith("__"):
        return False
    defined = definitions_of(kind, name)[:1]
    if holder is not kind and name in attributes(holder):
        return not any(is_a(each, property) for each in defined)
    if defined:
        return not hasattr(type(defined[0]), "__get__") or type(defined[0]).__name__ == "_tuplegetter"
    if hasattr(type(holder), "__getattr__"):
        may_ask = place.read is None or is_users(kind) or is_a(holder, Mapping)
        return may_ask and _is_steady(lambda: getattr(holder, name, ABSENT))
    return not hasattr(type(holder), name)  # It is absent, but may yet be assigned.


def _attribute_behind(holder: object, name: str) -> str | None:
    """Name the attribute that a property only hands out, once that is set."""
    found = next(iter(definitions_of(type(holder), name)), None)
    getter = found.fget if type(found) is property and not counts_whole(type(holder)) else None
    held = attribute_returned(getter.__code__) if type(getter) is types.FunctionType else None
    return held if held and attributes(holder).get(held) is not None else None


def is_namespace(holder: object) -> bool:
    return (
        package_of(class_of(holder)) in ("argparse", "types", "omegaconf") or type(holder) is threading.local
    )


def is_dataset(holder: object) -> bool:
    """Tell a dataset that is not ours. Any library's is looked into, since it holds what the user gave it."""
    return is_torch_dataset(type(holder)) and package_of(type(holder)) != "onecopy"


def _is_steady(read: Callable[[], object]) -> bool:
    """Tell whether a look-up gives something that is held, and not something made for the occasion."""
    with suppress(Exception):
        first, second = read(), read()
        return first is second or (type(first) in ATOMS and first == second)
    return False
