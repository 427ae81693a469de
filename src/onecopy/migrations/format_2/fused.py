"""What stood for a fused `nn.Module` in a key of format 2: its tree of nodes, as far as use had filled it.

1. The classes here run no transform. They have the old names, and the old attributes in the old order.
2. Keys hold the bytecode and docstring of `compile_transform`, and the names of what it reads.
3. The tree holds the original whole, so a wrong guess at its use finds no file, and never another's.
"""

from __future__ import annotations

import abc
import copy
import dis
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

from onecopy.attributes import attributes, can_copy, copy_with, is_a, package_of
from onecopy.identity.bytecode import names_in
from onecopy.identity.definitions import is_users_module
from onecopy.identity.hashing import module_state, qualified_name
from onecopy.migrations.format_2 import kernels
from onecopy.system.patches import unhooked
from onecopy.system.torch_internals import has_hooks
from onecopy.transforms import containers, known_node, own_code, pipeline
from onecopy.transforms.imaging.forms import ImageType, Kind
from onecopy.transforms.node import Trace, Transform
from onecopy.transforms.operations import BLACK, Fill
from onecopy.transforms.steps import color, conversions, crops, known
from onecopy.transforms.steps.base import Step

T = TypeVar("T")
# Or the kind and channels of the image that it has been given, and so has each step in a user's own code.
Use = Literal["none", "as today"] | tuple[Kind, int]
Search = Literal["before use", "after use"] | None  # when a search for generators last went through it
Compile = Callable[[Transform], "Node"]

_METHODS = ("__call__", "forward", "get_params", "make_params", "transform")
_MOST_ITEMS, _MOST_DEPTH = 256, 3
_LISTS = (list, tuple, dict, torch.nn.ModuleList, torch.nn.ModuleDict)
_MODULE_ATTRIBUTES = frozenset(attributes(torch.nn.Module()))
_TRUSTED_PACKAGES = ("builtins", "typing", "torch", "torchvision")
_HOOKS = ("__init_subclass__", "__del__", "__getattribute__")
_HARMLESS_METHODS = {
    *("__init__", "__repr__", "__eq__", "__setattr__", "__delattr__", "__replace__", "__str__", "extra_repr")
}
_SLOW_ONLY_TODAY = (color.Grayscale, color.ToRgb, color.RandomGrayscale, conversions.ToDtype)


def form_of(fused: Any, use: Use, search: Search, bypassed: set[int]) -> object:
    """Return the canonical form of a fused module.

    `bypassed` gathers the ids of the steps inside it. If one was fused already, its own nodes stayed unused,
    since the outer ones ran in their place.
    """
    original, todays = fused.__wrapped__, fused._pipeline
    old = Pipeline(original)
    if search == "before use":
        _search(old._root)
    if use == "as today":
        old._root.copy_use(todays._root, partial(_recorded, _hooked(todays) | _hooked(todays._root)))
    else:
        black = Fill(0)  # All steps shared one, whose colours showed any use in the process.
        for node in (old._root, *_below(old._root)):
            node.start(black)
        if use != "none" and id(original) not in bypassed:
            old._root.imagine_use(Trace([(ImageType(*use),)], is_bare=True), black)
            bypassed.update(id(node.transform) for node in _below(old._root))
    if search == "after use":
        _search(old._root)
    hooks = {name: value for name, value in module_state(original).items() if name == "forward hooks"}
    return qualified_name(type(fused)), {"__wrapped__": original, "_pipeline": old, **hooks}


def _search(root: Node) -> None:
    """Ask each partial for its `__dict__`, as a search did. It pickles otherwise from then on."""
    for node in (root, *_below(root)):
        if isinstance(node, Compose | WrapperNode):
            vars(node._compile_step)


def _below(node: Node) -> Iterator[Node]:
    held = [each for _, each in node._inner] if isinstance(node, WrapperNode) else []
    for each in node._compiled[1] if isinstance(node, Compose) else held:
        yield each
        yield from _below(each)


def _hooked(holder: Any) -> dict[int, object]:
    """Return the nodes that today's hooks have made below a pipeline or node, by the ids of their steps."""
    if isinstance(holder, containers.Compose):
        return {key: each for node in holder._compiled[1] for key, each in _hooked(node).items()}
    calls = holder._fusing._calls if isinstance(holder, pipeline.Pipeline | own_code.OwnCode) else None
    return dict(calls._known) if calls else {}


def _recorded(hooked: dict[int, object], transform: Transform) -> Any:
    if (container := containers.container_class(type(transform))) is None:
        return hooked.get(id(transform))
    node = container(transform, partial(_recorded, hooked))
    return node if any(node.nodes()) else None


def _was_in(module: str) -> Callable[[T], T]:
    def rename(definition: T) -> T:
        definition.__module__ = f"onecopy.transforms.{module}"
        return definition

    return rename


@_was_in("pipeline")
class Pipeline:
    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self._root = compile_transform(transform)


@_was_in("pipeline")
class Precompiled(abc.ABC):  # noqa: B024
    pass


Precompiled.register(own_code.Precompiled)


@_was_in("pipeline")
def compile_transform(transform: Transform, outer: tuple[object, ...] = ()) -> Node:
    """Make the node for a transform. `outer` are the objects that hold it, which it may hold in turn."""
    while is_a(transform, Precompiled):
        transform = transform.__wrapped__  # type: ignore[attr-defined]
    if step_class(transform) is not None:
        return KnownNode(transform)
    owner = transform.__self__ if type(transform) is MethodType else transform
    if any(owner is holder for holder in outer):
        return Node(transform)
    compile_inner = partial(compile_transform, outer=(*outer, owner))
    if type(transform) not in CONTAINERS:
        return WrapperNode(transform, compile_inner)
    if not is_unpatched(transform):
        return Node(transform, "it has been hooked or patched")
    return CONTAINERS[type(transform)](transform, compile_inner)


@_was_in("steps.known")
def step_class(transform: object) -> type[Step] | None:
    return known.step_class(type(transform)) if package_of(type(transform)) != "open_clip" else None


@_was_in("steps.base")
def is_unpatched(transform: object) -> bool:
    kind = type(transform)
    if has_hooks(transform) or any(callable(getattr(kind, name, None)) for name in vars(transform)):
        return False
    methods = (unhooked(getattr(kind, name, None)) for name in _METHODS)
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in methods if method)
    return all(home.partition(".")[0] in ("torch", "torchvision", "timm") for home in homes)


@_was_in("node")
class Node:
    def __init__(self, transform: Any, reason: str = "onecopy does not know it") -> None:
        self.transform = transform
        self._reason = reason

    @property
    def is_slow(self) -> bool:
        return False

    def copy_use(self, todays: Any, held: Callable[[Transform], Any]) -> None:
        """Fill it as use has filled today's node. `held` gives that for a step in the user's own code."""

    def start(self, black: Fill) -> None:
        """Leave it unused, and sharing nothing with today's nodes."""

    def imagine_use(self, trace: Trace, black: Fill) -> None:
        """Fill it as the samples in a trace would."""
        trace.note(self.transform, self._reason)


@_was_in("imaging.forms")
class Floats(NamedTuple):
    scale: tuple[float, ...]
    bias: tuple[float, ...]


def _with_old_floats(value: Any) -> Any:
    """Copy a plan or a signature, with no table in its `Floats`."""
    if type(value) is ImageType:
        return value._replace(floats=value.floats and Floats(*value.floats[:2]))  # type: ignore[arg-type]
    if not isinstance(value, tuple | list):
        return value
    return getattr(value, "_make", type(value))(map(_with_old_floats, value))


@_was_in("operations")
@dataclass(slots=True)
class Adjust:
    kernel: Callable[..., Any]
    arguments: tuple[object, ...]


@_was_in("known_node")
class KnownNode(Node):
    def __init__(self, transform: Transform) -> None:
        super().__init__(transform)
        self._take(fresh := known_node.KnownNode(transform))
        self._settings = fresh._settings

    def _take(self, todays: known_node.KnownNode) -> None:
        self._step = step = copy.copy(todays._step)
        if isinstance(step, color.SingleOperation):
            operation: Any = step._operation
            step._operation = Adjust(kernels.BY_NAME[operation.kind.name.lower()], operation.values)  # type: ignore[assignment]
        self._plans = {
            _with_old_floats(signature): plan
            if isinstance(plan, str)
            else _with_old_floats(plan._replace(step=step))  # type: ignore[arg-type]
            for signature, plan in list(todays._plans.items())
        }

    @property
    def is_slow(self) -> bool:
        step = self._step
        return isinstance(step, Step) and step.is_slow and not isinstance(step, _SLOW_ONLY_TODAY)

    def copy_use(self, todays: Any, held: Callable[[Transform], Any]) -> None:
        if type(todays) is known_node.KnownNode:
            self._take(todays)
            if todays.transform is self.transform:  # A preset makes its own steps.
                self._settings = todays._settings

    def start(self, black: Fill) -> None:
        self._take(self._unused(black))

    def imagine_use(self, trace: Trace, black: Fill) -> None:
        (todays := self._unused(black)).trace(trace)
        self._take(todays)

    def _unused(self, black: Fill) -> known_node.KnownNode:
        node = known_node.KnownNode(self.transform)
        if isinstance(step := node._step, crops.CenterCrop) and step._fill is BLACK:
            step._fill = step._operation.fill = black
        return node


@_was_in("containers")
class Compose(Node):
    def __init__(self, transform: Transform, compile_step: Compile) -> None:
        super().__init__(transform)
        self._container = transform
        self._compile_step = compile_step
        self._is_v2 = isinstance(transform, v2.Transform)
        self._compiled: tuple[list[Transform], list[Node]] = [], []

    def _nodes(self, steps: list[Transform]) -> list[Node]:
        if steps != self._compiled[0]:
            self._compiled = steps, list(map(self._compile_step, steps))
        return self._compiled[1]

    def _steps(self, todays: list[Transform] | None = None) -> list[Transform]:
        container = self.transform
        return list(todays or (container if type(container) is torch.nn.Sequential else container.transforms))

    @property
    def is_slow(self) -> bool:
        return any(node.is_slow for node in self._nodes(self._steps()))

    def copy_use(self, todays: Any, held: Callable[[Transform], Any]) -> None:
        if isinstance(todays, containers.Compose) and todays._compiled[0]:
            steps, nodes = todays._compiled
            for old, new in zip(self._nodes(self._steps(steps)), nodes):
                old.copy_use(new, held)

    def imagine_use(self, trace: Trace, black: Fill) -> None:
        for node in self._nodes(self._steps()):
            node.imagine_use(trace, black)


@_was_in("containers")
class ClassificationPreset(Compose):
    def _steps(self, todays: list[Transform] | None = None) -> list[Transform]:
        if "_made" not in vars(self):
            preset = self.transform
            lists = preset.resize_size, preset.crop_size, preset.mean, preset.std
            size, crop, mean, std = (np.asarray(values).tolist() for values in lists)
            resize = v1.Resize(size, preset.interpolation, antialias=preset.antialias)
            floats = v2.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(mean, std)
            settings = size, crop, mean, std, preset.interpolation, preset.antialias
            self._made = settings, [resize, v1.CenterCrop(crop), *floats]
        return self._made[1]


_NODES: dict[str, type[Compose]] = {
    "Compose": Compose,
    **{
        name: _was_in("containers")(type(name, (Compose,), {}))
        for name in ("RandomApply", "RandomChoice", "RandomOrder")
    },
}
CONTAINERS: dict[type, type[Compose]] = {
    torch.nn.Sequential: Compose,
    ResNet18_Weights.DEFAULT.transforms.func: ClassificationPreset,
    **{getattr(module, name): node for module in (v1, v2) for name, node in _NODES.items()},
}


@_was_in("wrappers")
class WrapperNode(Node):
    """The user's own callable, which ran as a stand-in if it held slow steps."""

    def __init__(self, transform: Any, compile_step: Compile) -> None:
        super().__init__(transform)
        self._compile_step = compile_step
        self._inner: list[tuple[str, Node]] = []
        self._stand_in = transform
        if type(transform) is partial:
            twin = copy_with(transform, lambda part: self._fuse(part, "an argument"))
            self._stand_in = twin if self._inner else transform
        elif _can_stand_in(owner := transform.__self__ if type(transform) is MethodType else transform):
            held = attributes(owner)
            if is_a(owner, torch.nn.Module):
                held = {name: held[name] for name in held if name not in _MODULE_ATTRIBUTES}
                held |= dict(torch.nn.Module.named_children(owner))  # type: ignore[arg-type]
            for name, value in held.items():
                self._fuse(value, name)
            if not self._inner or any(map(_can_tell_stand_ins, _code_of(type(owner)))):
                self._inner = []
            else:
                other = _StandIn(owner)
                self._stand_in = other if owner is transform else MethodType(transform.__func__, other)

    @property
    def is_slow(self) -> bool:
        return bool(self._inner)

    def copy_use(self, todays: Any, held: Callable[[Transform], Any]) -> None:
        for _, node in self._inner:
            node.copy_use(held(node.transform), held)

    def imagine_use(self, trace: Trace, black: Fill) -> None:
        for _, node in self._inner:
            node.imagine_use(Trace(trace.signatures, is_bare=True), black)
        super().imagine_use(trace, black)

    def _fuse(self, value: Any, name: str, depth: int = 0) -> Any:
        if type(value) in _LISTS:
            if len(value) > _MOST_ITEMS or depth > _MOST_DEPTH:
                return value
            items = value.items() if hasattr(value, "keys") else enumerate(value)
            fused = {key: self._fuse(item, f"{name}[{key!r}]", depth + 1) for key, item in items}
            return type(value)(fused.values()) if type(value) in (list, tuple) else fused
        if not callable(value) or not (node := self._compile_step(value)).is_slow:
            return value
        self._inner.append((name, node))
        return node._stand_in if isinstance(node, WrapperNode) else _StandIn(value)


class _StandIn:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self) -> None:
        """A `partial` takes only what is callable."""

    def _fingerprint_(self) -> object:
        name = qualified_name(type(self._original))
        if is_a(self._original, torch.nn.Module):
            return name, module_state(self._original)
        return name, "onecopy.transforms.wrappers._itself", [(self._original,)]


def _can_stand_in(value: object) -> bool:
    kind = type(value)
    if type(kind) not in (type, abc.ABCMeta) or not can_copy(value) or is_a(value, (list, tuple, dict)):
        return False
    return not any(name in vars(base) for base in _own_classes(kind) for name in _HOOKS)


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if package_of(base) not in _TRUSTED_PACKAGES]


def _code_of(kind: type) -> list[CodeType]:
    functions = [
        method
        for base in _own_classes(kind)
        for name, member in vars(base).items()
        if type(method := unhooked(getattr(member, "__func__", member))) is FunctionType
        and name not in _HARMLESS_METHODS
    ]
    for function in functions:  # The list grows meanwhile.
        named = map(function.__globals__.get, names_in(function.__code__))
        for each in (*gc.get_referents(*function.__closure__ or ()), *named):
            if type(each) is FunctionType and is_users_module(each.__module__) and each not in functions:
                functions.append(each)
    return [function.__code__ for function in functions]


def _can_tell_stand_ins(code: CodeType) -> bool:
    return any(
        (now.opname == "LOAD_GLOBAL" and now.argval in ("type", "id"))
        or (following.opname == "IS_OP" and now.opname != "LOAD_CONST")
        for now, following in pairwise(dis.get_instructions(code))
    ) or any(_can_tell_stand_ins(inner) for inner in code.co_consts if type(inner) is CodeType)
