"""Telling whether a library's class or function is, right now, the one that our step was written for.

A class is known by a digest of all that it can run: its methods, and the functions, kernels and constants
that those name in turn. They are read from the live objects, so a patch counts as a release's edit does, and
versions play no part. `known.txt` has the digests of the releases that the steps are written for.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from importlib import import_module
from importlib.resources import files
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

from xxhash import xxh3_64_hexdigest

from onecopy.attributes import ATOMS, is_a, package_of
from onecopy.identity.definitions import is_users
from onecopy.system.patches import unhooked, unhooked_members
from onecopy.transforms.steps.source_code import read_function

Definition = type | FunctionType

UNKNOWN = "its code is patched, or is from a release that onecopy does not know"

_FOLLOWED = (
    *("torchvision.transforms", "timm.data", "open_clip.transform", "albucore"),
    *(f"albumentations.core.{name}" for name in ("composition", "transforms_interface", "utils")),
    *("albumentations.augmentations", "albumentations.pytorch"),
)
LIBRARIES = ("torchvision", "timm", "open_clip", "albumentations")
_PACKAGES = (*LIBRARIES, "torch", "PIL")
_IDLE_METHODS = ("__repr__", "__annotate__", "__annotate_func__")
_SCHEMA = "InitSchema"  # Albumentations checks arguments by it, and most of it is pydantic's making.
_PILLOW_VERSION = "_PIL_VER"  # the one constant that differs between machines with the same release


class Libraries:
    """The libraries' code at one moment, as far as the classes that have been asked about reach."""

    def __init__(self) -> None:
        self._digests: dict[Definition, str] = {}
        self._tables: dict[int, tuple[Mapping[Any, Any], dict[Any, Any]]] = {}  # each with a copy
        self._globals: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {}  # each with what was read of it
        self._codes: dict[FunctionType, object] = {}
        self._quick: tuple[Any, ...] = [], [], []

    def is_current(self, *, is_thorough: bool) -> bool:
        """Tell whether all that was read is in its place. A thorough look also sees replaced `__code__`."""
        tables, copies, reads = self._quick
        try:
            is_same = tables == copies and all(read(names) == held for read, names, held in reads)
        except Exception:  # A name is gone, or what it holds now cannot be compared.
            return False
        codes = list(self._codes.items()) if is_thorough else ()
        return is_same and all(function.__code__ is code for function, code in codes)

    def digest(self, kind: Definition) -> str:
        if kind not in self._digests:
            met: list[Any] = [kind]  # It grows on the way.
            facts = [(self._class if is_a(each, type) else self._function)(each, met) for each in met]
            tables = list(self._tables.values())
            reads = [(itemgetter(*held), names, held) for names, held in list(self._globals.values())]
            self._quick = (  # In one assignment, since other threads may be reading.
                [table for table, _ in tables],
                [copy for _, copy in tables],
                [(read, names, read(held)) for read, names, held in reads],
            )
            self._digests[kind] = xxh3_64_hexdigest(repr(facts).encode())[:10]
        return self._digests[kind]

    def _class(self, kind: type, met: list[Any]) -> object:
        members: dict[str, dict[int, object]] = {}  # Each name has those that `super()` reaches too.
        for base in filter(_is_followed, kind.__mro__):
            self._tables.setdefault(id(base), (vars(base), dict(vars(base))))
            for name, member in unhooked_members(base).items():
                # Python adds entries such as `__slotnames__`, which differ by its version.
                is_method = callable(member) or is_a(member, classmethod)
                if name == _SCHEMA:
                    continue
                if not name.startswith("__") or (is_method and name not in _IDLE_METHODS):
                    members.setdefault(name, {})[id(member)] = member
        bases = [base.__name__ for base in kind.__mro__]
        return bases, [(name, self._value([*members[name].values()], met)) for name in sorted(members)]

    def _function(self, function: FunctionType, met: list[Any]) -> object:
        code = self._codes[function] = function.__code__
        if (source := read_function(code.co_filename, code)) is None:
            return None
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        named = [
            cells[name].cell_contents if name in cells else self._global(function.__globals__, name, *rest)
            for name, *rest in source.names
        ]
        if kernels := _kernels().get(function):  # Anyone may add one for a type of their own.
            self._tables.setdefault(id(kernels), (kernels, dict(kernels)))
            named += [{kind: each for kind, each in kernels.items() if package_of(kind) in _PACKAGES}]
        return source.digest, self._value([function.__defaults__, function.__kwdefaults__, named], met)

    def _global(self, names: dict[str, Any], name: str, *attributes: str) -> object:
        if name not in names or name == _PILLOW_VERSION or (value := names[name]) is _kernels():
            return None
        self._globals.setdefault(names["__name__"], (names, {name: value}))[1].setdefault(name, value)
        if attributes and is_a(value, ModuleType) and value.__name__.startswith(LIBRARIES):
            return self._global(vars(value), *attributes)
        return value

    def _value(self, value: Any, met: list[Any]) -> object:
        """Describe a value. The library's definitions in it count by their places in `met`."""
        kind = type(value := unhooked(value))
        if kind in ATOMS:
            return value
        if is_a(value, Enum):
            return self._value(value.value, met)
        if is_a(value, (staticmethod, classmethod)):
            return kind.__name__, self._value(value.__func__, met)
        if kind is dict:
            self._tables.setdefault(id(value), (value, dict(value)))
            return [(self._value(key, met), self._value(item, met)) for key, item in list(value.items())]
        if kind in (list, tuple):
            return [self._value(item, met) for item in value]
        if kind in (set, frozenset):
            return sorted(repr(self._value(item, met)) for item in value)
        if kind is partial:
            return self._value([value.func, value.args, [*value.keywords.items()]], met)
        if _is_followed(value):
            if value not in met:
                met.append(value)
            return f"#{met.index(value)}"
        if _home(value).partition(".")[0] in (*_PACKAGES, "functools"):
            wrapped = getattr(value, "__wrapped__", None)  # by a decorator of torch's, or a cache
            return self._value(wrapped, met) if _is_followed(wrapped) else None
        # The rest counts as a missing name does, so that it does not matter what else is installed.
        return "the user's" if is_users(value) or is_users(kind) else None


_now = Libraries()


def libraries(*, is_thorough: bool = False) -> Libraries:
    """Return the same object until something that it has read is patched."""
    global _now
    if not _now.is_current(is_thorough=is_thorough):
        _now = Libraries()
    return _now


def last_libraries() -> Libraries:
    """Return what `libraries` last did, without looking for patches."""
    return _now


def is_known(kind: Definition) -> bool:
    return _now.digest(kind) in known_digests().get(full_name(kind), ())


def definition_of(transform: object) -> Definition:
    """Return what a step is known by: its class, or itself if it is a function."""
    return transform if type(transform) is FunctionType else type(transform)


def full_name(kind: Definition) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


@cache
def known_digests() -> dict[str, list[str]]:
    lines = (files(__package__) / "known.txt").read_text().splitlines()
    return {name: digests for name, *digests in map(str.split, lines) if name != "#"}


@cache
def _kernels() -> Mapping[FunctionType, dict[type, object]]:
    """Return the table from which v2 picks a function's kernel. A function counts only by its own row."""
    with suppress(ImportError, AttributeError):
        return import_module("torchvision.transforms.v2.functional._utils")._KERNEL_REGISTRY  # type: ignore[no-any-return]
    return {}


def _home(value: object) -> str:
    if type(value) is FunctionType:  # By its globals, since `functools.wraps` copies `__module__`.
        return str(value.__globals__.get("__name__"))
    return str((value if is_a(value, type) else type(value)).__module__)


def _is_followed(value: Any) -> bool:
    is_definition = type(value) is FunctionType or (is_a(value, type) and not issubclass(value, Enum))
    return is_definition and _home(value).startswith(_FOLLOWED)
