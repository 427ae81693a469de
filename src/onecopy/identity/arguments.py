"""A call's arguments as plain values that are the same in every process, made within a microsecond or two."""

from __future__ import annotations

import inspect
import io
import os
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import PosixPath
from typing import Any

import numpy as np

from onecopy.attributes import ATOMS, is_a, package_of
from onecopy.identity.contents import InstancesOf, contents_of
from onecopy.identity.definitions import definitions_of, is_users, is_users_module
from onecopy.identity.draws.generators import is_generator_type
from onecopy.identity.hashing import PATH_MAX, Hasher, UnstableValueError
from onecopy.identity.large_values import array_form, bytes_digest, may_copy
from onecopy.identity.places import is_namespace
from onecopy.memory.codec import is_image, is_plain_tensor
from onecopy.memory.stores.blob import is_shared
from onecopy.system.patches import unhooked

_NUMBERS = frozenset({type(None), bool, int, float})
_DEEPEST = 8
_DEFAULT = StopIteration  # It stands for a default. Nobody passes it, and `marshal` takes it.
_Parameter = inspect.Parameter


class Parameters:
    """Makes `read(path)` and `read(path=path)` one call, far sooner than `Signature.bind` would."""

    def __init__(self, function: Callable[..., object], *, is_bound: bool) -> None:
        try:
            parameters = list(inspect.signature(unhooked(function), follow_wrapped=False).parameters.values())
        except (TypeError, ValueError):  # Most functions that are written in C.
            parameters = []
        kinds = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
        self._positional = [parameter for parameter in parameters if parameter.kind in kinds][is_bound:]
        self.sees_order = any(each.kind is _Parameter.VAR_KEYWORD for each in parameters)  # of its keywords
        self._keywords = [each.name if each.kind is kinds[1] else None for each in self._positional]
        self._defaults: dict[object, object] = {  # by name and by position
            key: each.default
            for position, each in enumerate(parameters[is_bound:])
            for key in ((each.name, position) if each.kind in kinds else (each.name,))
            if type(each.default) in ATOMS
        }

    def values(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[Any, ...], list[str]]:
        """Return the arguments but for defaults, and the names of those at the end, which go by keyword."""
        if not kwargs and len(args) - 1 not in self._defaults:
            return args, []
        rest: dict[Any, Any] = dict(kwargs)
        filled = [*args, *(rest.pop(name, _DEFAULT) for name in self._keywords[len(args) :])]
        filled = [_DEFAULT if self._is_default(at, value) else value for at, value in enumerate(filled)]
        while filled and filled[-1] is _DEFAULT and len(filled) <= len(self._positional):
            filled.pop()
        names = sorted(name for name, value in rest.items() if not self._is_default(name, value))
        return (*filled, *map(rest.get, names)), names

    def _is_default(self, key: int | str, value: object) -> bool:
        default = self._defaults.get(key, _DEFAULT)
        return type(value) is type(default) and value == default

    def name_unstable(self, values: tuple[object, ...], names: list[str]) -> str:
        """Name the first argument that has no stable form."""
        positional = [repr(parameter.name) for parameter in self._positional][: len(values) - len(names)]
        numbered = [f"number {position + 1}" for position in range(len(positional), len(values) - len(names))]
        for label, value in zip([*positional, *numbered, *map(repr, names)], values):
            try:
                plain(value, [], [])
            except UnstableValueError:
                return label
        return "list"


def plain(value: Any, texts: list[str], code: list[object], depth: int = 0, *, strict: bool = True) -> object:
    """Return a value in the built-in types that `marshal` takes.

    The text in it is added to `texts`, and the user's code that comes with it to `code`.
    """
    kind = type(value)
    if kind is str:
        texts.append(value)
        return value
    if kind in _NUMBERS or value is _DEFAULT:
        return value
    if depth < _DEEPEST:
        if kind is tuple or kind is list:
            return kind.__name__, [
                item if type(item) in _NUMBERS else plain(item, texts, code, depth + 1, strict=strict)
                for item in value
            ]
        if kind is dict:
            return "dict", plain([*value, *value.values()], texts, code, depth + 1, strict=strict)
    if kind is PosixPath or kind is np.str_:
        texts.append(str(value))
        return kind.__name__, str(value)
    if kind is bytes:
        if len(value) < PATH_MAX:
            texts.append(os.fsdecode(value))
        return value if may_copy(len(value)) else ("bytes", bytes_digest([value]))
    if kind is np.int64:
        return "int64", int(value)
    found: set[str] = set()
    digest = _ArgumentHasher(found, code, strict=strict).digest(value)
    texts += sorted(found)
    return kind.__name__, digest  # A Series has the digest of a frame with that one column.


class _ArgumentHasher(Hasher):
    def __init__(self, texts: set[str], code: list[object], *, strict: bool) -> None:
        super().__init__(strict=strict, texts=texts)
        self._code = code

    def canonical(self, value: object) -> object:
        kind = type(value)
        if is_users(value) or (kind is types.ModuleType and is_users_module(getattr(value, "__name__", ""))):
            self._code.append(value)
        elif is_users(kind):
            self._code.append(InstancesOf(kind))
        if package_of(kind) == "omegaconf" or any(map(is_users, definitions_of(kind, "__getstate__"))):
            self._code.append(contents_of(value).digest)  # Its pickle lacks some of what it holds.
        is_consumed = is_generator_type(type(value)) or is_a(value, Iterator)
        if self.is_strict and is_consumed and type(value) is not io.BytesIO:
            raise UnstableValueError(
                f"a {type(value).__name__} moves on as it is used, which a hit would not do"
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "SUT":  # Its text may name files.
            return array_form(value, text_as_objects=True)
        return super().canonical(value)


def changeable(arguments: Iterable[Any]) -> list[object]:
    """Return the arguments that a call could edit in a way that its caller counts on."""
    found: list[object] = []
    for value in arguments:
        if type(value) in ATOMS:
            continue
        if is_shared(value) and not _is_frame(value):
            found += [value] if value._can_change_() else []
        elif is_a(value, tuple):
            found += changeable(value)
        elif (
            is_a(value, (list, dict, set, deque, bytearray, np.ndarray))
            or is_plain_tensor(value)
            or is_image(value)
            or is_namespace(value)
            or is_users(type(value))
            or _is_frame(value)
        ):
            found.append(value)
    return found


def _is_frame(value: object) -> bool:
    """A shared one counts too, since pandas copies a column to write to it."""
    return "pandas" in map(package_of, type(value).__mro__)


def state_of(arguments: Iterable[object]) -> list[bytes]:
    """Return what differs after a call that has edited its arguments."""
    return [contents_of(value).digest for value in changeable(arguments)]
