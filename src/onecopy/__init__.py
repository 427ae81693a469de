"""One copy of a PyTorch dataset in RAM per machine, shared by every rank and every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

from onecopy import stored_names  # noqa: F401 (it lets stored data find our classes)
from onecopy.errors import OnecopyError, OnecopyWarning, RandomSourceError, SampleError, require_linux

__all__ = [
    "CachedDataset",
    "DistributedSampler",
    "ImageFolder",
    "ImageList",
    "Loader",
    "MachineSampler",
    "OnecopyError",
    "OnecopyWarning",
    "RandomSourceError",
    "SampleError",
    "SharedDict",
    "SharedList",
    "audit",
    "cache",
    "fuse",
    "memoize",
    "once",
    "read_file_list",
    "share",
    "stats",
    "warm",
]

# Names load on first use, so that the command line and `share` do not pay for importing torch.
_HOMES = {
    "CachedDataset": "datasets.generic.cached",
    "DistributedSampler": "samplers.distributed",
    "ImageFolder": "datasets.images.image_folder",
    "ImageList": "datasets.images.image_list",
    "Loader": "loading.loader",
    "MachineSampler": "samplers.machine",
    "SharedDict": "containers.shared_dict",
    "SharedList": "containers.shared_list",
    "audit": "diagnostics.audit.findings",
    "cache": "datasets.generic.cached",
    "fuse": "transforms.fused",
    "memoize": "memoization.memoize",
    "once": "sharing.once",
    "read_file_list": "file_lists.reading",
    "share": "sharing.share",
    "stats": "datasets.statistics",
    "warm": "fill.warming",
}

if TYPE_CHECKING:
    from onecopy.containers.shared_dict import SharedDict
    from onecopy.containers.shared_list import SharedList
    from onecopy.datasets.generic.cached import CachedDataset, cache
    from onecopy.datasets.images.image_folder import ImageFolder
    from onecopy.datasets.images.image_list import ImageList
    from onecopy.datasets.statistics import stats
    from onecopy.diagnostics.audit.findings import audit
    from onecopy.file_lists.reading import read_file_list
    from onecopy.fill.warming import warm
    from onecopy.loading.loader import Loader
    from onecopy.memoization.memoize import memoize
    from onecopy.samplers.distributed import DistributedSampler
    from onecopy.samplers.machine import MachineSampler
    from onecopy.sharing.once import once
    from onecopy.sharing.share import share
    from onecopy.transforms.fused import fuse
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onecopy' has no attribute {name!r}")
        require_linux()
        value = globals()[name] = getattr(import_module(f"onecopy.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
