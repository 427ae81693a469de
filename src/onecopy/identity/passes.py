"""When a pass over a dataset begins, which is when caches look for changes that are costly to see.

A `DataLoader` tells its dataset nothing, and forks its workers before it reads a sample. So once a cache
exists, two of its functions are hooked: the one that starts a pass, and the one that starts it in a worker.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import Any

from onecopy.attributes import instance_dict, package_of
from onecopy.identity.definitions import is_torch_dataset, is_users
from onecopy.system.patches import Function, Patches
from onecopy.system.processes import is_worker

# Each is compared by identity. Workers that are forked as a pass begins keep its `current`, since their
# parent has just looked for changes.
current = object()  # another for each pass
turn = object()  # another for each pass and process
in_worker = 0  # how many passes have reached this process, if it is a worker

listeners: list[Callable[[list[Any]], None]] = []  # Each gets the datasets of a pass.

_PATCHES = Patches()
_is_starting = False


def is_new_worker() -> bool:
    """Tell a worker in its first pass, or before that."""
    return in_worker <= 1 and is_worker()


@contextmanager
def starting(dataset: object, loader: object = None) -> Iterator[None]:
    """Begin a pass. Its workers are to be started inside this context."""
    global current, turn, _is_starting
    current, turn = object(), object()
    _tell(dataset, may_get_any_index=_may_send_any_index(loader))
    _is_starting = True
    try:
        yield
    finally:
        _is_starting = False


def look_at(dataset: object) -> None:
    """Have the caches within a dataset follow its changes, as when a pass begins."""
    global current
    current = object()
    _tell(dataset)


def reach_worker(dataset: object) -> None:
    """Call this in a worker as each pass reaches it, after `worker_init_fn`."""
    global current, turn, in_worker, _is_starting
    if not _is_starting:
        current, turn = object(), object()
    in_worker, _is_starting = in_worker + 1, False
    _tell(dataset)


@cache
def notice_data_loaders() -> None:
    """Have each `DataLoader` announce its passes, from now on."""
    _PATCHES.hold()


@_PATCHES.on_import("torch.utils.data.dataloader")
def _hook_data_loader(module: Any) -> None:
    _PATCHES.hook(module.DataLoader, "__iter__", _announcing_start)
    if fetcher := getattr(sys.modules.get("torch.utils.data._utils.fetch"), "_BaseDatasetFetcher", None):
        _PATCHES.hook(fetcher, "__init__", _announcing_fetcher)


def _announcing_start(original: Function) -> Function:
    def __iter__(loader: Any) -> Any:
        with starting(loader.dataset, loader):
            return original(loader)

    return __iter__


def _announcing_fetcher(original: Function) -> Function:
    def __init__(fetcher: object, dataset: object, *arguments: object, **named: object) -> None:
        if is_worker():
            reach_worker(dataset)
        elif not _is_starting:  # A subclass starts its passes in its own way.
            with starting(dataset):
                pass
        original(fetcher, dataset, *arguments, **named)

    return __init__


def datasets_within(root: object) -> Iterator[Any]:
    """Yield a dataset and those that it holds, each before its attributes are looked at."""
    pending, seen = [root], {}
    while pending:
        if id(dataset := pending.pop()) in seen:
            continue
        seen[id(dataset)] = dataset
        yield dataset
        for value in list(instance_dict(dataset).values()):
            items = (
                value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
            )
            if _is_dataset(type(next(iter(items), None))):
                pending += [item for item in items if _is_dataset(type(item))]


def _tell(root: object, *, may_get_any_index: bool = False) -> None:
    """Call `_begin_pass_` on our datasets within another. One that lies hidden notices at its next read."""
    datasets = []
    for dataset in datasets_within(root):
        datasets.append(dataset)
        if begin := getattr(type(dataset), "_begin_pass_", None):
            begin(dataset)
        if may_get_any_index and (expect := getattr(type(dataset), "_expect_other_indices", None)):
            expect(dataset)
    for listener in listeners:
        listener(datasets)


def _may_send_any_index(loader: Any) -> bool:
    """Tell whether a loader has workers, and a sampler that is not known to give integers."""
    if not getattr(loader, "num_workers", 0):
        return False
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while package_of(type(sampler)) == "torch" and hasattr(sampler, "sampler"):
        sampler = sampler.sampler
    if type(sampler) in (list, tuple, range):
        return not all(isinstance(index, Integral) for index in sampler[:1])
    return package_of(type(sampler)) not in ("torch", "numpy", "onecopy")


def _is_dataset(kind: type) -> bool:
    if not hasattr(kind, "__getitem__") or issubclass(kind, dict | list | tuple):
        return False
    return is_users(kind) or is_torch_dataset(kind)


def _after_fork() -> None:
    global current, turn, in_worker
    current, turn, in_worker = current if _is_starting else object(), object(), 0


os.register_at_fork(after_in_child=_after_fork)
