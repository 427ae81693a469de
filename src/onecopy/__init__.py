"""One copy of a PyTorch dataset in RAM per machine, shared by every rank and every worker."""

from importlib import import_module
from typing import TYPE_CHECKING

from onecopy.errors import OnecopyError, OnecopyWarning, RandomSourceError, SampleError, require_linux

__all__ = [
    "OnecopyError",
    "OnecopyWarning",
    "RandomSourceError",
    "SampleError",
]

# Names load on first use, so that the command line and `share` do not pay for importing torch.
_HOMES = {
    "CachedDataset": "datasets.cached",
    "DistributedSampler": "loading.samplers",
    "ImageFolder": "datasets.image_folder",
    "ImageList": "datasets.image_list",
    "Loader": "loading.loader",
    "MachineSampler": "loading.samplers",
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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onecopy' has no attribute {name!r}")
        require_linux()
        value = globals()[name] = getattr(import_module(f"onecopy.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
