"""The key of a call of `once` in formats 1 and 2."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from onecopy.identity.hashing import Hasher, file_stamp, fingerprint, qualified_name
from onecopy.memory.segments.header import Identity
from onecopy.results.once.call_keys import Argument, name_of


class _UntouchedPartials(Hasher):
    """A partial pickles otherwise once someone has asked for its `__dict__`, as today's key has done."""

    def canonical(self, value: Any) -> object:
        if type(value) is partial and not vars(value):
            value = partial(value.func, *value.args, **value.keywords)
        return super().canonical(value)


def call_identities(target: Callable[..., Any], version: object, arguments: list[Argument]) -> list[Identity]:
    return list(dict.fromkeys(_identity(target, version, arguments, h) for h in (_UntouchedPartials, Hasher)))


def _identity(
    target: Callable[..., Any], version: object, arguments: list[Argument], hasher: type[Hasher]
) -> Identity:
    name, texts = name_of(target), set[str]()

    def digest(value: object, strict: bool) -> str:
        return hasher(strict=strict, texts=texts).digest(value).hex()

    digests = [digest(_definition(target), inspect.ismethod(target))]
    for argument in arguments:
        digests += [argument.name, digest(argument.value, argument.is_given)]
    edition = digest(version, True)
    paths = sorted({os.path.abspath(text) for text in texts if os.path.exists(text)})
    lineage = fingerprint((name, digests, paths))
    key = fingerprint((lineage, edition, {path: _stamp(path) for path in paths}))
    return Identity("once", name, key, version=edition, lineage=lineage)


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
