"""The first release pickled a `Loader` or a sampler as its attributes. These give today's state for them."""

from __future__ import annotations

import operator
from typing import Any

from torch.utils.data import DataLoader

from onecopy.loader import pickling

State = dict[str, Any]

_LOADERS_OWN = "_destination", "_buffers", "_workers"
_SAMPLERS_OWN = "total_size", "_length", "_base", "_progress", "_resuming", "_told_epoch"


def loader_state(attributes: State) -> State:
    old = DataLoader.__new__(DataLoader)
    vars(old).update({name: value for name, value in attributes.items() if name not in _LOADERS_OWN})
    epochs, sampler = attributes["_epochs"], getattr(old.sampler, "__dict__", {})
    epoch = sampler.get("epoch")
    if not isinstance(epoch, int):
        epoch = epochs._epoch
    elif sampler.pop("_used_epoch", None) == epoch:
        epoch += 1
    return pickling.loader_state(old, {"seed": epochs._seed, "epoch": epoch, "saved": epochs._saved})


def sampler_state(attributes: State) -> State:
    progress = attributes["_progress"]
    position = {name: attributes[f"_{name}"] for name in ("length", "base", "resuming")}
    position["steps"] = progress.end - operator.length_hint(progress.block)
    kept = {name: value for name, value in attributes.items() if name not in _SAMPLERS_OWN}
    return {**kept, "position": position, "num_samples": None}
