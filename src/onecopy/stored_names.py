"""The names under which stored data knows our classes and functions, whatever module holds them.

Records and `torch.save` files hold pickles, and a pickle names a module. Keys hold such names too. So a
stored name never changes. Those that only earlier releases wrote are in `migrations/old_names.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

# Stored name: today's name. All lie below `onecopy`.
STORED = {
    "containers.shared_dict._Items": "sharing.containers.shared_dict._Items",
    "containers.shared_dict._Keys": "sharing.containers.shared_dict._Keys",
    "containers.shared_dict._Values": "sharing.containers.shared_dict._Values",
    "datasets.cached.CachedDataset": "CachedDataset",
    "datasets.cached.cache": "cache",
    "datasets.editable.EditableList": "datasets.images.rows.EditableList",
    "datasets.image_folder.ImageFolder": "ImageFolder",
    "datasets.image_list.ImageList": "ImageList",
    "datasets.image_stores.ImageStore": "datasets.images.image_store.ImageStore",
    "datasets.images.image_list.NoClassesError": "datasets.images.image_list.NoClassesError",
    "datasets.images.pickling.SavedCache": "datasets.images.pickling.SavedCache",
    "datasets.result_images._from_jpeg": "results.images._from_jpeg",
    "datasets.statistics.Stats": "datasets.statistics.Stats",
    "datasets.statistics.stats": "stats",
    "datasets.warming.warm": "warm",
    "diagnostics.audit.findings.audit": "audit",
    "diagnostics.report.Finding": "cli.diagnostics.audit.report.Finding",
    "diagnostics.report.Report": "cli.diagnostics.audit.report.Report",
    "loading.epochs.InOrder": "loader.samplers.default.InOrder",
    "loading.epochs.Shuffled": "loader.samplers.default.Shuffled",
    "loading.loader.Loader": "Loader",
    "loading.machine_sampler.MachineSampler": "MachineSampler",
    "loading.prepared.PreparedLoader": "loader.prepared.PreparedLoader",
    "loading.samplers.DistributedSampler": "DistributedSampler",
    "memoization.memoize.Memoized": "Memoized",
    "memoization.memoize.memoize": "memoize",
    "sharing.codec._array": "memory.codec._array",
    "sharing.codec._frames": "memory.codec._frames",
    "sharing.codec._image": "memory.codec._image",
    "sharing.codec._tensor": "memory.codec._tensor",
    "sharing.file_lists.read_file_list": "read_file_list",
    "sharing.once.Once": "results.once.once.Once",
    "sharing.once.once": "once",
    "sharing.share.share": "share",
    "sharing.shared_dict.SharedDict": "SharedDict",
    "sharing.shared_frame._from_arrow": "sharing.containers.buffer_pickles._from_arrow",
    "sharing.shared_list.SharedList": "SharedList",
    "text.Explanation": "text.Explanation",
}
# Keys alone know these classes so. In a pickle, each name stands for an earlier class.
_IN_KEYS = (
    "datasets.image_cache.CustomLoaderCache",
    "datasets.image_cache.ImageCache",
    "datasets.source.CachedSource",
)
# Keys know all else in these folders, such as a shared dict's methods, by the folder's stored name.
_FOLDERS_IN_KEYS = {
    "onecopy.sharing.containers": "onecopy.containers",
    "onecopy.transforms.imaging": "onecopy.imaging",
}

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
    if module.partition(".")[0] == _PACKAGE and name in _BY_OWN_NAME:
        return _BY_OWN_NAME[name]
    folder, dot, file = module.rpartition(".")
    return f"{_FOLDERS_IN_KEYS.get(folder, folder)}{dot}{file}.{name}"


def look_up(name: str) -> Any:
    """Return what has a name below `onecopy` today."""
    home, _, last = f"{_PACKAGE}.{name}".rpartition(".")
    return getattr(import_module(home), last)


def former_names(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module in which stored data looks for a name that is not there."""
    return partial(_find, module)


def _find(module: str, name: str) -> Any:
    if (stored := f"{module}.{name}".partition(".")[2]) in STORED:
        return vars(sys.modules[module]).setdefault(name, look_up(STORED[stored]))  # Each hit asks again.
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
        vars(module)["__getattr__"] = former_names(module.__name__)


sys.meta_path.append(_StoredModules())
