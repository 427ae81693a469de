"""Lambdas, closures and other callables that refer to an object which `share` copies.

Left alone, `lambda row: resize(row, self.size)` would read the original for ever, and keep it in memory.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Container
from contextlib import suppress
from typing import Any

from onecopy.attributes import can_copy, copy_with, instance_dict, is_a, members, package_of
from onecopy.sharing.kinds import LARGE_ITEMS

_CACHED_FUNCTION = type(functools.cache(len))
_BUILT_IN_METHODS = (types.BuiltinMethodType, types.MethodWrapperType)


def captured_by(value: Any, copied: Container[int] = ()) -> list[object]:
    """Return what a callable refers to, or the callables that another object holds.

    Data, such as what is `copied`, is left out. An object that only a closure leads to, and that has the
    dataset as an attribute, is its owner, such as a trainer. A copy of that would miss all later changes.
    """
    kind = type(value)
    if kind is types.FunctionType:
        defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
        return [*(value.__closure__ or ()), *defaults, *vars(value).values()]
    if kind is types.CellType:
        with suppress(ValueError):  # Not assigned yet.
            return [value.cell_contents]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind in _BUILT_IN_METHODS:
        return [value.__self__]
    if kind is _CACHED_FUNCTION:
        return [value.__wrapped__]
    if kind is weakref.ref:
        return [value()]
    if kind in weakref.ProxyTypes:
        with suppress(ReferenceError):
            return [value.__init__.__self__]
    if package_of(kind) == "onecopy":
        _, arguments, state = _recipe_of(value)
        return [*arguments, *state.values()]
    if not can_copy(value):
        return []
    held = (item for _, item in members(value, max_items=LARGE_ITEMS))
    return [
        item
        for item in held
        if callable(item) or (is_a(item, (list, tuple, dict)) and id(item) not in copied)
    ]


def rebuild(value: Any, convert: Callable[[Any], Any], note: Callable[[Any], Any]) -> Any:
    """Like `copy_with`, for all that `captured_by` looks into as well."""
    kind = type(value)
    if kind is types.FunctionType:
        return _rebuild_function(value, convert, note)
    if kind is types.CellType:
        cell = note(types.CellType())
        cell.cell_contents = convert(value.cell_contents)
        return cell
    if kind is types.MethodType:
        return note(types.MethodType(convert(value.__func__), convert(value.__self__)))
    if kind is functools.partial:
        keywords = {name: convert(item) for name, item in value.keywords.items()}
        twin = functools.partial(convert(value.func), *map(convert, value.args), **keywords)
        vars(twin).update(vars(value))
        return note(twin)
    if kind in _BUILT_IN_METHODS:
        return note(getattr(convert(value.__self__), value.__name__))
    if kind is _CACHED_FUNCTION:
        return note(functools.lru_cache(**value.cache_parameters())(convert(value.__wrapped__)))
    if kind is weakref.ref or kind in weakref.ProxyTypes:
        return note((weakref.ref if kind is weakref.ref else weakref.proxy)(convert(*captured_by(value))))
    if package_of(kind) == "onecopy" and (recipe := _recipe_of(value))[0]:
        make, arguments, state = recipe
        wrapper = note(make(*map(convert, arguments)))
        if state:
            wrapper.__setstate__({name: convert(item) for name, item in state.items()})
        return wrapper
    return copy_with(value, convert, note)


def _recipe_of(value: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return how a pickle would make what `fuse` or `memoize` gave, which must be made anew to follow."""
    reduced = value.__reduce__() if "__wrapped__" in instance_dict(value) else None
    if type(reduced) is not tuple:
        return None, (), {}
    return reduced[0], reduced[1], dict(*reduced[2:3])


def _rebuild_function(function: Any, convert: Callable[[Any], Any], note: Callable[[Any], Any]) -> Any:
    # A cell that leads to no copy stays the original's own, so `nonlocal` still reaches it.
    cells = tuple(map(convert, function.__closure__ or ()))
    twin = note(types.FunctionType(function.__code__, function.__globals__, closure=cells))
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(function, name))
    twin.__defaults__ = function.__defaults__ and tuple(map(convert, function.__defaults__))
    twin.__kwdefaults__ = {
        name: convert(item) for name, item in (function.__kwdefaults__ or {}).items()
    } or None
    vars(twin).update({name: convert(item) for name, item in vars(function).items()})
    return twin
