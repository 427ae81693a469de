"""The names under which stored data knows our classes and functions, whatever module holds them today.

Kept caches and `torch.save` files hold pickles, and a pickle names a module. Keys hold such names too.
New pickles name `onecopy.ImageFolder` and its like, which no move can break. This file keeps older ones
readable: a stored name never changes, and is never removed. All names here lie below `onecopy`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# Stored name: today's name.
MOVED = {
    "datasets.cached.CachedDataset": "CachedDataset",
    "datasets.cached.cache": "cache",
    "datasets.image_folder.ImageFolder": "ImageFolder",
    "datasets.image_list.ImageList": "ImageList",
    "datasets.result_images._from_jpeg": "datasets.result_images._from_jpeg",
    "datasets.statistics.stats": "stats",
    "datasets.warming.warm": "warm",
    "diagnostics.report.Finding": "diagnostics.audit.report.Finding",
    "diagnostics.report.Report": "diagnostics.audit.report.Report",
    "loading.epochs.InOrder": "samplers.default.InOrder",
    "loading.epochs.Shuffled": "samplers.default.Shuffled",
    "loading.loader.Loader": "Loader",
    "loading.machine_sampler.MachineSampler": "MachineSampler",
    "loading.samplers.DistributedSampler": "DistributedSampler",
    "memoization.memoize._restore": "memoization.memoize._restore",
    "sharing.codec._array": "serialization.codec._array",
    "sharing.codec._image": "serialization.codec._image",
    "sharing.codec._tensor": "serialization.codec._tensor",
    "sharing.file_lists.read_file_list": "read_file_list",
    "sharing.once.Once": "sharing.once.Once",
    "sharing.once.once": "once",
    "sharing.share.share": "share",
    "sharing.shared_dict.SharedDict": "SharedDict",
    "sharing.shared_frame._from_arrow": "containers.shared_frame._from_arrow",
    "sharing.shared_list.SharedList": "SharedList",
}

# Private classes that old pickles name. Each loads as a `Retired`, for its owner's `__setstate__` to read.
RETIRED = {
    "datasets.editable.EditableList",
    "datasets.edits.SettingsWatch",
    "datasets.edits.TableWatch",
    "datasets.files.FileTable",
    "datasets.image_cache.CustomLoaderCache",
    "datasets.image_cache.ImageCache",
    "datasets.image_dataset.ImageOptions",
    "datasets.image_dataset._Loading",
    "datasets.image_stores.ImageForm",
    "datasets.source.CachedSource",
    "datasets.source.SourceCache",
    "datasets.splitting.Call",
    "datasets.splitting.Observer",
    "datasets.splitting.Split",
    "imaging.forms.Form",
    "loading.buffers.Buffers",
    "loading.device.Destination",
    "loading.permutation.Permutation",
    "loading.samplers.Progress",
}

# Methods of those that old pickles look up, since something held them bound.
_RETIRED_METHODS = {"datasets.files.FileTable": ["index"]}

_PACKAGE = "onecopy"
_BY_OWN_NAME = {name.rpartition(".")[2]: f"{_PACKAGE}.{name}" for name in RETIRED} | {
    today.rpartition(".")[2]: f"{_PACKAGE}.{stored}" for stored, today in MOVED.items()
}
_MODULES = {
    ".".join([_PACKAGE, *name.split(".")[:depth]])
    for name in [*MOVED, *RETIRED]
    for depth in range(1, name.count(".") + 1)
}


class Retired:
    """What an old pickle holds of an object whose class is gone: its attributes, and no behavior.

    `arguments` are those that the pickle gave its constructor, such as a named tuple's fields. The name of
    its class is the old one.
    """

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: object) -> Retired:
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        for attributes in state if isinstance(state, tuple) else [state]:  # Slots come second.
            vars(self).update(attributes or {})


def public(definition: T) -> T:
    """Make pickles name a class as users do, such as `onecopy.ImageFolder`."""
    definition.__module__ = _PACKAGE
    return definition


def pickled_by_stored_name(definition: T) -> T:
    """Make new pickles name a private function as the stored ones do."""
    named: Any = definition
    named.__module__ = _BY_OWN_NAME[named.__name__].rpartition(".")[0]
    return definition


def stored_name(module: str, name: str) -> str:
    """Return the name that a key uses for a class or function. Other people's stay as they are."""
    is_ours = module.partition(".")[0] == _PACKAGE
    return _BY_OWN_NAME[name] if is_ours and name in _BY_OWN_NAME else f"{module}.{name}"


def former_names(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module that still exists, but has lost a name that is listed here."""
    return partial(_find, module)


@cache
def _find(module: str, name: str) -> Any:
    stored = f"{module}.{name}".removeprefix(f"{_PACKAGE}.")
    if stored in RETIRED:
        return type(
            name, (Retired,), {"__module__": module, **dict.fromkeys(_RETIRED_METHODS.get(stored, ()))}
        )
    if stored not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, today = f"{_PACKAGE}.{MOVED[stored]}".rpartition(".")
    return getattr(import_module(home), today)


class _FormerModules(MetaPathFinder, Loader):
    """Supplies the modules that only stored data imports. `torch.load` has no other hook for them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = former_names(module.__name__)


sys.meta_path.append(_FormerModules())
