"""Functions and classes: what is one, whose it is, and what lies inside a decorator."""

from __future__ import annotations

import functools
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

from onecopy.attributes import attributes, is_a
from onecopy.system.patches import defines, unhooked

# Their code counts by name, so that an upgrade keeps caches. Their globals are registries that fill as a
# program runs, and their objects count as a whole.
_KNOWN_PACKAGES = sys.stdlib_module_names | {
    *("onecopy", "numpy", "pandas", "PIL", "cv2", "torch", "torchvision"),
    *("albumentations", "datasets", "monai", "omegaconf", "timm"),
}
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial)


def home_of(definition: Any) -> str:
    """Name the module of a class's or function's code, whatever `functools.wraps` has written there."""
    definition = unhooked(definition)
    if is_a(definition, types.FunctionType):
        return str(definition.__globals__.get("__name__"))
    return str(getattr(definition, "__module__", ""))


def is_users_module(name: str | None) -> bool:
    """Tell the user's own code from the standard library, installed packages and onecopy."""
    package = str(name).partition(".")[0]
    if package == "onecopy" or package in sys.builtin_module_names:
        return False
    file = getattr(sys.modules.get(str(name)), "__file__", None)
    return not file or is_users_file(file)


def is_users_file(path: str) -> bool:
    return not (path.startswith(_LIBRARY_FOLDERS) or "-packages/" in path)


def is_users(definition: object) -> bool:
    """Tell a function or class of the user's own from one that is installed."""
    is_python = is_a(unhooked(definition), (type, types.FunctionType))
    return is_python and is_users_module(home_of(definition))


def is_well_known(definition: object) -> bool:
    return home_of(definition).partition(".")[0] in _KNOWN_PACKAGES and not is_users(definition)


def counts_whole(kind: type) -> bool:
    """Tell a library's class whose objects are not looked into: a known one, or one with its own pickle."""
    if is_users(kind):
        return False
    return is_well_known(kind) or any(
        {"__getstate__", "__reduce__", "__reduce_ex__"} & vars(base).keys()
        for base in kind.__mro__
        if not is_well_known(base)
    )


def is_torch_dataset(kind: type) -> bool:
    return getattr(sys.modules.get("torch.utils.data"), "Dataset", None) in kind.__mro__


def is_code(value: object) -> bool:
    return is_a(unhooked(value), _CODE) or wrapped_by(value) is not None


def is_library_definition(value: object) -> bool:
    """Tell what a library defines under a name from what it makes for the user, such as a closure."""
    value = unhooked(value)
    if not callable(value) or is_users(value) or is_users(type(value)):
        return False
    home = sys.modules.get(getattr(value, "__module__", None) or "")
    is_named = home is not None and unhooked(vars(home).get(getattr(value, "__name__", ""))) is value
    return is_named and not is_users_module(value.__module__)


def wrapped_by(definition: Any) -> object:
    """Return the function inside a property, a static method, or a decorator's result."""
    return unhooked(_wrapped_by(unhooked(definition)))


def _wrapped_by(definition: Any) -> object:
    if is_a(definition, property):
        return definition.fget
    if is_a(definition, (staticmethod, classmethod, types.MethodType)):
        return definition.__func__
    if is_a(definition, (functools.cached_property, functools.partialmethod, functools.partial)):
        return definition.func
    return attributes(definition).get("__wrapped__") if callable(definition) else None


def layers_of(definition: object) -> Iterator[Any]:
    """Yield a definition, and then what each decorator wraps."""
    definition = unhooked(definition)
    while definition is not None:
        yield definition
        definition = wrapped_by(definition)


def innermost(definition: object) -> Any:
    """Return what lies inside all decorators."""
    while (inner := wrapped_by(definition)) is not None:
        definition = inner
    return unhooked(definition)


def class_of(holder: object) -> type:
    return holder if is_a(holder, type) else type(holder)  # type: ignore[return-value]


def definitions_of(kind: type, name: str) -> list[Any]:
    """Return what a class and its bases define under a name, the one that counts first."""
    return [unhooked(vars(base)[name]) for base in kind.__mro__ if defines(base, name)]


def users_members(kind: type) -> Iterator[tuple[type, str]]:
    """Name the methods and data in those of a class and its bases that are the user's."""
    for base in filter(is_users, kind.__mro__):
        for name, member in list(vars(base).items()):
            # Python and libraries add entries such as `__slotnames__` to a class as it is used.
            is_added = name.startswith(("__annotate", "_abc_")) or (name[:2] == "__" and not is_code(member))
            if not is_added and not is_a(member, (types.MemberDescriptorType, types.GetSetDescriptorType)):
                yield base, name
