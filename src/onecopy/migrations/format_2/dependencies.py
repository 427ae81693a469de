"""The code and the values behind a key of `memoize` in format 2."""

from __future__ import annotations

import inspect
import io
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from onecopy.attributes import attributes, instance_dict, is_a, package_of
from onecopy.identity.contents import Contents
from onecopy.identity.definitions import class_of, is_code, is_users_module, wrapped_by
from onecopy.identity.dependencies import UNBOUND
from onecopy.identity.draws.generators import is_generator_type
from onecopy.identity.hashing import Hasher, UnstableValueError, fingerprint, qualified_name
from onecopy.identity.places import ABSENT, Place, Read
from onecopy.identity.values import WatchedValue
from onecopy.migrations.format_2.bytecode import variable_uses
from onecopy.migrations.format_2.code import reached_code
from onecopy.results.memoized.memoize import Memoized
from onecopy.system.open_files import file_behind
from onecopy.system.patches import unhooked

# Their globals are registries that fill as a program runs, and their objects count as a whole.
_KNOWN_PACKAGES = sys.stdlib_module_names | {
    "PIL",
    "cv2",
    "numpy",
    "onecopy",
    "pandas",
    "torch",
    "torchvision",
}
_ONLY_WRITES = {"write": object, "flush": object, "get_lock": object, "append": (list, deque), "add": set}

Chain = tuple[str, ...]


class Dependencies:
    """Finds the values that a function reads. Those of `earlier` that are intact are not hashed again."""

    assigned = appended = ()  # No call is made under an old key.

    def __init__(
        self,
        function: Callable[..., object],
        instance: object = UNBOUND,
        earlier: Iterable[WatchedValue] = (),
    ) -> None:
        self.values: list[WatchedValue] = []
        self.constants: list[str] = []  # the text in the user's code
        self.functions: list[types.FunctionType] = []
        self._code: list[object] = []
        self._instance = instance
        self._earlier = {(value.label, id(value.value)): value for value in earlier}
        self._seen: dict[tuple[int, int], object] = {}
        self._add_callable(function, instance)
        self.digest = fingerprint([self._code, [(value.label, value.digest) for value in self.values]])
        self.texts = list(
            dict.fromkeys([*(text for each in self.values for text in each.texts), *self.constants])
        )
        del self._instance, self._seen  # The instance must be free to go.

    def _add_callable(self, function: Any, instance: object = UNBOUND) -> None:
        function = unhooked(function)
        if (id(function), id(instance)) in self._seen:
            return
        self._seen[id(function), id(instance)] = function, instance
        if is_a(function, Memoized):
            self._code.append(_key_of(function))
            self._add_callable(function.__wrapped__, instance)
        elif isinstance(function, types.MethodType):
            self._add_callable(function.__func__, function.__self__)
        elif isinstance(function, partial):
            for name in ("func", "args", "keywords"):
                self._add_chain("partial", function, (name,))
        elif isinstance(function, types.FunctionType) or wrapped_by(function) is not None:
            self._add_function(function, instance)
        elif isinstance(function, type):
            self._add_class(function)
        elif isinstance(function, types.BuiltinFunctionType):
            self._code.append((qualified_name(function), function.__doc__))
            if hasattr(type(function.__self__), function.__name__):  # a method, such as `table.get`
                self._add_chain("its object", function, ("__self__",))
        elif _has_plain_method(function, "__call__"):
            self._add_callable(type(function).__call__, function)
        else:
            self._add_chain("its object", types.SimpleNamespace(itself=function), ("itself",))

    def _add_function(self, function: object, instance: object) -> None:
        kind = None if instance is UNBOUND else class_of(instance)
        reached = reached_code(kind, function)
        self._code.append(kind and qualified_name(kind))
        for each in reached.functions:
            if (id(each), 0) not in self._seen:
                self._seen[id(each), 0] = each
                self.functions.append(each)
                self._add_variables(each)
        everything = _data_names(instance) if reached.passes_self else []
        for chain in sorted(reached.reads.union((name,) for name in everything)):
            self._add_attribute(instance, chain)

    def _add_variables(self, function: types.FunctionType) -> None:
        code, is_users = function.__code__, is_users_module(function.__module__)
        self._code.append((qualified_name(function), code))
        self.constants += _texts_in(code) if is_users else ()
        if package_of(function) in _KNOWN_PACKAGES and not code.co_freevars:
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._add_chain(f"{function.__name__}.{name}", function, (name,))
        scope, cells = _Scope(), dict(zip(code.co_freevars, function.__closure__ or ()))
        scope.__dict__ = function.__globals__
        for is_global, (name, *rest), is_write in variable_uses(code):
            if is_write or name == "__class__":
                continue
            if not is_global and name in cells:
                self._add_chain(name, cells[name], ("cell_contents", *rest))
            elif is_global and name in function.__globals__ and _counts(function, name):
                self._add_chain(name, scope, (name, *rest))

    def _add_attribute(self, instance: object, chain: Chain) -> None:
        name, kind = chain[0], class_of(instance)
        definition = inspect.getattr_static(kind, name, ABSENT)
        is_method = isinstance(definition, types.FunctionType) or wrapped_by(definition) is not None
        if not is_method or (name in instance_dict(instance) and instance is not kind):
            self._add_chain(f"self.{name}", instance, chain)
            return
        # Its code has been followed, and a property must not run here. But either may be replaced.
        if is_a(definition, Memoized):
            self._code.append(_key_of(definition))
        if hasattr(instance, "__dict__") and instance is not kind:
            read = self._reader(instance, lambda holder: holder.__dict__.get(name, ABSENT))
            self._watch(f"self.{name}", read, ABSENT)
        if getattr(kind, name) is definition:
            self._watch(f"{kind.__name__}.{name}", self._reader(kind, attrgetter(name)), definition)

    def _add_class(self, kind: type) -> None:
        self._code.append(qualified_name(kind))
        if is_users_module(kind.__module__):
            self._code.append(_class_digest(kind))
            for name in _data_names(kind):
                self._add_chain(f"{kind.__name__}.{name}", kind, (name,))

    def _add_chain(self, label: str, root: object, chain: Chain) -> None:
        """Follow attributes for as long as they are plain data, and add the value at the end."""
        try:
            value, depth = getattr(root, chain[0], ABSENT), 1
        except ValueError:  # A closure's variable that has not been assigned yet.
            return
        while depth < len(chain) and _is_plain_attribute(value, chain[depth]):
            value, depth = getattr(value, chain[depth]), depth + 1
        method = chain[depth] if depth < len(chain) else ""
        if isinstance(value, types.ModuleType):
            self._code.append((label, value.__name__))
            return
        if is_a(value, _ONLY_WRITES.get(method, ())):  # type: ignore[arg-type]
            return
        label = ".".join((label, *chain[1:depth]))
        read = self._reader(root, attrgetter(".".join(chain[:depth])))
        if is_code(value):
            self._watch(label, read, value)
            if isinstance(root, _Scope) and _is_library_definition(value):
                self._code.append(qualified_name(value))  # Following it would walk through a whole library.
            else:
                self._add_callable(value)
        elif _has_plain_method(value, method):
            self._watch(label, read, value)
            self._add_callable(getattr(type(value), method), value)
        else:
            self._watch(label, read, value, is_data=True)
            if is_users_module(type(value).__module__):
                self._code.append(_class_digest(type(value)))

    def _watch(self, label: str, read: Read, value: object, *, is_data: bool = False) -> None:
        watched = self._earlier.pop((label, id(value)), None)
        place = Place(label, value, read, (0, None))
        self.values.append(watched or WatchedValue(place, _contents_of if is_data else None))

    def _reader(self, root: object, read: Read) -> Read:
        return read if root is self._instance else lambda _: read(root)


class _ValueHasher(Hasher):
    def __init__(self) -> None:
        super().__init__(strict=False)
        self.found = Contents()

    def canonical(self, value: object) -> object:
        if is_generator_type(type(value)):
            return "generator"
        if is_a(value, Iterator) and not is_a(value, io.IOBase):
            return qualified_name(type(value))
        if is_a(value, np.lib.npyio.NpzFile):
            return self.unpicklable(value, TypeError())
        if package_of(type(value)) == "albumentations" and "params" in (held := attributes(value)):
            return type(value), held | {"params": None}
        return super().canonical(value)

    def unpicklable(self, value: object, cause: Exception) -> object:
        if path := file_behind(value):
            self.found.files.append(path)
            return qualified_name(type(value)), path, str(getattr(value, "name", ""))
        return qualified_name(type(value))


def _contents_of(value: object, by_key: bool) -> Contents:
    hasher = _ValueHasher()
    with suppress(UnstableValueError):
        hasher.found.digest = hasher.digest(value)
    return hasher.found


def _key_of(function: Memoized[Any]) -> str:
    return function._cache.options.identity(function.__wrapped__, Dependencies).key


class _Scope:
    """A module's globals, as attributes."""


def _counts(function: types.FunctionType, name: str) -> bool:
    """Tell whether a global may bear on a function's result. A library's private ones are its own caches."""
    if is_users_module(function.__module__):
        return True
    return package_of(function) not in _KNOWN_PACKAGES and not name.startswith("_")


def _is_plain_attribute(holder: object, name: str) -> bool:
    if isinstance(holder, types.ModuleType):
        return is_users_module(holder.__name__) and name in vars(holder)
    if package_of(type(holder)) in ("multiprocessing", "ctypes"):
        return name == "value"  # How a trainer changes a setting of its workers.
    if package_of(class_of(holder)) in _KNOWN_PACKAGES - {"argparse", "types"}:
        return False
    if name in attributes(holder) and not isinstance(holder, type):
        return True
    found = inspect.getattr_static(holder, name, ABSENT)
    return found is not ABSENT and not hasattr(type(found), "__get__")


def _has_plain_method(holder: object, name: str) -> bool:
    """Tell whether following a method shows which of an object's attributes matter."""
    kind = type(holder)
    method = unhooked(inspect.getattr_static(kind, name, None))
    if not isinstance(method, types.FunctionType) or package_of(method) in _KNOWN_PACKAGES:
        return False
    if is_users_module(kind.__module__):
        return True
    return not reached_code(kind, method).passes_self and file_behind(holder) is None


def _data_names(holder: object) -> list[str]:
    """Name an object's attributes, and the data in those of its classes that are the user's."""
    kinds = [kind for kind in class_of(holder).__mro__ if is_users_module(kind.__module__)]
    of_classes = {
        name
        for kind in kinds
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__")
    }
    return sorted(of_classes if isinstance(holder, type) else of_classes.union(attributes(holder)))


def _class_digest(kind: type) -> str:
    users = [each for each in kind.__mro__ if is_users_module(each.__module__)]
    return reached_code(kind, *(name for each in users for name in vars(each))).digest()


def _texts_in(code: types.CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _texts_in(constant)
        elif isinstance(constant, str) and constant.strip("./"):
            yield constant


def _is_library_definition(value: object) -> bool:
    value = unhooked(value)
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    is_named = home is not None and unhooked(vars(home).get(getattr(value, "__name__", ""))) is value
    return is_named and not is_users_module(value.__module__)
