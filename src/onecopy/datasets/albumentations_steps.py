"""Albumentations' transforms as a dataset's `transform`. The library is never imported."""

from __future__ import annotations

import os
import weakref

import torch

from onecopy.identity.draws.generators import PrivateGenerators
from onecopy.system.processes import is_worker
from onecopy.workers.worker import is_our_worker

_seeded: weakref.WeakValueDictionary[tuple[int, int], object] = weakref.WeakValueDictionary()  # by pid and id


def takes_array_by_name(transform: object) -> bool:
    """A subclass with a `__call__` of its own may take anything, and is called as other transforms are."""
    call = transform.__class__.__call__  # Not by `type`: what `fuse` returns gives the original's class.
    return str(getattr(call, "__module__", "")).startswith("albumentations.")


def vary_in_worker(transform: object) -> None:
    """Seed a transform's own generators from torch's, once in each of `DataLoader`'s workers.

    All workers of all epochs start from copies of the same state. `Loader` seeds them for each batch itself.
    """
    if not is_worker() or is_our_worker() or (key := (os.getpid(), id(transform))) in _seeded:
        return
    _seeded[key] = transform
    if getattr(transform, "seed", None) is None:
        PrivateGenerators(transform).seed(int(torch.randint(2**62, (), device="cpu")))
