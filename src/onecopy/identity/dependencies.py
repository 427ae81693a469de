"""All that a call's result depends on besides its arguments: code, and the values that this code reads.

1. Only what the code reads counts. `self.config.size` is followed to the number, so `config.rank` is not.
2. Code is followed into methods, properties, decorators and the user's helpers, and with it go the objects
   that it passes to them.
3. A value that is used in any other way counts whole, with all the user's code that it holds.
4. Nothing is decided by what the user has called something.
"""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property, partial, partialmethod
from typing import Any

from onecopy.attributes import attributes, holds_only_attributes, instance_dict, is_a
from onecopy.identity import uses
from onecopy.identity.bytecode import SUPER, TESTED, Call, Use, variable_uses
from onecopy.identity.contents import InstancesOf, contents_of
from onecopy.identity.definitions import (
    class_of,
    home_of,
    is_code,
    is_users,
    is_users_module,
    is_well_known,
    layers_of,
    users_members,
)
from onecopy.identity.hashing import fingerprint, qualified_name
from onecopy.identity.library_objects import is_output
from onecopy.identity.places import ABSENT, LOOK_UPS, Path, Place
from onecopy.identity.uses import Frame
from onecopy.identity.values import Inspect, WatchedValue
from onecopy.samples import leaves_of
from onecopy.system.patches import unhooked

UNBOUND: Any = types.SimpleNamespace()  # in place of the instance, for a function that is no method


class Dependencies:
    """Finds the code and the values behind a call. It calls none of that code, but imports its modules."""

    def __init__(
        self,
        function: object,
        instance: object = UNBOUND,
        *,
        values: Mapping[str, object] | None = None,
        calling: Mapping[str, object] | None = None,
        skipping: Collection[str] = (),
        earlier: Iterable[WatchedValue] = (),
        inspect_value: Inspect = contents_of,
    ) -> None:
        """`function` is a callable, or the name of a method of `instance`.

        Args:
            values: Count too, each as a whole, by their labels.
            calling: Count as far as a call of each reads them, by their labels.
            skipping: Attributes of `instance` whose calls do not count, since the caller puts others there.
            earlier: Values that are known to be intact, and so are not hashed again.
        """
        self.values: list[WatchedValue] = []
        self.constants: list[str] = []  # the text in the user's code
        self.functions: list[types.FunctionType] = []
        self.assigned: list[Place] = []  # what the code may assign, or assign an item of
        self.appended: list[Place] = []  # what it adds to without reading
        self._code: list[object] = []
        self._self, self._skipping = Place.of_instance(instance), skipping
        self._earlier = {(each.slot, id(each.value), each.by_key): each for each in earlier if each.is_data}
        self._seen: dict[object, tuple[int, object]] = {}  # It holds the objects, so that no id recurs.
        self._pending: deque[Callable[[], None]] = deque()  # Not by recursion, which deep code would exhaust.
        self._data: deque[tuple[Place, bool, bool]] = deque()  # each with `is_librarys` and `by_key`
        self._searched: list[dict[str, object]] = []  # the globals in which code finds things by their names
        if isinstance(function, str):
            self._use(self._self, (function,))
        else:
            self._add_code(function, None if instance is UNBOUND else self._self)
        for label, value in (values or {}).items():
            self._use(self._self if value is instance else Place.fixed(label, value), ())
        for label, value in (calling or {}).items():
            self._use(Place.fixed(label, value), (Call(None),))
        self._finish(inspect_value)
        self.code_digest = fingerprint(self._code)
        self.digest = fingerprint([self.code_digest, [(each.label, each.digest) for each in self.values]])
        del self._self, self._seen, self._earlier  # The instance must be free to go.

    @property
    def texts(self) -> list[str]:
        """The text, outside of tables, that may name a file."""
        return list(dict.fromkeys([*(text for each in self.values for text in each.texts), *self.constants]))

    def _finish(self, inspect_value: Inspect) -> None:
        """Follow all code that is known, and then hash a value, which may hold more."""
        while self._pending or self._data or self._add_named_globals():
            if self._pending:
                self._pending.popleft()()
            if self._pending or not self._data:
                continue
            place, is_librarys, by_key = self._data.popleft()
            earlier = self._earlier.pop((place.slot, id(place.value), by_key), None)
            watched = earlier or WatchedValue(place, inspect_value, by_key)
            watched.label, watched.read, watched.is_librarys = place.label, place.read, is_librarys
            self.values.append(watched)
            for code in watched.contents.code:
                self._add_code(code)
        assigned = {place.slot for place in self.assigned}
        for watched in self.values:
            watched.is_assigned = watched.slot in assigned

    def _add_named_globals(self) -> bool:
        """Add each global that a known text names, as in `globals()[self.kind]`. Tell whether any is new."""
        named = [(scope, text) for scope in self._searched for text in self.texts if text in scope]
        new = [(scope, text) for scope, text in named if self._is_new(scope, about=text)]
        for scope, text in new:
            self._use(Place.of_item(text, scope, text), ())
        return bool(new)

    def _is_new(self, *objects: object, about: object = None) -> bool:
        """Tell whether some objects are met for the first time. Which ones are met again counts too."""
        count = len(self._seen)
        number, _ = self._seen.setdefault((*map(id, objects), about), (count, objects))
        self._code.append(number)
        return number == count

    def _add_code(self, code: Any, owner: Place | None = None) -> None:
        """Add what calling something runs. `owner` is the object whose method it is."""
        code = unhooked(code)
        if type(code) is InstancesOf:
            if self._is_new(code.kind, about=InstancesOf):
                self._add_class(code.kind, without=("__init__", "__new__", "__post_init__"))
        elif not self._is_new(code, owner and owner.value):
            return
        elif is_a(code, type):
            self._add_class(code)
        elif is_a(code, types.MethodType):
            is_own = code.__self__ is self._self.value
            self._add_code(code.__func__, self._self if is_own else Place.fixed("its object", code.__self__))
        elif is_a(code, types.BuiltinFunctionType):
            self._code.append((qualified_name(code), code.__doc__))
            if hasattr(type(code.__self__), code.__name__):  # a method, such as `table.get`
                self._use(Place.fixed("its object", code.__self__), (code.__name__,))
        elif is_code(code):
            self._add_layers(list(layers_of(code)), owner)
        else:
            self._use(Place.fixed("its object", code), (Call(None),))

    def _add_layers(self, layers: list[Any], owner: Place | None) -> None:
        """Add a function, or a decorator and then what it wraps."""
        outer = layers[0]
        self._code.append(owner and qualified_name(class_of(owner.value)))
        if is_a(outer, types.FunctionType):
            first = outer.__code__.co_varnames[: min(outer.__code__.co_argcount, 1)]
            frame = Frame(outer, first[0], owner) if owner and first else Frame(outer)
            self._pending.append(partial(self._add_function, frame, is_decorator=len(layers) > 1))
            if owner and not first and (len(layers) == 1 or uses.looks_into_varargs(outer)):
                self._add_whole(owner)  # It comes in `*args`.
        elif is_a(outer, (partial, partialmethod)):
            self._add_whole(Place.fixed("its arguments", (outer.args, outer.keywords)))
        elif hasattr(type(outer), "_options_"):  # such as `version`, in what `memoize` and `once` return
            self._code.append(outer._options_())
        elif is_users(type(outer)):
            self._add_whole(Place.fixed("its decorator", attributes(outer)))
            self._add_code(InstancesOf(type(outer)))
        if len(layers) > 1:
            self._add_code(layers[1], None if is_a(outer, staticmethod) else owner)

    def _add_class(self, kind: type, without: Collection[str] = ()) -> None:
        self._code.append(qualified_name(kind))
        if is_users(type(kind)):
            self._add_code(type(kind))
        if is_users(kind) and (fields := vars(kind).get("__pydantic_fields__")):  # It has their defaults.
            defaults = [(field.default, field.default_factory) for field in fields.values()]
            self._add_whole(Place.fixed("its fields", defaults))
        for base, name in users_members(kind):
            if name not in without:
                self._code.append(name)
                place = Place.of_item(f"{base.__name__}.{name}", vars(base), name)
                self._use(place._replace(slot=(id(base), name)), ())

    def _add_function(self, frame: Frame, *, is_decorator: bool = False) -> None:
        """Add a function's own variables once, and what it does with each object that it is given.

        A decorator may pass that object to the function inside it, which is followed too.
        """
        function = frame.function
        if home_of(function).partition(".")[0] == "onecopy":
            if frame.argument and not is_decorator:
                self._add_whole(frame.argument)
            return
        is_first = self._is_new(function, about="variables")
        if is_first:
            self.functions.append(function)
            self._code.append(
                (qualified_name(function), None if is_well_known(function) else function.__code__)
            )
            if not is_well_known(function) or function.__closure__:
                own = Place.fixed(function.__name__, function)
                for name in ("__defaults__", "__kwdefaults__"):
                    if getattr(function, name):
                        defaults = own.derived(name, partial(_unhooked_attribute, name))
                        self._add_whole(defaults, not is_users(function))
        for use in variable_uses(function.__code__):
            if use.scope == "constant" and is_first and is_users(function):
                self.constants += (
                    text for text in leaves_of(use.name) if type(text) is str and text.strip("./")
                )
            elif frame.is_bound(use):
                if use.path or not (use.is_write or (is_decorator and uses.goes_inside(use, function))):
                    self._add_use(use, frame)
            elif is_first and uses.may_bear_on(use, function):
                self._add_use(use, frame)
                if frame.finds_by_name(use) and is_users(function):
                    self._searched.append(function.__globals__)

    def _add_use(self, use: Use, frame: Frame) -> None:
        if (found := frame.place_used(use)) is None:
            return
        (place, rest), function = found, frame.function
        if use.is_write:
            if not rest or rest[0] == "__getitem__":
                self.assigned.append(place)
        elif variables := frame.variables_read(place.value, rest):
            for variable in variables:
                self._add_whole(variable)
        elif seed := uses.seed_read(place.value, rest):
            self._add_whole(seed)
        elif module := frame.module_imported(place, rest):
            self._use(module, ())
        elif use.scope == "global" and uses.is_foreign(place.value, function):
            self._watch(place)
            self._code.append(qualified_name(place.value))  # Following it would walk through a whole library.
        elif not rest and (callee := frame.receiver_of(use, place)):
            if self._is_new(callee.function, place.value, about=callee.parameter):
                self._pending.append(partial(self._add_function, callee))
        else:
            self._use(place, rest, not is_users(function) and not frame.is_bound(use))

    def _use(self, place: Place, path: Path, is_librarys: bool = False) -> None:
        """Add a value from which code takes what is no plain data, such as a method, or takes nothing."""
        value, step = place.value, path[0] if path else None
        name = "__call__" if type(step) is Call else step
        is_skipped = place.attribute in self._skipping and name in (None, TESTED, "__call__")
        if is_skipped or is_output(value):
            return
        if uses.only_writes(value, name):
            self.appended += [place] if is_a(value, (list, deque, set, dict)) else []
        elif name == TESTED and uses.is_always_true(value):
            self._watch(place)
        elif is_a(value, types.ModuleType):
            self._add_module(place)
        elif name == "__class__":
            self._watch(place)
            self._use(*Place.fixed(type(value).__name__, type(value)).descend(path[1:]), is_librarys)
        elif name in ("__name__", "__qualname__") and is_a(value, type):
            self._code.append(qualified_name(value))
        elif is_code(value) and not (is_a(value, type) and type(step) is str):
            self._watch(place)
            self._add_code(value)
        elif name == "__getitem__" and path[2:] and uses.is_list_of_datasets(value):
            self._add_whole(place.derived("length", len))
            for position in range(len(value)):
                self._use(*place.item_at(position).descend(path[2:]), is_librarys)
        elif type(name) is str and (methods := uses.methods_run(place, name, path)):
            self._watch(place, holds_objects=not is_a(value, type))
            for method in methods:
                self._add_code(method, place)
            if name != SUPER:
                self._watch_method(place, name, methods[0])
        else:
            self._add_whole(place, is_librarys, by_key=name in LOOK_UPS and type(value) is dict)

    def _add_module(self, place: Place) -> None:
        module = place.value
        self._code.append((place.label, module.__name__.replace("__mp_main__", "__main__")))
        if is_users_module(module.__name__) and self._is_new(module):
            for name in [name for name in vars(module) if not name.startswith("__")]:
                self._use(place.attribute_at(name), ())

    def _add_whole(self, place: Place, is_librarys: bool = False, *, by_key: bool = False) -> None:
        value = place.value
        if is_a(value, type):
            self._watch(place)
            self._add_code(value)
        elif not self._is_new(unhooked(value), about=(place.slot, place.label, by_key)):
            return
        elif place.read is None and holds_only_attributes(value) and not hasattr(value, "_fingerprint_"):
            self._add_code(InstancesOf(type(value)))
            for name in sorted(attributes(value)):  # One by one, since some may be skipped or assigned.
                self._use(place.attribute_at(name), ())
        else:
            self._data.append((place, is_librarys, by_key))

    def _watch_method(self, place: Place, name: str, method: object) -> None:
        """Notice a method that is replaced later, on the object or on its class."""
        holder, kind = place.value, class_of(place.value)
        if not self._is_new(holder, about=name):
            return
        if holder is not kind and hasattr(holder, "__dict__") and name not in instance_dict(holder):
            own = place.derived(name, lambda now: now.__dict__.get(name, ABSENT))
            self._watch(own)
            if is_a(method, cached_property):
                self.assigned.append(own)
        if unhooked(getattr(kind, name)) is method:
            self._watch(Place.fixed(kind.__name__, kind).attribute_at(name))

    def _watch(self, place: Place, *, holds_objects: bool = False) -> None:
        """Notice another object in a place, such as that of a function."""
        if place.read is not None and self._is_new(about=(place.slot, place.label, holds_objects)):
            self.values.append(WatchedValue(place))
            self.values[-1].holds_objects = holds_objects


def _unhooked_attribute(name: str, function: object) -> object:
    return getattr(unhooked(function), name)
