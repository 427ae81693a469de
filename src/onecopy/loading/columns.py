"""One field of a batch, which several threads write into."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onecopy.imaging.deferred import realized
from onecopy.imaging.forms import Floats, write_interleaved, write_planes
from onecopy.loading.buffers import Buffers
from onecopy.loading.device import Destination
from onecopy.loading.recipe import Draft, write_patches
from onecopy.loading.steps.registry import Patch

# Below this, `default_collate` is as quick, and fresh memory is no burden.
_LEAST_GATHERED_BYTES = 4096
_TENSOR_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


class Room:
    """Where one pass makes its batches."""

    def __init__(self, buffers: Buffers, destination: Destination) -> None:
        self.buffers = buffers
        self.destination = destination
        self.pin_for = destination.pin_for()


class ImageColumn:
    """Drafts of one size. For a device they stay bytes, and become floats over there."""

    def __init__(self, first: Draft, count: int, room: Room) -> None:
        self._destination = destination = room.destination
        self._shape = height, width, channels = first.pixels.shape
        self._is_float = first.form.floats is not None
        self._planar = destination.is_host and destination.memory_format == torch.contiguous_format
        shape = (channels, height, width) if self._planar else self._shape
        dtype = np.float32 if self._is_float and destination.is_host else np.uint8
        self._array, self._tensor = room.buffers.take((count, *shape), dtype, room.pin_for)
        self._floats: list[Floats | None] = [first.form.floats] * count
        self._patches: dict[int, Sequence[Patch]] = {}

    def accepts(self, value: Any) -> bool:
        alike = type(value) is Draft and value.pixels.shape == self._shape
        return alike and (value.form.floats is not None) == self._is_float

    def write(self, position: int, draft: Draft) -> None:
        pixels, floats, out = realized(draft.pixels), draft.form.floats, self._array[position]
        if self._planar:
            write_planes(pixels, floats, out)
        elif self._destination.is_host:
            write_interleaved(pixels, floats, out)
        else:
            np.copyto(out, pixels)
            self._floats[position], self._patches[position] = floats, draft.patches
            return
        if draft.patches:
            write_patches(draft.patches, out if self._planar else out.transpose(2, 0, 1))

    def finish(self) -> torch.Tensor:
        destination = self._destination
        if destination.is_host:
            return self._tensor if self._planar else self._tensor.permute(0, 3, 1, 2)
        images: torch.Tensor = destination.move(self._tensor).permute(0, 3, 1, 2)
        if not self._is_float:
            return images.contiguous(memory_format=destination.memory_format)
        scale, bias = destination.move(torch.tensor(self._floats, dtype=torch.float32, device="cpu")).unbind(
            1
        )
        result = torch.empty_like(images, dtype=torch.float32, memory_format=destination.memory_format)
        torch.addcmul(bias[:, :, None, None], images, scale[:, :, None, None], out=result)
        for position, patches in self._patches.items():
            moved: list[Any] = [(box, destination.move(torch.from_numpy(values))) for box, values in patches]
            write_patches(moved, result[position])
        return result


class ArrayColumn:
    """Arrays or tensors of one shape and dtype."""

    def __init__(self, first: Any, count: int, room: Room) -> None:
        self._like = type(first), first.dtype, first.shape
        array = _as_array(first)
        self._array, self._tensor = room.buffers.take((count, *array.shape), array.dtype, room.pin_for)

    def accepts(self, value: Any) -> bool:
        return is_gathered(value) and (type(value), value.dtype, value.shape) == self._like

    def write(self, position: int, value: Any) -> None:
        self._array[position] = _as_array(value)

    def finish(self) -> torch.Tensor:
        return self._tensor.view(torch.bfloat16) if self._like[1] is torch.bfloat16 else self._tensor


def is_gathered(value: Any) -> bool:
    if type(value) is np.ndarray:
        return (
            value.nbytes >= _LEAST_GATHERED_BYTES
            and value.dtype.char in "?bBhilqefdFD"
            and value.dtype.isnative
        )
    if type(value) is not torch.Tensor or value.layout != torch.strided or not value.is_cpu:
        return False
    return value.nbytes >= _LEAST_GATHERED_BYTES and value.dtype in _TENSOR_DTYPES and not value.requires_grad


def _as_array(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    return (value.view(torch.int16) if value.dtype is torch.bfloat16 else value).numpy()
