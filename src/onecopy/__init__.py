"""One copy of a PyTorch dataset in RAM per machine, shared by every rank and every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

from onecopy import stored_names  # noqa: F401 (it lets stored data find our classes)
from onecopy.errors import (
    ArgumentError,
    ClusterError,
    MissingError,
    OnecopyError,
    OnecopyWarning,
    OutOfRangeError,
    RandomSourceError,
    ReadOnlyError,
    SampleError,
    StorageError,
    UnsupportedError,
    require_linux,
)

__all__ = [
    "ArgumentError",
    "CachedDataset",
    "ClusterError",
    "DistributedSampler",
    "ImageFolder",
    "ImageList",
    "Loader",
    "MachineSampler",
    "Memoized",
    "MissingError",
    "OnecopyError",
    "OnecopyWarning",
    "OutOfRangeError",
    "RandomSourceError",
    "ReadOnlyError",
    "SampleError",
    "Shards",
    "SharedDict",
    "SharedList",
    "StorageError",
    "UnsupportedError",
    "audit",
    "cache",
    "fuse",
    "install",
    "memoize",
    "once",
    "read_file_list",
    "share",
    "stats",
    "warm",
]

# Names load on first use, so that the command line and `share` do not pay for importing torch.
_HOMES = {
    "CachedDataset": "results.cached.dataset",
    "DistributedSampler": "loader.samplers.distributed",
    "ImageFolder": "datasets.images.image_folder",
    "ImageList": "datasets.images.image_list",
    "Loader": "loader.loader",
    "MachineSampler": "loader.samplers.machine",
    "Memoized": "results.memoized.memoize",
    "Shards": "datasets.shards.shards",
    "SharedDict": "sharing.containers.shared_dict",
    "SharedList": "sharing.containers.shared_list",
    "audit": "cli.diagnostics.audit.findings",
    "cache": "results.cached.cache",
    "fuse": "transforms.fused",
    "install": "hooks.installation",
    "memoize": "results.memoized.memoize",
    "once": "results.once.once",
    "open": "readers.files.opening",  # not in `__all__`, where `import *` would hide Python's own
    "read_file_list": "storage.file_lists.reading",
    "share": "sharing.share",
    "stats": "datasets.statistics",
    "warm": "fill.warming",
}

if TYPE_CHECKING:
    from onecopy.cli.diagnostics.audit.findings import audit
    from onecopy.datasets.images.image_folder import ImageFolder
    from onecopy.datasets.images.image_list import ImageList
    from onecopy.datasets.shards.shards import Shards
    from onecopy.datasets.statistics import stats
    from onecopy.fill.warming import warm
    from onecopy.hooks.installation import install
    from onecopy.loader.loader import Loader
    from onecopy.loader.samplers.distributed import DistributedSampler
    from onecopy.loader.samplers.machine import MachineSampler
    from onecopy.readers.files.opening import open as open
    from onecopy.results.cached.cache import cache
    from onecopy.results.cached.dataset import CachedDataset
    from onecopy.results.memoized.memoize import Memoized, memoize
    from onecopy.results.once.once import once
    from onecopy.sharing.containers.shared_dict import SharedDict
    from onecopy.sharing.containers.shared_list import SharedList
    from onecopy.sharing.share import share
    from onecopy.storage.file_lists.reading import read_file_list
    from onecopy.transforms.fused import fuse
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onecopy' has no attribute {name!r}")
        require_linux()
        value = globals()[name] = getattr(import_module(f"onecopy.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "open"]
