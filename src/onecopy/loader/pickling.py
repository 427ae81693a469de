"""A `Loader` in a pickle: its constructor's arguments, its place among the epochs, and added attributes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset

from onecopy.loader.randomness.seeds import DefaultWorkers

_PLAIN_ARGUMENTS = (
    *("dataset", "num_workers", "collate_fn", "device", "seed", "pin_memory", "timeout", "worker_init_fn"),
    *("generator", "prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)
_MEMORY_FORMATS = {"contiguous_format": torch.contiguous_format, "channels_last": torch.channels_last}
_NOT_ADDED = "memory_format", "in_order", "device", "seed", "_jobs", "_epochs"
_LIGHTNINGS = "__pl_", "__dataset"  # how the notes begin that it makes on a loader


def loader_state(loader: DataLoader[object], position: dict[str, Any]) -> dict[str, Any]:
    attributes = vars(loader)
    arguments = {name: attributes[name] for name in _PLAIN_ARGUMENTS}
    if isinstance(loader.num_workers, DefaultWorkers):
        arguments["num_workers"] = None if loader.seed is None else int(loader.num_workers)  # type: ignore[attr-defined]
    is_batch_sampler_given = loader.batch_size is None and loader.batch_sampler is not None
    for name in ["batch_sampler"] if is_batch_sampler_given else ["batch_size", "sampler", "drop_last"]:
        arguments[name] = attributes[name]
    # `torch.save` takes no memory format, and a context holds locks.
    arguments["memory_format"] = str(attributes["memory_format"]).removeprefix("torch.")
    context = loader.multiprocessing_context
    arguments["multiprocessing_context"] = context and context.get_start_method()
    not_added = {*vars(DataLoader(Dataset())), *_NOT_ADDED}
    added = {
        name: value
        for name, value in attributes.items()
        if name not in not_added and not name.startswith(_LIGHTNINGS)
    }
    if not is_batch_sampler_given and type(loader.batch_sampler) not in (BatchSampler, type(None)):
        added["batch_sampler"] = loader.batch_sampler  # A subclass has put in one of its own.
    return {"arguments": arguments, "position": position, "attributes": added}


def restore_loader(loader: DataLoader[object], initialize: Callable[..., None], state: dict[str, Any]) -> Any:
    """Make a loader from what `loader_state` returned, and return the position that it was given."""
    if "_epochs" in state:
        from onecopy.migrations import loader_pickles

        state = loader_pickles.loader_state(state)
    arguments = state["arguments"]
    initialize(loader, **{**arguments, "memory_format": _MEMORY_FORMATS[arguments["memory_format"]]})
    vars(loader).update(state["attributes"])
    return state["position"]
