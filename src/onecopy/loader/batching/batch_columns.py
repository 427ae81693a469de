"""One field of a batch, which several threads write into."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.containers import OnDevice
from onecopy.memory.libc import Bytes
from onecopy.system.torch_internals import as_plain_tensors
from onecopy.transforms.imaging.floats import CHANNEL, Floats
from onecopy.transforms.imaging.forms import STORAGE_DTYPES, ImageType
from onecopy.transforms.imaging.render import render
from onecopy.transforms.lazy_image import LazyImage

# Below this, `default_collate` is as quick, and fresh memory is no burden.
_LEAST_GATHERED_BYTES = 4096
_TENSOR_TYPES = {torch.Tensor, tv_tensors.Image, tv_tensors.Mask}  # Each is stacked into a plain tensor.
_TENSOR_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}


class ImageColumn:
    """Images of one shape and dtype, which the kernel writes."""

    def __init__(
        self, image_type: ImageType, height: int, width: int, count: int, memory: BatchMemory
    ) -> None:
        channels, dtype = image_type.channels, image_type.dtype
        self._like = height, width, channels, dtype
        self._channels_last = memory.channels_last
        # Erased values stand for no byte. Sending them box by box would leave much work to a single thread.
        self._puts_off_floats = memory.for_device and image_type.floats is not None and not image_type.patched
        shape = (height, width, channels) if memory.channels_last else (channels, height, width)
        self._array, self._tensor = memory.take(
            (count, *shape), np.uint8 if self._puts_off_floats else STORAGE_DTYPES[dtype]
        )
        self._floats: list[Floats | None] = [image_type.floats] * count
        self.sample_bytes = height * width * channels

    def accepts(self, value: object) -> bool:
        if type(value) is not LazyImage or not value.type.is_tensor:
            return False
        is_alike = (value.height, value.width, value.type.channels, value.type.dtype) == self._like
        return is_alike and not (self._puts_off_floats and value.patches)

    def write(self, position: int, image: LazyImage) -> None:
        image.write(self._array[position], self._channels_last)
        self._floats[position] = image.type.floats

    def render(self, rows: NDArray[np.void], edits: NDArray[np.void], source: Bytes, form: ImageType) -> bool:
        """Write the rows of a kernel's table. Returns False if an image could not be decoded."""
        if self._puts_off_floats:
            for position in rows["slot"].tolist():
                self._floats[position] = form.floats
        options: dict[str, Any] = {"floats": form.floats, "edits": edits, "has_patches": form.patched}
        return not render(rows, (source,), self._array, channels_last=self._channels_last, **options)

    def item(self, position: int) -> torch.Tensor:
        images = self._images(slice(position, position + 1))
        return (images.on_host() if isinstance(images, OnDevice) else images)[0]

    def finish(self) -> torch.Tensor | OnDevice:
        return self._images(slice(None))

    def _images(self, part: slice) -> torch.Tensor | OnDevice:
        images, (*_, channels, dtype) = self._tensor[part], self._like
        if dtype is torch.bfloat16 and not self._puts_off_floats:
            images = images.view(dtype)
        if self._channels_last:
            images = images.permute(0, 3, 1, 2)
        if not self._puts_off_floats:
            return images
        distinct: dict[bytes, int] = {}
        numbers = [distinct.setdefault(each.table, len(distinct)) for each in self._floats[part] if each]
        values = np.frombuffer(b"".join(distinct), CHANNEL)["values"]
        starts = np.arange(0, values.size, 256, dtype=np.int32).reshape(-1, channels, 1, 1)
        table = torch.from_numpy(values.flatten()).to(dtype)
        return OnDevice(_to_floats, images, table, torch.from_numpy(starts[numbers]))


def _to_floats(images: torch.Tensor, values: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """Look each byte up among the 256 values of its image's channel. Arithmetic would round otherwise."""
    places, result = (torch.empty_like(images, dtype=each.dtype) for each in (starts, values))
    torch.add(images, starts, out=places)
    as_stored = (images.numel(),), (1,)
    torch.index_select(values, 0, places.as_strided(*as_stored), out=result.as_strided(*as_stored))
    return result


class ArrayColumn:
    """Arrays or tensors of one shape and dtype."""

    def __init__(self, first: Any, count: int, memory: BatchMemory) -> None:
        array = _as_array(first)
        self._like = type(first), array.dtype, array.shape
        self._array, self._tensor = memory.take((count, *array.shape), array.dtype)
        self._dtype = first.dtype
        if first.dtype is torch.bfloat16:
            self._tensor = self._tensor.view(torch.bfloat16)
        self.sample_bytes = array.nbytes

    def accepts(self, value: Any) -> bool:
        with as_plain_tensors():
            alike = type(value) is self._like[0] and value.dtype == self._dtype
            return alike and value.shape == self._like[2] and is_gathered(value)

    def write(self, position: int, value: object) -> None:
        self._array[position] = _as_array(value)

    def item(self, position: int) -> Any:
        return (self._array if self._like[0] is np.ndarray else self._tensor)[position]

    def finish(self) -> torch.Tensor:
        return self._tensor


def is_gathered(value: Any) -> bool:
    """Tell whether a value is worth an `ArrayColumn`, and fits one."""
    if type(value) is np.ndarray:
        is_number = value.dtype.char in "?bBhilqefdFD" and value.dtype.isnative
        return is_number and value.nbytes >= _LEAST_GATHERED_BYTES
    if type(value) not in _TENSOR_TYPES:
        return False
    with as_plain_tensors():
        if value.layout != torch.strided or not value.is_cpu or value.is_nested or value.requires_grad:
            return False
        return bool(value.nbytes >= _LEAST_GATHERED_BYTES and value.dtype in _TENSOR_DTYPES)


def _as_array(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    with as_plain_tensors():
        return (value.view(torch.int16) if value.dtype is torch.bfloat16 else value).numpy(force=True)
