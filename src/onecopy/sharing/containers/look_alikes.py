"""How a shared list or dict passes for the built-in that it replaces.

It is no subclass, because C code reads a subclass's own storage, and would find that empty without a word.
It gives the built-in as its `__class__`, which `isinstance` believes. C code iterates over it, or raises.
"""

from __future__ import annotations

import copy
import json.encoder
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import cache
from typing import Any

from onecopy.memory.stores.blob import Blob, Shared

BUILT_INS: dict[str, Any] = {kind.__name__: kind for kind in (tuple, list, defaultdict, OrderedDict, dict)}


def origin_of(value: object, default: str) -> str:
    if isinstance(value, LookAlike):
        return value._origin
    return next((name for name, kind in BUILT_INS.items() if isinstance(value, kind)), default)


class LookAlike(Shared):
    _origin: str  # the name of the built-in

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if arguments and isinstance(arguments[0], Blob):
            _teach_json()  # Only now, so that a program with no shared list finds json untouched.
            return super().__new__(cls)
        # Code that maps over containers, such as `dataclasses.asdict`, calls `type(rows)(new_rows)`.
        return BUILT_INS[cls._origin](*arguments, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return class_for_others(self, BUILT_INS[self._origin])


def class_for_others(value: object, built_in: type, *packages: str) -> type:
    """Answer for `__class__`. Our own code, which must know what is shared, and `packages` get the truth."""
    asker = sys._getframe(1).f_back
    package = asker and str(asker.f_globals.get("__name__")).partition(".")[0]
    return type(value) if package == "onecopy" or package in packages else built_in


@cache
def _teach_json() -> None:
    """The encoder in C, unlike the one in Python, goes by the true type. It has no table of converters."""
    make_encoder: Any = vars(json.encoder).get("c_make_encoder")

    def make(markers: object, default: Callable[[Any], Any], *options: object) -> Any:
        def convert(value: Any) -> Any:
            return copy.copy(value) if isinstance(value, LookAlike) else default(value)

        return make_encoder(markers, convert, *options)

    vars(json.encoder)["c_make_encoder"] = make_encoder and make
