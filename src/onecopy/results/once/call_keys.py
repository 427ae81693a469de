"""What makes one call of a function or class the same as another, in any process and any run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from onecopy.identity.hashing import (
    UnstableValueError,
    file_stamp,
    fingerprint,
    fingerprint_and_paths,
    qualified_name,
)
from onecopy.memory.segments.header import Identity


def name_of(target: Callable[..., Any]) -> str:
    """Name the results of a callable. A partial goes by its function."""
    return qualified_name(getattr(target, "func", target))


class CallKey:
    def __init__(
        self, target: Callable[..., Any], version: object, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> None:
        self._name = name = name_of(target)
        self._paths: set[str] = set()
        # A bound method's object is an argument in all but name.
        digests = [self._digest("its code", _definition(target), strict=inspect.ismethod(target))]
        self.arguments = []
        for argument, value, given in _bind(target, args, kwargs):
            digests += [argument, self._digest(f"its argument {argument!r}", value, strict=given)]
            self.arguments.append(value)
        version_digest = self._digest("its version", version, strict=True)
        self._stamps = {path: _stamp(path) for path in sorted(self._paths)}
        lineage = fingerprint((name, digests, list(self._stamps)))
        key = fingerprint((lineage, version_digest, self._stamps))
        self.identity = Identity("once", name, key, version=version_digest, lineage=lineage)

    def changed_files(self) -> list[str]:
        return [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]

    def _digest(self, what: str, value: object, *, strict: bool) -> str:
        try:
            digest, paths = fingerprint_and_paths(value, strict=strict)
        except UnstableValueError as error:
            raise UnstableValueError(
                f"once cannot tell calls of {self._name} apart by {what}: {error}.",
                remedy="Pass plain values, such as a path, and make the object inside the function.",
            ) from error
        self._paths |= paths
        return digest


def _stamp(path: str) -> object:
    """Return a file's size and time or, for a folder behind a link, where that leads."""
    if stamp := file_stamp(path):
        return stamp
    real = os.path.realpath(path)
    return None if real == path else real


def _definition(target: object) -> object:
    """Return a class's methods and attributes, its bases' too. A function's fingerprint has its code."""
    if not isinstance(target, type):
        return target
    return [
        (qualified_name(kind), name, getattr(member, "__func__", None) or getattr(member, "fget", member))
        for kind in target.__mro__
        if kind.__module__ not in ("builtins", "typing")
        for name, member in vars(kind).items()
        # Python adds entries such as `__slotnames__` to a class as it is used.
        if not name.startswith("__") or inspect.isfunction(getattr(member, "__func__", member))
    ]


def _bind(target: Any, args: tuple[object, ...], kwargs: dict[str, Any]) -> list[tuple[str, Any, bool]]:
    """Name each argument, so that f(1) and f(x=1) are one call, and tell which were given."""
    try:
        bound = inspect.signature(target).bind(*args, **kwargs)
    except (TypeError, ValueError):  # It has no signature, or the call will say what is wrong with it.
        return [(str(name), value, True) for name, value in [*enumerate(args), *sorted(kwargs.items())]]
    given = set(bound.arguments)
    bound.apply_defaults()
    named = []
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            named += [(keyword, item, True) for keyword, item in sorted(value.items())]
        else:
            named.append((name, value, name in given))
    return named
