"""What one use of a variable comes to: the place that it reads, and the code that it runs."""

from __future__ import annotations

import importlib
import inspect
import io
import multiprocessing.queues
import multiprocessing.sharedctypes
import os
import queue
import re
import sys
import types
from collections import deque
from typing import Any

from onecopy.attributes import ATOMS, is_a, package_of
from onecopy.identity.bytecode import SUPER, Call, Use, variable_uses
from onecopy.identity.definitions import (
    class_of,
    counts_whole,
    definitions_of,
    innermost,
    is_code,
    is_library_definition,
    is_users,
    is_well_known,
    wrapped_by,
)
from onecopy.identity.places import LOOK_UPS, Path, Place, imported, is_dataset, is_namespace, place_of
from onecopy.system.open_files import file_behind
from onecopy.system.patches import unhooked

# Methods of the standard library's types that tell their caller nothing about the object.
_ONLY_WRITES: dict[Any, tuple[str, ...]] = {
    (list, deque): ("append", "appendleft", "extend", "insert", "clear"),
    (set, dict): ("add", "update", "discard", "clear"),
    io.IOBase: ("write", "writelines", "flush"),
    (queue.Queue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue): ("put", "put_nowait"),
    multiprocessing.sharedctypes.SynchronizedBase: ("get_lock",),
}
_MOST_DATASETS = 64  # in a list, for each to be looked into
_ENTRANCES = (os.environ, os.getenv, os.path.expandvars)  # to the environment's variables


class Frame:
    """A function whose code is followed, with one of its parameters and what that is given."""

    def __init__(
        self, function: types.FunctionType, parameter: str = "", argument: Place | None = None
    ) -> None:
        self.function, self.parameter, self.argument = function, parameter, argument

    def is_bound(self, use: Use) -> bool:
        return use[:2] == ("local", self.parameter)

    def place_used(self, use: Use) -> tuple[Place, Path] | None:
        start = self.argument if self.is_bound(use) else place_of(use, self.function)
        return start and start.descend(use.path)

    def text_passed(self, path: Path) -> str | None:
        """Return the first argument of the first call on a path, if that is a text that can be looked up."""
        argument = next((step.first for step in path if type(step) is Call), None)
        if argument is None:
            return None
        found = self.place_used(argument)
        text = argument.text or (found[0].value if found and not found[1] else None)
        return text if type(text) is str else None

    def variables_read(self, entrance: object, path: Path) -> list[Place]:
        """Return the environment's variables that a use of `entrance` names. If it names none, return all."""
        if not any(entrance is each for each in _ENTRANCES):
            return []
        is_look_up = entrance is not os.environ or (path and path[0] in (*LOOK_UPS, "setdefault"))
        if (text := self.text_passed(path)) is None or not is_look_up:
            return [Place.fixed("os", os.environ).derived("environ", lambda held: repr(sorted(held.items())))]
        names = re.findall(r"\$\{?(\w+)", text) if entrance is os.path.expandvars else [text]
        return [Place.of_item(f"os.environ[{name!r}]", os.environ, name) for name in names]

    def module_imported(self, place: Place, rest: Path) -> Place | None:
        """Return the module of the user's that a call of `importlib.import_module` names."""
        callee = getattr(importlib, str(rest[0]), None) if rest and place.value is importlib else place.value
        name = self.text_passed(rest) if callee is importlib.import_module else None
        return imported(self.function, name, ("__name__",), 0) if name else None

    def finds_by_name(self, use: Use) -> bool:
        """Tell a look-up of globals by text. `eval` is one if it gets a setting, and not a table's cell."""
        if use[:2] == ("global", "eval"):
            return self.text_passed(use.path) is not None
        return use.scope == "global" and (use.name == "globals" or use.path[:1] == ("modules",))

    def receiver_of(self, use: Use, argument: Place) -> Frame | None:
        """Return the call that an object is passed to, if that code is followed."""
        found = use.receiver and self.place_used(use.receiver[0])
        if not use.receiver or not found or type(argument.value) in ATOMS or is_code(argument.value):
            return None
        (place, rest), position, skipped = found, use.receiver[1], 0
        callee = place.value
        if rest:
            methods = methods_run(place, str(rest[0]), rest) if len(rest) == 1 else []
            callee = methods[0] if methods else None
            skipped = is_a(callee, classmethod) or not (is_a(callee, staticmethod) or is_a(place.value, type))
            callee = callee.__func__ if isinstance(callee, classmethod | staticmethod) else callee
        if type(callee) is not types.FunctionType or not is_users(callee) or wrapped_by(callee) is not None:
            return None
        parameters = inspect.getargs(callee.__code__).args
        by_position = dict(enumerate(parameters[skipped : callee.__code__.co_argcount]))
        name = position if isinstance(position, str) else by_position.get(position, "")
        return Frame(callee, name, argument) if name in parameters else None


def seed_read(value: object, path: Path) -> Place | None:
    """Return the place of torch's seed, if a use asks for it. Each worker and epoch has another."""
    torch = sys.modules.get("torch")
    if torch and (value is torch.initial_seed or (value is torch and "initial_seed" in path[:2])):
        return Place.fixed("torch", torch).derived("initial_seed()", lambda held: held.initial_seed())
    return None


def goes_inside(use: Use, decorator: types.FunctionType) -> bool:
    """Tell whether an argument goes to the wrapped function. With `*args` beside it, it has no receiver."""
    found = use.receiver and Frame(decorator).place_used(use.receiver[0])
    return not use.receiver or bool(found and unhooked(found[0].value) is wrapped_by(decorator))


def looks_into_varargs(decorator: types.FunctionType) -> bool:
    own = "local", inspect.getargs(decorator.__code__).varargs
    uses = variable_uses(decorator.__code__)
    return is_users(decorator) and any(use[:2] == own and (use.path or use.receiver) for use in uses)


def is_always_true(value: Any) -> bool:
    """Tell settings of which a test for truth or for None reads nothing."""
    if hasattr(type(value), "__len__"):
        return is_namespace(value) and len(value) > 0
    return not hasattr(type(value), "__bool__") and (is_namespace(value) or is_users(type(value)))


def may_bear_on(use: Use, function: types.FunctionType) -> bool:
    """Tell whether a variable may bear on a function's result. A library's private ones are its caches."""
    if use[:2] == ("local", "__class__"):
        return False
    if use.scope == "local" or is_users(function):
        return True
    return use.scope == "global" and not is_well_known(function) and not use.name.startswith("_")


def is_foreign(value: object, reader: types.FunctionType) -> bool:
    """Tell a library's class, or a function of another library than that which reads it."""
    if not is_library_definition(value):
        return False
    return is_a(value, type) or package_of(unhooked(value)) != package_of(reader)


def only_writes(value: object, method: object) -> bool:
    kind = type(value)
    is_standard = any(method in names and issubclass(kind, kinds) for kinds, names in _ONLY_WRITES.items())
    return is_standard and not is_users(getattr(kind, str(method), None))


def methods_run(place: Place, name: str, path: Path) -> list[object]:
    """Return the code that a use of an object runs, if reading that shows which of its attributes matter."""
    holder, kind = place.value, class_of(place.value)
    found = (
        definitions_of(kind, str(path[1])) if name == SUPER and path[1:] else definitions_of(kind, name)[:1]
    )
    functions = list(map(innermost, found))
    if not all(is_a(each, types.FunctionType) for each in functions):
        return []
    if place.read is None or is_dataset(holder) or all(map(is_users, functions)):
        return found
    is_handle = not is_users(kind) and file_behind(holder)
    return [] if is_handle or counts_whole(kind) or any(map(is_well_known, functions)) else found


def is_list_of_datasets(value: Any) -> bool:
    return type(value) in (list, tuple) and 0 < len(value) <= _MOST_DATASETS and all(map(is_dataset, value))
