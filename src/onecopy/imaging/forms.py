"""The objects that hold an 8-bit image, to and from the (height, width, channels) arrays used here."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from onecopy.memory.libc import Bytes

Kind = Literal["pil", "array", "tensor", "tv_image"]


class Floats(NamedTuple):
    """The step from bytes to float32: `byte * scale + bias`, for each channel."""

    scale: tuple[float, ...]
    bias: tuple[float, ...]


class Form(NamedTuple):
    """What torchvision would hold at some point of a transform, where we still hold bytes."""

    kind: Kind
    channels: int
    floats: Floats | None = None
    patched: bool = False  # Floats have been erased, so the bytes may no longer move.

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "tv_image")


RGB = Form("pil", 3)


def form_of(value: Any) -> Form | None:
    """Return the form of an RGB or gray 8-bit image, and None for anything else."""
    if isinstance(value, Image.Image):
        return Form("pil", len(value.mode)) if value.mode in ("RGB", "L") else None
    if type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (1, 3):
        return Form("array", value.shape[2])
    is_bytes = type(value) in (torch.Tensor, tv_tensors.Image) and value.dtype == torch.uint8
    if is_bytes and value.ndim == 3 and value.shape[0] in (1, 3) and value.is_cpu:
        return Form("tensor" if type(value) is torch.Tensor else "tv_image", value.shape[0])
    return None


def to_pixels(value: Any, form: Form) -> Bytes:
    if not form.is_tensor:
        return with_channels(np.ascontiguousarray(value))
    planes = value.numpy()
    return (
        with_channels(cv2.merge(list(planes)))
        if planes.flags.c_contiguous
        else planes.transpose(1, 2, 0).copy()
    )


def from_pixels(pixels: Bytes, form: Form) -> Any:
    """Return a new object of the given form."""
    if form.kind == "pil":
        return Image.fromarray(pixels if form.channels == 3 else pixels[:, :, 0].copy())
    if form.kind == "array":
        return pixels.copy()
    height, width, channels = pixels.shape
    planes = np.empty((channels, height, width), np.uint8 if form.floats is None else np.float32)
    write_planes(pixels, form.floats, planes)
    tensor = torch.from_numpy(planes)
    return tensor.as_subclass(tv_tensors.Image) if form.kind == "tv_image" else tensor


def write_planes(pixels: Bytes, floats: Floats | None, out: Any) -> None:
    """Write an image into a (channels, height, width) array."""
    if floats is None:
        cv2.split(pixels, (out[0], out[1], out[2]) if len(out) == 3 else (out[0],))
        return
    for plane, scale, bias, target in zip(cv2.split(pixels), *floats, out):
        cv2.addWeighted(plane, scale, plane, 0, bias, target, cv2.CV_32F)


def write_interleaved(pixels: Bytes, floats: Floats | None, out: Any) -> None:
    """Write an image into a (height, width, channels) array."""
    np.copyto(out, pixels)
    if floats is not None:
        cv2.transform(out, np.column_stack([np.diag(floats.scale), floats.bias]), out)


def with_channels(pixels: Any) -> Bytes:
    """Put back the last axis, which OpenCV and Pillow drop from a gray image."""
    return pixels if pixels.ndim == 3 else pixels[:, :, None]  # type: ignore[no-any-return]
