"""Fusing inside the user's own callable objects, such as presets and makers of several views.

The object is never changed. Its code runs on a stand-in: an instance of a subclass, in which the attributes
that hold transforms give fused ones. The stand-in shares all other state with the object, so counters,
closures over `self` and later edits work as they do without fusing.
"""

from __future__ import annotations

import abc
import copy
import dis
import gc
import inspect
import types
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch

from onecopy.attributes import attributes, can_copy, copy_with, is_a, package_of
from onecopy.identity.draws.generators import is_users_module, names_in
from onecopy.transforms.node import Node, Trace, Transform
from onecopy.transforms.random_source import GLOBAL_GENERATORS
from onecopy.transforms.sample import Sample

_MOST_ITEMS = 256  # A longer list is data, and no list of steps.
_MOST_DEPTH = 3  # of lists within lists
_ORIGINAL = "_onecopy_original"  # on a stand-in's class, in a tuple
_LISTS = (list, tuple, dict, torch.nn.ModuleList, torch.nn.ModuleDict)
_DATACLASS_METHODS = {"__init__", "__repr__", "__eq__", "__setattr__", "__delattr__", "__replace__"}
_HARMLESS_METHODS = _DATACLASS_METHODS | {"__str__", "extra_repr"}

Compile = Callable[[Transform], Node]


class WrapperNode(Node):
    """Runs its transform's own code as written, and the transforms that this holds fused."""

    def __init__(self, transform: Transform, compile_step: Compile) -> None:
        super().__init__(transform)
        self._compile_step = compile_step
        self._inner: list[tuple[str, Node]] = []
        self._stand_in = self._fuse_owner(transform)

    @property
    def fuses(self) -> bool:
        return self._stand_in is not self.transform

    def run(self, sample: Sample) -> None:
        sample.call(self._stand_in)

    def stand_in(self) -> Transform:
        return self._stand_in  # type: ignore[no-any-return]

    def trace(self, trace: Trace) -> None:
        if not self.fuses:
            super().trace(trace)
            return
        images = [signature[:1] for signature in trace.signatures]
        for_v1 = Trace(images, True, trace.depth + 2, trace.verdicts)
        trace.note(self.transform, "it is your own code, but the transforms that it holds are fused")
        for name, node in self._inner:
            for_v1.signatures, for_v1.depth = images, trace.depth + 1
            for_v1.note(name, None)
            for_v1.depth += 1
            node.trace(for_v1)

    def _fuse_owner(self, value: object) -> Any:
        if type(value) is types.MethodType:
            owner = self._fuse_attributes(value.__self__)
            return value if owner is value.__self__ else types.MethodType(value.__func__, owner)
        if type(value) is partial:
            known = len(self._inner)
            twin = copy_with(value, lambda part: self._fuse(part, "an argument", self._inner))
            return twin if len(self._inner) > known else value
        return self._fuse_attributes(value)

    def _fuse_attributes(self, owner: object) -> object:
        if not can_stand_in(owner):
            return owner
        held = attributes(owner)
        if is_a(owner, torch.nn.Module):
            held |= dict(owner.named_children())  # type: ignore[attr-defined]
        found: list[tuple[str, Node]] = []
        properties = {}
        for name, value in held.items():
            is_modules_own = is_a(owner, torch.nn.Module) and name in _MODULE_ATTRIBUTES
            if not is_modules_own and (fused := self._fuse(value, name, found)) is not value:
                properties[name] = self._following(owner, name, value, fused)
        if not properties or any(map(can_tell_stand_ins, code_of(type(owner)))):
            return owner
        self._inner += found
        return _stand_in(owner, properties)

    def _fuse(self, value: Any, name: str, found: list[tuple[str, Node]], depth: int = 0) -> Any:
        """Return a fused transform, or a list of them, or else the value itself."""
        if type(value) in _LISTS:
            if len(value) > _MOST_ITEMS or depth > _MOST_DEPTH:
                return value
            return _with_items(
                value, lambda key, item: self._fuse(item, f"{name}[{key!r}]", found, depth + 1)
            )
        if not callable(value) or not (node := self._compile_step(value)).is_slow:
            return value
        found.append((name, node))
        if isinstance(node, WrapperNode):
            return node.stand_in()
        return _stand_in(value, {"__call__": staticmethod(partial(call, node))})

    def _following(self, owner: object, name: str, value: object, fused: object) -> property:
        """Make a property that gives the fused attribute, and fuses it anew once it has been edited."""
        state = [(list(_identities(value)), fused)]

        def get(_: object) -> Any:
            value = getattr(owner, name)
            identities, fused = state[0]
            now = list(_identities(value))
            if len(now) != len(identities) or any(new is not old for new, old in zip(now, identities)):
                fused = self._fuse(value, name, [])
                state[0] = now, fused
            return fused

        def set_(_: object, value: object) -> None:
            setattr(owner, name, _original(value))

        return property(get, set_, lambda _: delattr(owner, name))


_MODULE_ATTRIBUTES = frozenset(attributes(torch.nn.Module()))


def call(node: Node, *args: object, **kwargs: object) -> Any:
    """Call a node as its transform is called, drawing from the same generators."""
    if isinstance(node, WrapperNode):
        return node.stand_in()(*args, **kwargs)
    if kwargs:
        return node.transform(*args, **kwargs)
    sample = Sample(args, GLOBAL_GENERATORS)
    node.run(sample)
    return sample.value(lazy=False)


def can_stand_in(value: object) -> bool:
    """Tell whether making a subclass and a bare instance of it has no effects of its own."""
    kind = type(value)
    if type(kind) not in (type, abc.ABCMeta) or not can_copy(value) or is_a(value, (list, tuple, dict)):
        return False
    own_classes = [base for base in kind.__mro__ if package_of(base) not in _TRUSTED_PACKAGES]
    return not any(name in vars(base) for base in own_classes for name in _HOOKS)


_TRUSTED_PACKAGES = ("builtins", "typing", "torch", "torchvision")
_HOOKS = ("__init_subclass__", "__del__", "__getattribute__")


def _stand_in(original: object, members: dict[str, Any]) -> Any:
    kind = type(original)
    slots = {
        name: property(
            lambda _, name=name: getattr(original, name),  # type: ignore[misc]
            lambda _, value, name=name: setattr(original, name, value),  # type: ignore[misc]
        )
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    }
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, _ORIGINAL: (original,)}
    # What its code makes, such as a slice of a `Sequential` or a copy, must not be a stand-in for the same.
    class_methods = {
        name: staticmethod(getattr(kind, name))
        for name in dir(kind)
        if type(inspect.getattr_static(kind, name, None)) is classmethod
    }
    identity = {
        "__class__": property(lambda _: kind),
        "__eq__": lambda _, other: original == _original(other),
        "__hash__": lambda _: hash(original),
        "__copy__": lambda _: copy.copy(original),
        "__reduce_ex__": lambda _, protocol: (_itself, (original,)),
    }
    subclass = types.new_class(
        kind.__name__,
        (kind,),
        {},
        lambda body: body.update(slots | names | class_methods | identity | members),
    )
    stand_in: object = object.__new__(subclass)
    if hasattr(original, "__dict__"):
        object.__setattr__(stand_in, "__dict__", vars(original))
    return stand_in


def _original(value: Any, depth: int = 0) -> Any:
    """Undo `_fuse`, so that the object's own code, when it swaps two transforms, stores no stand-in."""
    if type(value) in _LISTS and len(value) <= _MOST_ITEMS and depth <= _MOST_DEPTH:
        return _with_items(value, lambda _, item: _original(item, depth + 1))
    return vars(type(value)).get(_ORIGINAL, (value,))[0]


def _with_items(container: Any, convert: Callable[[Any, Any], Any]) -> Any:
    """Return a container with each item converted, given its key: the same one, if none has changed."""
    items = _items(container)
    converted = {key: convert(key, item) for key, item in items}
    if all(converted[key] is item for key, item in items):
        return container
    return type(container)(converted if hasattr(container, "keys") else list(converted.values()))


def _itself(value: object) -> object:
    return value


def code_of(kind: type) -> list[types.CodeType]:
    """Return the code of a class's methods, and of the user's functions that they wrap or call by name."""
    functions = [
        method
        for base in kind.__mro__
        if package_of(base) not in _TRUSTED_PACKAGES
        for name, member in vars(base).items()
        if type(method := getattr(member, "__func__", member)) is types.FunctionType
        and name not in _HARMLESS_METHODS
    ]
    for function in functions:  # The list grows meanwhile.
        named = map(function.__globals__.get, names_in(function.__code__))
        for each in (*gc.get_referents(*function.__closure__ or ()), *named):
            if (
                type(each) is types.FunctionType
                and is_users_module(each.__module__)
                and each not in functions
            ):
                functions.append(each)
    return [function.__code__ for function in functions]


@cache
def can_tell_stand_ins(code: types.CodeType) -> bool:
    """A stand-in passes `isinstance`, `==` and `in` as its original does, but not `type`, `id` or `is`."""
    return any(
        (now.opname == "LOAD_GLOBAL" and now.argval in ("type", "id"))
        or (following.opname == "IS_OP" and now.opname != "LOAD_CONST")
        for now, following in pairwise(dis.get_instructions(code))
    ) or any(can_tell_stand_ins(inner) for inner in code.co_consts if type(inner) is types.CodeType)


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if hasattr(container, "keys") else enumerate(container))


def _identities(value: Any, depth: int = 0) -> Iterator[object]:
    yield value
    if type(value) in _LISTS and len(value) <= _MOST_ITEMS and depth <= _MOST_DEPTH:
        for _, item in _items(value):
            yield from _identities(item, depth + 1)
