"""The names under which stored data knows our classes and functions, whatever module holds them.

Records and `torch.save` files hold pickles, and a pickle names a module. Keys hold such names too. So a
stored name never changes. Those that only earlier releases wrote are in `migrations/old_names.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# Stored name: today's name. All lie below `onecopy`.
STORED = {
    "datasets.cached.CachedDataset": "CachedDataset",
    "datasets.cached.cache": "cache",
    "datasets.image_folder.ImageFolder": "ImageFolder",
    "datasets.image_list.ImageList": "ImageList",
    "datasets.image_stores.ImageStore": "datasets.images.image_store.ImageStore",
    "datasets.result_images._from_jpeg": "results.images._from_jpeg",
    "datasets.statistics.stats": "stats",
    "datasets.warming.warm": "warm",
    "loading.epochs.InOrder": "loader.samplers.default.InOrder",
    "loading.epochs.Shuffled": "loader.samplers.default.Shuffled",
    "loading.loader.Loader": "Loader",
    "loading.machine_sampler.MachineSampler": "MachineSampler",
    "loading.samplers.DistributedSampler": "DistributedSampler",
    "memoization.memoize.Memoized": "Memoized",
    "memoization.memoize.memoize": "memoize",
    "sharing.codec._array": "memory.codec._array",
    "sharing.codec._image": "memory.codec._image",
    "sharing.codec._tensor": "memory.codec._tensor",
    "sharing.file_lists.read_file_list": "read_file_list",
    "sharing.once.Once": "results.once.once.Once",
    "sharing.once.once": "once",
    "sharing.share.share": "share",
    "sharing.shared_dict.SharedDict": "SharedDict",
    "sharing.shared_frame._from_arrow": "sharing.containers.shared_frame._from_arrow",
    "sharing.shared_list.SharedList": "SharedList",
}
# Keys alone know these classes so. In a pickle, each name stands for an earlier class.
_IN_KEYS = (
    "datasets.editable.EditableList",
    "datasets.image_cache.CustomLoaderCache",
    "datasets.image_cache.ImageCache",
    "datasets.source.CachedSource",
)

_PACKAGE = "onecopy"
_BY_OWN_NAME = {name.rpartition(".")[2]: f"{_PACKAGE}.{name}" for name in [*STORED, *_IN_KEYS]}


def public(definition: T) -> T:
    """Make pickles name a class or function as users do, such as `onecopy.ImageFolder`."""
    definition.__module__ = _PACKAGE
    return definition


def pickled_by_stored_name(definition: T) -> T:
    """Make pickles name a private class or function as `STORED` does."""
    named: Any = definition
    named.__module__ = _BY_OWN_NAME[named.__name__].rpartition(".")[0]
    return definition


def stored_name(module: str, name: str) -> str:
    """Return the name that a key uses for a class or function. Other people's stay as they are."""
    is_ours = module.partition(".")[0] == _PACKAGE
    return _BY_OWN_NAME[name] if is_ours and name in _BY_OWN_NAME else f"{module}.{name}"


def look_up(name: str) -> Any:
    """Return what has a name below `onecopy` today."""
    home, _, last = f"{_PACKAGE}.{name}".rpartition(".")
    return getattr(import_module(home), last)


def _find(module: str, name: str) -> Any:
    if (stored := f"{module}.{name}") in STORED:
        return look_up(STORED[stored])
    if name.startswith("__"):  # Tools ask every module for these.
        raise AttributeError(name)
    from onecopy.migrations import old_names

    return old_names.find(stored)


class _StoredModules(MetaPathFinder, Loader):
    """Supplies the modules that only stored data imports. `torch.load` has no other hook for them."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != _PACKAGE:
            return None
        if not any(stored.startswith(f"{module}.") for stored in STORED):
            from onecopy.migrations import old_names

            if not old_names.has_module(module):
                return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.partition(".")[2])


sys.meta_path.append(_StoredModules())
