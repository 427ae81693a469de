"""Which code a method runs, and which attributes of `self` that code reads, as far as bytecode shows."""

from __future__ import annotations

import types
from dataclasses import dataclass, field

from onecopy.attributes import package_of
from onecopy.identity.definitions import wrapped_by
from onecopy.identity.hashing import fingerprint, values_read
from onecopy.migrations.format_2.bytecode import variable_uses
from onecopy.system.patches import unhooked


@dataclass
class ReachedCode:
    """The code that some methods of a class may run.

    It follows `self.method`, `super().method`, properties, decorators, and functions of the same package
    that the code names. It does not follow other objects' methods, or other libraries.
    """

    functions: list[types.FunctionType] = field(default_factory=list)
    reads: set[tuple[str, ...]] = field(default_factory=set)  # `self.config.size` is ("config", "size")
    writes: set[str] = field(default_factory=set)  # the attributes of `self` that it assigns
    passes_self: bool = False  # as in `helper(self)` or `getattr(self, name)`: it may read any attribute

    def digest(self) -> str:
        """Digest the instructions, constants and defaults, but not the values of globals or attributes."""
        return fingerprint(
            [
                (function.__code__, function.__defaults__, function.__kwdefaults__)
                for function in self.functions
            ]
        )


def reached_code(kind: type | None, *methods: object) -> ReachedCode:
    """Follow some methods of a class, each given by name or as a function. Plain functions have no class."""
    follower = _Follower(kind)
    for method in methods:
        if isinstance(method, str):
            follower.follow_name(method)
        else:
            follower.follow(method, has_self=kind is not None)
    return follower.reached


class _Follower:
    def __init__(self, kind: type | None) -> None:
        self.reached = ReachedCode()
        self._classes = kind.__mro__ if kind else ()
        self._seen: set[tuple[int, bool]] = set()

    def follow_name(self, name: str, *, overridden_too: bool = False) -> None:
        definitions = [vars(kind)[name] for kind in self._classes if name in vars(kind)]
        for definition in definitions if overridden_too else definitions[:1]:
            self.follow(definition, has_self=not isinstance(definition, staticmethod))

    def follow(self, definition: object, *, has_self: bool) -> None:
        definition = unhooked(definition)
        if (id(definition), has_self) in self._seen:
            return
        self._seen.add((id(definition), has_self))
        inner = wrapped_by(definition)
        if isinstance(definition, types.FunctionType) and package_of(definition) != "onecopy":
            self._follow_function(definition, has_self=has_self and inner is None)
        if inner is not None:
            self.follow(inner, has_self=has_self)

    def _follow_function(self, function: types.FunctionType, *, has_self: bool) -> None:
        code = function.__code__
        if function not in self.reached.functions:
            self.reached.functions.append(function)
        if has_self and code.co_argcount:
            self._follow_self(code)
        elif has_self:  # It comes in `*args`.
            self.reached.passes_self = True
        for value in values_read(function).values():
            is_code = isinstance(value, types.FunctionType) or wrapped_by(value) is not None
            if is_code and package_of(value) == package_of(function):
                self.follow(value, has_self=False)

    def _follow_self(self, code: types.CodeType) -> None:
        if "super" in code.co_names:  # Before Python 3.12, nothing marks the name that follows `super()`.
            for name in code.co_names:
                self.follow_name(name, overridden_too=True)
        for is_global, (variable, *chain), is_write in variable_uses(code):
            if is_global or variable != code.co_varnames[0]:
                continue
            if is_write:
                self.reached.writes.update(chain[:1])
            elif chain:
                self._note_read(tuple(chain))
            else:
                self.reached.passes_self = True
                for name in ("__len__", "__getitem__", "__call__"):
                    self.follow_name(name)

    def _note_read(self, chain: tuple[str, ...]) -> None:
        if chain[0] == "__dict__":
            self.reached.passes_self = True
        elif chain[0] == "__class__" and chain[1:]:
            self._note_read(chain[1:])
        else:
            self.reached.reads.add(chain)
            self.follow_name(chain[0])
