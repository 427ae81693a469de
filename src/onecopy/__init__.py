"""One copy of a PyTorch dataset in RAM per machine, shared by every rank and every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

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
    "once",
    "read_file_list",
    "share",
    "stats",
    "warm",
]

# Names load on first use, so that the command line and `share` do not pay for importing torch.
_HOMES = {
    "CachedDataset": "datasets.cached",
    "DistributedSampler": "loading.samplers",
    "ImageFolder": "datasets.image_folder",
    "ImageList": "datasets.image_list",
    "Loader": "loading.loader",
    "MachineSampler": "loading.machine_sampler",
    "SharedDict": "sharing.shared_dict",
    "SharedList": "sharing.shared_list",
    "audit": "diagnostics.audit",
    "cache": "datasets.cached",
    "once": "sharing.once",
    "read_file_list": "sharing.file_lists",
    "share": "sharing.share",
    "stats": "datasets.statistics",
    "warm": "datasets.warming",
}

if TYPE_CHECKING:
    from onecopy.datasets.cached import CachedDataset, cache
    from onecopy.datasets.image_folder import ImageFolder
    from onecopy.datasets.image_list import ImageList
    from onecopy.datasets.statistics import stats
    from onecopy.datasets.warming import warm
    from onecopy.diagnostics.audit import audit
    from onecopy.loading.loader import Loader
    from onecopy.loading.machine_sampler import MachineSampler
    from onecopy.loading.samplers import DistributedSampler
    from onecopy.sharing.file_lists import read_file_list
    from onecopy.sharing.once import once
    from onecopy.sharing.share import share
    from onecopy.sharing.shared_dict import SharedDict
    from onecopy.sharing.shared_list import SharedList
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onecopy' has no attribute {name!r}")
        require_linux()
        value = globals()[name] = getattr(import_module(f"onecopy.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
