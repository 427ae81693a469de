"""Noticing draws on a GPU or another accelerator, without starting one.

A generator's state lies on the host, so a look at it neither waits for the device nor makes a context there.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

States = dict[tuple[str, int], bytes | None]  # by the device's type and index


def device_states() -> States:
    """Return the states of the default generators of the accelerators that this process has started."""
    states: States = {}
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):
        return states
    # The last is the name that a plug-in has given its devices, such as "npu".
    for kind in ("cuda", "xpu", "mtia", torch.device("privateuseone").type):
        module: Any = vars(torch).get(kind)
        if not (hasattr(module, "is_initialized") and module.is_initialized()):
            continue
        for index in range(len(getattr(module, "default_generators", ())) or module.device_count()):
            states[kind, index] = None
            # A plug-in may have no generator, and older releases refuse while this thread captures a graph.
            with suppress(AttributeError, RuntimeError):
                states[kind, index] = module.get_rng_state(index).numpy().tobytes()
    return states


def moved_on_devices(before: States) -> list[str]:
    """Name the generators that have drawn since `before`."""
    return [
        f"torch's generator on {device[0]}:{device[1]}"
        for device, state in device_states().items()
        if state != (before[device] if device in before else _as_started(*device) or state)
    ]


def _as_started(kind: str, index: int) -> bytes | None:
    """Return the state that a generator had when its device started, if that can be told."""
    torch = sys.modules["torch"]
    with suppress(AttributeError, LookupError, RuntimeError):
        used = vars(torch)[kind].default_generators[index]
        return bytes(torch.Generator(used.device).manual_seed(used.initial_seed()).get_state().numpy())
    return None
