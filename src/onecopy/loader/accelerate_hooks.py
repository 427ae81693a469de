"""Hooks by which Accelerate keeps a `Loader`, where it would build a plain `DataLoader` in its place.

They are put in once a `Loader` and Accelerate are in one process, and pass on every other loader.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from onecopy.loader.loader import Loader
from onecopy.loader.prepared import PreparedLoader, prepare
from onecopy.system.patches import Function, Patches

_PATCHES = Patches()


@cache
def hook_accelerate() -> None:
    _PATCHES.hold()


@_PATCHES.on_import("accelerate.data_loader")
def _hook_loaders(module: Any) -> None:
    _PATCHES.hook(module, "prepare_data_loader", partial(_by_name, _prepare))
    _PATCHES.hook(module, "skip_first_batches", partial(_by_name, _skip))


@_PATCHES.on_import("accelerate.checkpointing")
def _hook_checkpoints(module: Any) -> None:
    _PATCHES.hook(module, "save_accelerator_state", partial(_by_name, _save))
    _PATCHES.hook(module, "load_accelerator_state", partial(_by_name, _with_states))


def _by_name(hook: Callable[[Function, inspect.BoundArguments], Any], original: Function) -> Function:
    signature = inspect.signature(original)

    def call(*args: object, **kwargs: object) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return original(*args, **kwargs)
        bound.apply_defaults()
        return hook(original, bound)

    return call


def _prepare(original: Function, call: inspect.BoundArguments) -> Any:
    options = dict(call.arguments)
    if isinstance(loader := options.pop("dataloader"), Loader):
        return loader if isinstance(loader, PreparedLoader) else prepare(loader, options, original)
    return original(*call.args, **call.kwargs)


def _skip(original: Function, call: inspect.BoundArguments) -> Any:
    if isinstance(loader := call.arguments["dataloader"], PreparedLoader):
        return loader._skipping(call.arguments["num_batches"])
    return original(*call.args, **call.kwargs)


def _save(original: Function, call: inspect.BoundArguments) -> Any:
    """All ranks would write the same file at once, and rank 0's state serves them all."""
    state = import_module("accelerate").PartialState()
    writes = state.is_local_main_process if call.arguments.get("save_on_each_node") else state.is_main_process
    return _with_states(original, call, takes_part=writes)


def _with_states(original: Function, call: inspect.BoundArguments, *, takes_part: bool = True) -> Any:
    """A stock loader's next shuffle comes back with torch's generator. Ours needs its seed and its epoch."""

    def as_stateful(loader: PreparedLoader) -> object:
        return SimpleNamespace(
            dataset=loader.dataset,
            use_stateful_dataloader=takes_part,
            state_dict=loader._for_checkpoint,
            load_state_dict=loader._from_checkpoint,
        )

    call.arguments["dataloaders"] = [
        as_stateful(each) if isinstance(each, PreparedLoader) else each
        for each in call.arguments["dataloaders"]
    ]
    return original(*call.args, **call.kwargs)
