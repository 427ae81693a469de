"""Where batches go, and getting them there while the previous step still computes.

For CUDA:

1. A side stream runs copies from the host, and nothing else. Every kernel runs on the caller's stream, which
   first waits for the batch's copies. So what the user's code has put on the GPU needs no care.
2. Each call that names no device is made with ours as the current one. Otherwise a rank that has not called
   `set_device` would get a context on GPU 0.
3. CUDA is not touched before a pass starts, and then only after its workers have been forked.
4. All that may run beside the loop does so within `working_on`, and thus breaks no capture of a graph.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from onecopy.errors import ArgumentError
from onecopy.fill.window import bytes_held
from onecopy.loader.batching.containers import map_tensors
from onecopy.system.accelerators import pinned_bytes, pinning_device, working_on
from onecopy.system.torch_internals import pin_memory

Device = torch.device | str | int | None

_MOST_PARTS_MEASURED = 100_000  # A batch may be a list of ragged samples.


class HostBytes(NamedTuple):
    """The RAM that one batch takes."""

    made: int = 0  # as it comes from its threads or its worker
    copied: int = 0  # the pinned copies that sending it makes


class Destination:
    """A device and a memory format, and whether batches that stay on the host are pinned."""

    def __init__(self, device: Device, memory_format: torch.memory_format, pinned: bool) -> None:
        if memory_format not in (torch.contiguous_format, torch.channels_last):
            raise ArgumentError(
                f"memory_format is {memory_format!r}.",
                remedy="Use torch.contiguous_format or torch.channels_last.",
            )
        self.device = _checked(device)
        self.memory_format = memory_format
        self.is_host = self.device.type == "cpu"
        self._pinned = pinned
        self._gpu: torch.device | None = None

    def pin_for(self) -> torch.device | None:
        """Return the device to pin for. Call it on the training thread, which knows the current one."""
        if self.device.type == "cuda":
            if self.device.index is None:
                self.device = torch.device("cuda", torch.cuda.current_device())
            self._gpu = self.device
        elif self._pinned and self.is_host:
            self._gpu = pinning_device()
        return self._gpu

    def host_bytes(self, batch: object) -> HostBytes:
        """Measure a batch that is yet to be sent. Images for a device are then still bytes."""
        made, copied, seen = bytes_held(batch, _MOST_PARTS_MEASURED), 0, set()

        def correct(value: Any) -> None:
            nonlocal made, copied
            if not _is_dense(value) or id(value) in seen:
                return
            seen.add(id(value))
            if not value.is_cpu:
                made -= value.nbytes
            elif self._gpu is not None and value.is_pinned():
                made += pinned_bytes(value.nbytes) - value.nbytes
            elif self._gpu is not None:
                copied += pinned_bytes(value.nbytes)

        with nullcontext() if self._gpu is None else working_on(self._gpu):
            map_tensors(batch, correct)
        return HostBytes(max(1, made), copied)

    def send(self, batch: object) -> Callable[[], Any]:
        """Start a batch on its way, from any thread. The training thread calls the result to get it."""
        if self.is_host:
            batch = self._arranged(batch)
            if self._gpu is not None:
                with working_on(self._gpu):
                    batch = pin_memory(map_tensors(batch, _pinnable))
            return lambda: batch
        if self._gpu is None:
            return lambda: self._finished(batch, lambda value: value.to(self.device))
        with working_on(self._gpu), torch.cuda.stream(side_stream := _side_stream(self._gpu)):
            batch = map_tensors(batch, self._start_copy)
            arrived = side_stream.record_event()

        def hand_over() -> Any:
            with torch.cuda.device(self._gpu):
                stream = torch.cuda.current_stream()
                stream.wait_event(arrived)
                return self._finished(batch, partial(self._use_on, stream))

        return hand_over

    def _start_copy(self, value: Any) -> Any:
        """The side stream takes only what it can hand over safely: dense tensors that start on the host."""
        if not _is_dense(value) or not value.is_cpu or value.requires_grad:
            return value
        # Pinning may drop a subclass, and a copy from memory that is not pinned is safe too.
        source = _pinnable(value).pin_memory() if type(value) is torch.Tensor else value
        return source.to(self.device, non_blocking=True)

    def _use_on(self, stream: torch.cuda.Stream, value: Any) -> Any:
        if not _is_dense(value) or value.device != self.device:
            return value.to(self.device)
        # Else the allocator could give its memory to the next copy while a kernel still reads it.
        value.record_stream(stream)
        return value

    def _finished(self, batch: object, move: Callable[[Any], Any]) -> Any:
        return self._arranged(map_tensors(batch, move, compute=True))

    def _arranged(self, batch: object) -> Any:
        def arrange(value: Any) -> Any:
            is_images = _is_dense(value) and value.ndim == 4
            return value.contiguous(memory_format=self.memory_format) if is_images else value

        return batch if self.memory_format == torch.contiguous_format else map_tensors(batch, arrange)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """All loaders share one, because torch keeps the freed memory of each stream for that stream alone."""
    # torch hands out 32 streams of each priority in turn, so a plain one may also become a graph's or NCCL's.
    return torch.cuda.Stream(device, priority=-1)


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def _pinnable(value: Any) -> Any:
    """Pinning keeps the strides, and so fails where elements share memory, as after `expand`."""
    if not _is_dense(value):
        return value
    by_stride = sorted(range(value.ndim), key=value.stride, reverse=True)
    return value if value.permute(by_stride).is_contiguous() else value.clone()


def _checked(device: Device) -> torch.device:
    try:
        chosen = torch.device("cpu" if device is None else device)
        if chosen.type not in ("cpu", "cuda"):
            torch.empty(0, device=chosen)
    except Exception as error:
        raise ArgumentError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error
    # Unlike `is_available`, counting does not start CUDA, so this process can still fork ranks that use it.
    if chosen.type == "cuda" and (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ArgumentError(
            f"device {device!r} is not available: this process sees {count} CUDA devices.",
            remedy="Check CUDA_VISIBLE_DEVICES, or leave device out to get batches on the CPU.",
        )
    return chosen
