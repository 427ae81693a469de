"""A batch that several threads write into, with the result that `default_collate` would give."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import default_collate

from onecopy.datasets.leaf import replace_first
from onecopy.errors import SampleError
from onecopy.imaging.forms import Floats, write_interleaved, write_planes
from onecopy.loading.buffers import Buffers
from onecopy.loading.device import Destination
from onecopy.loading.plan import Later
from onecopy.loading.recipe import Draft, write_patches
from onecopy.loading.steps.registry import Patch

# Below this, `default_collate` is as quick, and fresh memory is no burden.
_LEAST_GATHERED_BYTES = 4096
_PLACED = 0  # Stands for a value in a column while the rest of the sample is collated.
_WHOLE = object()  # The key of a sample that is no container.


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

    def write(self, position: int, draft: Any) -> bool:
        if type(draft) is not Draft or draft.pixels.shape != self._shape:
            return False
        floats, out = draft.form.floats, self._array[position]
        if (floats is not None) != self._is_float:
            return False
        if self._planar:
            write_planes(draft.pixels, floats, out)
        elif self._destination.is_host:
            write_interleaved(draft.pixels, floats, out)
        else:
            np.copyto(out, draft.pixels)
            self._floats[position], self._patches[position] = floats, draft.patches
            return True
        if draft.patches:
            write_patches(draft.patches, out if self._planar else out.transpose(2, 0, 1))
        return True

    def finish(self) -> torch.Tensor:
        destination = self._destination
        if destination.is_host:
            return self._tensor if self._planar else self._tensor.permute(0, 3, 1, 2)
        images = destination.move(self._tensor).permute(0, 3, 1, 2)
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

    def write(self, position: int, value: Any) -> bool:
        if not _is_gathered(value) or (type(value), value.dtype, value.shape) != self._like:
            return False
        np.copyto(self._array[position], _as_array(value))
        return True

    def finish(self) -> torch.Tensor:
        return self._tensor.view(torch.bfloat16) if self._like[1] is torch.bfloat16 else self._tensor


class Batch:
    def __init__(self, count: int, room: Room) -> None:
        self._room = room
        self._rests: list[Any] = [None] * count
        self._columns: dict[Any, ImageColumn | ArrayColumn] = {}
        self._placed: list[list[Any]] = [[] for _ in range(count)]  # the keys, for each sample
        self._lock = threading.Lock()

    def put(self, position: int, sample: Any) -> None:
        """Write a sample's images and large arrays into their columns, and keep the rest."""
        kind, placed = type(sample), self._placed[position]
        if kind is tuple or kind is list or kind is dict:
            rest: Any = dict(sample) if kind is dict else list(sample)
            for key, value in sample.items() if kind is dict else enumerate(sample):
                if (type(value) is Draft or _is_gathered(value)) and self._write(key, position, value):
                    rest[key] = _PLACED
                    placed.append(key)
        elif isinstance(sample, tuple | list) and sample and type(sample[0]) is Draft:
            rest = sample
            if self._write(0, position, sample[0]):
                rest = replace_first(sample, _PLACED)
                placed.append(0)
        elif (kind is Draft or _is_gathered(sample)) and self._write(_WHOLE, position, sample):
            rest = _PLACED
            placed.append(_WHOLE)
        else:
            rest = sample
        self._rests[position] = rest

    def _write(self, key: Any, position: int, value: Any) -> bool:
        if key not in self._columns:
            with self._lock:
                if key not in self._columns:
                    kind = ImageColumn if type(value) is Draft else ArrayColumn
                    self._columns[key] = kind(value, len(self._rests), self._room)
        return self._columns[key].write(position, value)

    def unlabelled(self) -> list[list[Any]]:
        """Return the samples that end in a `Later`, for the caller to replace."""
        return [rest for rest in self._rests if type(rest) is list and rest and type(rest[-1]) is Later]

    def finish(self) -> Any:
        columns = {key: column.finish() for key, column in self._columns.items()}
        if any(len(keys) < len(columns) for keys in self._placed):
            return collate(default_collate, self._samples(columns))
        batch = collate(default_collate, self._rests)
        for key, tensor in columns.items():
            batch = with_value(batch, key, tensor)
        return batch

    def _samples(self, columns: dict[Any, torch.Tensor]) -> list[Any]:
        """Put the samples together again, for the rare batch whose samples are not all alike."""
        samples = []
        for position, (sample, keys) in enumerate(zip(self._rests, self._placed)):
            for key in columns:
                value = columns[key][position].cpu() if key in keys else _value(sample, key)
                if type(value) is Draft:
                    value = value.finished()
                if value is not None:
                    sample = with_value(
                        sample,
                        key,
                        torch.from_numpy(value)
                        if _is_gathered(value) and type(value) is np.ndarray
                        else value,
                    )
            samples.append(sample)
        return samples


def with_value(holder: Any, key: Any, value: Any) -> Any:
    if key is _WHOLE:
        return value
    if isinstance(holder, tuple):
        return replace_first(holder, value)
    holder[key] = value
    return holder


def collate(function: Callable[[Any], Any], samples: list[Any]) -> Any:
    try:
        return function(samples)
    except RuntimeError as error:
        if function is not default_collate or not any(
            s in str(error) for s in ("equal size", "not resizable")
        ):
            raise
        raise SampleError(
            f"the samples of a batch differ in size ({_two_sizes(samples) or error}). Bring them to one "
            "size with a crop or Resize((height, width)), or pass a collate_fn that takes ragged samples."
        ) from error


def _two_sizes(samples: list[Any]) -> str | None:
    sizes = [
        [tuple(leaf.shape) for leaf in tree_leaves(sample) if hasattr(leaf, "shape")] for sample in samples
    ]
    pairs = (pair for other in sizes[1:] for pair in zip(sizes[0], other))
    return next((f"{first} and {second}" for first, second in pairs if first != second), None)


def _value(sample: Any, key: Any) -> Any:
    try:
        return sample if key is _WHOLE else sample[key]
    except (LookupError, TypeError):
        return None


def _is_gathered(value: Any) -> bool:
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


_TENSOR_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
