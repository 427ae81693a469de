"""Where batches go, and getting them there while the previous step still computes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

from onecopy.errors import ArgumentError


class Destination:
    """A device and a memory format. For CUDA it owns one side stream, for the loader's life."""

    def __init__(self, device: Any, memory_format: torch.memory_format, pin_memory: bool) -> None:
        if memory_format not in (torch.contiguous_format, torch.channels_last):
            raise ArgumentError(
                f"memory_format is {memory_format}. Use torch.contiguous_format or torch.channels_last."
            )
        self.device = _checked(device)
        self.memory_format = memory_format
        self.is_host = self.device.type == "cpu"
        self._pins = self.device.type == "cuda" or (pin_memory and torch.cuda.is_available())
        self._stream: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stream": None}

    def pin_for(self) -> torch.device | None:
        """Return the GPU to pin memory for. Call it on the training thread, which knows the current one."""
        if not self._pins:
            return None
        index = self.device.index if self.device.type == "cuda" else None
        device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        if self.device.type == "cuda" and self._stream is None:
            self.device, self._stream = device, torch.cuda.Stream(device)
        return device

    def move(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy without waiting for the device. What is there already stays as it is."""
        if self._pins and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_pinned():
            tensor = tensor.pin_memory()
        return tensor if self.is_host else tensor.to(self.device, non_blocking=self._pins)

    def send(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """Start to make a batch and move it. The returned function hands it to the caller's stream."""
        if self._stream is None:
            batch = self._place(make())
            return lambda: batch
        with torch.cuda.stream(self._stream):
            batch = self._place(make())
            arrived = self._stream.record_event()

        def hand_over() -> Any:
            stream = torch.cuda.current_stream(self.device)
            stream.wait_event(arrived)
            # Else the allocator could give its memory to the next copy while a kernel still reads it.
            map_tensors(batch, lambda tensor: _used_on(stream, tensor))
            return batch

        return hand_over

    def _place(self, batch: Any) -> Any:
        def place(tensor: torch.Tensor) -> torch.Tensor:
            tensor = self.move(tensor)
            wanted = self.memory_format == torch.channels_last and tensor.ndim == 4
            return tensor.contiguous(memory_format=self.memory_format) if wanted else tensor

        if self.is_host and self._pins:  # As DataLoader does, which also honours a batch's own method.
            batch = torch.utils.data._utils.pin_memory.pin_memory(batch)
        untouched = self.is_host and self.memory_format == torch.contiguous_format
        return batch if untouched else map_tensors(batch, place)


def _used_on(stream: Any, tensor: torch.Tensor) -> torch.Tensor:
    tensor.record_stream(stream)
    return tensor


def map_tensors(batch: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Apply a function to every tensor in nested tuples, lists, mappings and dataclasses."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return function(leaf)
        if isinstance(leaf, MutableMapping):
            leaf = copy.copy(leaf)
            leaf.update({key: map_tensors(value, function) for key, value in leaf.items()})
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_tensors(getattr(leaf, field.name), function))
        return leaf

    return tree_map(visit, batch)


def _checked(device: Any) -> torch.device:
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type not in ("cpu", "cuda"):
            torch.empty(0, device=chosen)
    except Exception as error:
        raise ArgumentError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    # Counting does not start CUDA, so workers can still be forked.
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(
            f"device {device!r} is not available: this process sees {count} CUDA devices. "
            "Check CUDA_VISIBLE_DEVICES, or leave device out to get batches on the CPU."
        )
    return chosen
