"""GPUs and other accelerators: pinning memory for one, and calling it from our own threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from onecopy.system.torch_internals import extension_file

_IGNORE_OTHER_THREADS = 1  # cudaStreamCaptureModeThreadLocal


def pinning_device() -> torch.device | None:
    """Return the device for which `DataLoader` would pin memory on this thread. This starts the device."""
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None or accelerator.type == "mps":
        return None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def pinned_bytes(nbytes: int) -> int:
    """Return the RAM that pinning takes: torch's host allocator rounds each block up to a power of two."""
    return nbytes and 1 << (nbytes - 1).bit_length()


@contextmanager
def working_on(device: torch.device) -> Iterator[None]:
    """Make a device the current one, in such a way that another thread may capture a CUDA graph meanwhile.

    By default, a capture fails as soon as any thread allocates or asks for an event, and pinning does both.
    A thread whose work is no part of the graph may tell CUDA so.
    """
    module = getattr(torch, device.type, None)
    select = getattr(module, "device", None) or torch.accelerator.device_index
    with select(device.index):
        if device.type != "cuda" or (swap := _capture_mode_swap()) is None:
            yield
            return
        mode = ctypes.c_int(_IGNORE_OTHER_THREADS)
        swap(ctypes.byref(mode))
        try:
            yield
        finally:
            swap(ctypes.byref(mode))


@cache
def _capture_mode_swap() -> Callable[[Any], int] | None:
    """torch has no binding for this, but its extension leads to the runtime that it has loaded."""
    prefix = "hip" if torch.version.hip else "cuda"
    return getattr(ctypes.CDLL(extension_file), f"{prefix}ThreadExchangeStreamCaptureMode", None)
