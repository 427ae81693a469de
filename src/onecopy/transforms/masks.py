"""Segmentation masks as NumPy arrays, where a crop or a flip is a view and costs nothing."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from onecopy.transforms.imaging.render import edited
from onecopy.transforms.imaging.table import nearest_inputs

NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}


class MaskArray:
    """Stands for a `tv_tensors.Mask` between fused steps. Its array is never written to."""

    __slots__ = ("array", "original")

    def __init__(self, array: NDArray[Any], original: tv_tensors.Mask | None = None) -> None:
        self.array = array  # (..., height, width)
        self.original = original  # until a step has changed it

    def finish(self) -> tv_tensors.Mask:
        if self.original is not None:
            return self.original
        array = self.array
        if not array.flags.owndata:
            array = _contiguous_copy(array)
        return torch.from_numpy(array).as_subclass(tv_tensors.Mask)

    def cropped(self, top: int, left: int, height: int, width: int) -> MaskArray:
        return MaskArray(self.array[..., top : top + height, left : left + width])

    def flipped(self, horizontal: bool, vertical: bool) -> MaskArray:
        return MaskArray(self.array[..., :: -1 if vertical else 1, :: -1 if horizontal else 1])

    def resized(self, height: int, width: int) -> MaskArray:
        """Take the nearest pixels, exactly as torch does."""
        old_height, old_width = self.array.shape[-2:]
        rows = self.array[..., nearest_inputs(old_height, height), :]
        return MaskArray(rows.take(nearest_inputs(old_width, width), -1, mode="clip"))


def as_mask_array(mask: tv_tensors.Mask) -> MaskArray | tv_tensors.Mask:
    """Return the mask itself if NumPy cannot hold it."""
    tensor = mask.as_subclass(torch.Tensor)
    fits = tensor.is_cpu and tensor.dtype in NUMPY_DTYPES and not tensor.requires_grad
    return MaskArray(tensor.numpy(), mask) if fits else mask


def real(leaf: object) -> Any:
    return leaf.finish() if type(leaf) is MaskArray else leaf


def _contiguous_copy(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype == np.uint8 and array.ndim == 2 and array.size and array.strides[1] == -1:
        return edited(array[:, ::-1, None], flip_x=True)[:, :, 0]
    return array.copy()
