"""The evidence of `cache` and `loader=` in format 2: a source's code, settings and files.

Each fact has a label, such as `.config.root`. Only what the loading code reads counts, so that a `rank` or a
run's output folder makes no second cache. Where no probe loads, every attribute counts.
"""

from __future__ import annotations

import dataclasses
import enum
import io
import os
import re
import types
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision.datasets.vision import StandardTransform

from onecopy.attributes import attributes, is_a, package_of
from onecopy.identity.bytecode import names_in
from onecopy.identity.definitions import is_users_module
from onecopy.identity.hashing import PATH_MAX, UnstableValueError, fingerprint, values_read
from onecopy.memory.stores.blob import is_shared
from onecopy.migrations.format_2.code import ReachedCode, reached_code
from onecopy.samples import SCALARS
from onecopy.system.open_files import file_behind
from onecopy.system.patches import unhooked

IDLE_IN_A_STEP = ("seed", "training")  # Neither bears on a step that draws nothing.
_DEEPEST = 8
_MOST_NAMED_ITEMS, _MOST_LISTED_ITEMS = 128, 8
_ENTRIES = ("__getitem__", "__len__", "__call__", "forward")
_MUTATORS = frozenset({"append", "add", "extend", "update", "setdefault", "pop", "clear", "insert"})
_STEP_PACKAGES = ("torchvision", "albumentations", "monai", "timm")
_OUR_ATTRIBUTES = ("__wrapped__", "_source", "_transform", "_sample_transform", "transform", "root")
_OF_A_PROCESS = re.compile(r"(^|_)(rank|device|pid)$", re.IGNORECASE)
_OF_A_LOG = re.compile(r"(^|_)log(s|ger)?(_?(file|path|dir|folder|name))?$", re.IGNORECASE)
_ROWS = (tuple, list, dict, os.PathLike, np.generic, np.ndarray, torch.Tensor, types.SimpleNamespace)


class Evidence:
    """The facts about an object. Gathering them runs none of its loading code."""

    def __init__(
        self,
        root: object,
        *,
        skipping: Iterable[object] = (),
        thorough: bool = False,
        keyed: Iterable[object] = (),
    ) -> None:
        """`keyed` are the tables that the key has already."""
        self.facts: dict[str, object] = {}
        self._thorough = thorough
        self._skipped = list(skipping)
        self._keyed = set(map(id, keyed))
        self._words: set[object] = set()  # the names and texts in the user's code so far
        self._seen: dict[tuple[int, tuple[str, ...]], object] = {}
        self._visit("", root, _DEEPEST)

    def changed_in(self, later: Evidence) -> set[str]:
        """Return the labels of the facts that differ, such as a counter's after some loads."""
        return {
            label for label in self.facts | later.facts if self.facts.get(label) != later.facts.get(label)
        }

    def without(self, labels: set[str]) -> dict[str, object]:
        prefixes = tuple(f"{label}[" for label in labels)
        return {
            label: fact
            for label, fact in sorted(self.facts.items())
            if label not in labels and not label.startswith(prefixes)
        }

    def _visit(self, label: str, value: Any, depth: int, chain: tuple[str, ...] = ()) -> None:
        """Note a value. `chain` holds the attributes that the code goes on to read from it."""
        kind = type(value)
        if value is None or not depth or any(value is each for each in self._skipped):
            return
        if issubclass(kind, str | os.PathLike):
            if not self._note_path(label, value, must_exist=False):
                self.facts[label] = str(value)
        elif kind in SCALARS or issubclass(kind, bytes | np.generic | enum.Enum | range):
            self.facts[label] = fingerprint(value) if kind is bytes else str(value)
        elif issubclass(kind, dict) and chain and chain[0] in value:  # a dict that reads as attributes
            self._visit_named(label, chain[0], value[chain[0]], depth, chain[1:])
        elif issubclass(kind, list | tuple | set | frozenset | dict) and not issubclass(kind, Dataset):
            if not chain or chain[0] not in _MUTATORS:
                self._visit_container(label, value, depth)
        elif (id(value), chain[:1]) not in self._seen or len(chain) > 1:
            self._seen[id(value), chain[:1]] = value
            self._visit_object(label, value, depth - 1, chain)

    def _visit_named(
        self, label: str, name: str, value: object, depth: int, chain: tuple[str, ...] = ()
    ) -> None:
        if not _OF_A_LOG.search(name) and (self._thorough or not _OF_A_PROCESS.search(name)):
            self._visit(f"{label}[{name}]", value, depth, chain)

    def _visit_container(self, label: str, value: Any, depth: int) -> None:
        is_dict = isinstance(value, dict)
        self.facts[label] = len(value)
        first = next(iter(value.values() if is_dict else value), None)
        if is_dict and len(value) <= _MOST_NAMED_ITEMS and all(type(key) is str for key in value):
            for name, item in value.items():
                self._visit_named(label, name, item, depth - 1)
        elif isinstance(value, list | tuple) and len(value) <= _MOST_LISTED_ITEMS:
            for position, item in enumerate(value):
                self._visit(f"{label}[{position}]", item, depth - 1)
        elif is_dict and not _is_row(first):  # Its open files, say.
            del self.facts[label]
        else:
            if _is_row(first):
                self.facts[label] = len(value), self._digest(value)
            if isinstance(value, list | tuple):
                self._visit(f"{label}[0]", first, depth - 1)

    def _digest(self, table: Any) -> str:
        if id(table) in self._keyed:
            return ""
        with suppress(UnstableValueError):  # Its rows hold themselves.
            is_dict = isinstance(table, dict)  # whose order may be a set's, which differs between ranks
            return fingerprint(sorted(table.items(), key=lambda item: repr(item[0])) if is_dict else table)
        return ""

    def _visit_object(self, label: str, value: Any, depth: int, chain: tuple[str, ...]) -> None:
        value = unhooked(value)
        kind, held = type(value), attributes(value)
        if kind is types.FunctionType:
            self._visit_code(label, _code_of_function(value), depth)
        elif kind is types.MethodType:
            self._visit(label, value.__self__, depth + 1, (getattr(value.__func__, "__name__", "__call__"),))
        elif kind is partial:
            self._visit(label, [value.func, value.args, value.keywords], depth)
        elif kind is StandardTransform:
            self._visit(f"{label}[transform]", value.transform, depth)
            self._visit(f"{label}[target_transform]", value.target_transform, depth)
        elif issubclass(kind, type):
            if is_users_module(value.__module__):
                self._visit_members(label, value, vars(value), ("__init__", *_ENTRIES, *chain[:1]), depth)
        elif is_shared(value):
            self.facts[label] = self._digest(value)
        elif "__wrapped__" in held or package_of(kind) == "onecopy":
            for name in _OUR_ATTRIBUTES:
                self._visit(f"{label}[{name}]", held.get(name), depth)
        elif issubclass(kind, np.ndarray | torch.Tensor) or package_of(kind) == "pandas":
            self._visit_table(label, value)
        elif chain and chain[0] in held:
            self._visit_named(label, chain[0], held[chain[0]], depth, chain[1:])
        elif not label or issubclass(kind, Dataset) or is_users_module(kind.__module__):
            self._visit_members(label, kind, held, (*_ENTRIES, *chain[:1]), depth)
        elif kind is not types.ModuleType:
            self._visit_library_object(label, value, held, depth)

    def _visit_members(self, label: str, kind: type, held: Any, entries: tuple[str, ...], depth: int) -> None:
        code = reached_code(kind, *entries)
        self._visit_code(f"{label}[{entries[-1]}]", code, depth)
        for name, *rest in sorted(code.reads):
            owners = (held, *map(vars, kind.__mro__))
            value = next((owner[name] for owner in owners if name in owner), None)
            if name not in code.writes and (name in held or not hasattr(type(value), "__get__")):
                self._visit_named(label, name, value, depth, tuple(rest))
        # As in `helper(self)`, or `config = self.config`: no chain shows what is then read of it.
        is_passed_on, read = code.passes_self or not code.functions, {name for name, *_ in code.reads}
        for name, value in sorted(held.items()):
            if name in code.writes or name.startswith("__") or is_of_a_process(name):
                continue
            if self._thorough or (is_passed_on and name in self._words and name not in read):
                self._visit_named(label, name, value, depth)
            else:
                self._note_path(f"{label}[{name}]", value, must_exist=True)

    def _visit_code(self, label: str, code: ReachedCode, depth: int) -> None:
        """Note the user's own functions and their constants. A library's upgrade keeps its caches."""
        for number, function in enumerate(code.functions):
            if is_users_module(function.__module__):
                here = f"{label}({number})"
                self.facts[here] = fingerprint(function.__code__)
                self._words.update(names_in(function.__code__), function.__code__.co_consts)
                self._visit(f"{here}[defaults]", [function.__defaults__, function.__kwdefaults__], depth)
                for name, value in values_read(function).items():
                    if type(value) is types.ModuleType and is_users_module(value.__name__):
                        for inner in names_in(function.__code__):
                            self._visit_named(f"{here}[{name}]", inner, vars(value).get(inner), depth)
                    elif name != "closure __class__":
                        self._visit_global(here, name.removeprefix("closure "), value, function, depth)

    def _visit_global(
        self, label: str, name: str, value: object, reader: types.FunctionType, depth: int
    ) -> None:
        names = names_in(reader.__code__)
        if isinstance(value, list | set | dict) and not _MUTATORS.isdisjoint(names) and not value:
            return
        held = vars(value) if isinstance(value, type) else attributes(value)
        # The attributes that the code may read from it, as in `args.size` or `Config.ROOT`.
        chains = [(each,) for each in names if each in held or hasattr(type(value), each)]
        for chain in chains if chains and held and not callable(value) else [()]:
            self._visit_named(label, name, value, depth, chain)
        if isinstance(value, type) and is_users_module(value.__module__):
            for (each,) in chains:
                self._visit_named(f"{label}[{name}]", each, getattr(value, each, None), depth)

    def _visit_table(self, label: str, table: Any) -> None:
        with suppress(Exception):  # An empty table, or one on a GPU.
            if isinstance(table, np.memmap):
                self._note_path(label, table.filename, must_exist=False)
                return
            if hasattr(table, "iloc") or table.dtype in (object, np.dtype("U")) or str(table.dtype)[1] == "U":
                row = (
                    table.iloc[:1, :_MOST_NAMED_ITEMS]
                    if table.ndim == 2 and hasattr(table, "iloc")
                    else table[:1]
                )
                for position, value in enumerate(np.asarray(row, object).reshape(-1)[:_MOST_NAMED_ITEMS]):
                    self._note_path(f"{label}[{position}]", value, must_exist=False)
                self.facts[label] = self._digest(table)
            elif not (isinstance(table, torch.Tensor) and table.is_shared()):  # That is a counter or flag.
                self.facts[label] = self._digest(table)

    def _visit_library_object(self, label: str, value: Any, held: dict[str, Any], depth: int) -> None:
        kind = type(value)
        self.facts[label] = getattr(value, "__name__", "") if not held and callable(value) else kind.__name__
        if not (is_a(value, io.IOBase) and (value.closed or value.writable())):  # That is a log.
            self._note_path(f"{label}[file]", file_behind(value), must_exist=False)
        is_step = callable(value) and package_of(kind) in _STEP_PACKAGES
        for name, item in sorted(held.items()):
            is_setting = type(item) is not dict and name[0] != "_" and name not in IDLE_IN_A_STEP
            is_option = kind.__name__.endswith("Namespace") and (self._thorough or name in self._words)
            if is_setting and (is_step or is_option):
                self._visit_named(label, name, item, depth)
            elif name in ("root", "path"):
                self._note_path(f"{label}[{name}]", item, must_exist=False)

    def _note_path(self, label: str, value: object, *, must_exist: bool) -> bool:
        """Note where a path leads. One with a slash counts before its file exists, so that ranks agree."""
        text = os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""
        if not 0 < len(text) < PATH_MAX or "\0" in text or "\n" in text or "://" in text:
            return False
        if text.endswith(".log"):
            return True
        if not (("/" in text and not must_exist) or os.path.exists(text)):
            return False
        self.facts[label] = os.path.realpath(text)
        return True


def _is_row(value: object) -> bool:
    """Tell a table's row from a step, a dataset or an open file."""
    kind = type(value)
    is_data = kind in SCALARS or issubclass(kind, _ROWS) or dataclasses.is_dataclass(kind)
    return (is_data or package_of(kind) == "pandas") and not (callable(value) or issubclass(kind, Dataset))


def is_of_a_process(name: str) -> bool:
    """Tell by its name an attribute that differs between processes and changes no sample."""
    return bool(_OF_A_PROCESS.search(name) or _OF_A_LOG.search(name))


def _code_of_function(function: types.FunctionType) -> ReachedCode:
    return reached_code(None, function) if is_users_module(function.__module__) else ReachedCode([function])
