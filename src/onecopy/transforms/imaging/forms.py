"""The objects that hold an 8-bit image, to and from the (height, width, channels) arrays used here."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from onecopy.memory.libc import Bytes
from onecopy.system.torch_internals import as_plain_tensors
from onecopy.transforms.imaging import extension
from onecopy.transforms.imaging.floats import Floats
from onecopy.transforms.imaging.render import edited

Kind = Literal["pil", "array", "tensor", "tv_image", "mask"]
AnyImage = Image.Image | torch.Tensor | np.ndarray

# The dtypes that the kernel writes, and how NumPy holds each. It has no bfloat16.
STORAGE_DTYPES: dict[torch.dtype, type[np.generic]] = {
    torch.uint8: np.uint8,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: np.uint16,
}


class ImageType(NamedTuple):
    """What torchvision would hold at some point of a transform, where we still hold bytes."""

    kind: Kind
    channels: int
    floats: Floats | None = None
    patched: bool = False  # Floats have been erased, so the bytes may no longer move.
    dtype: torch.dtype = torch.uint8

    @property
    def is_tensor(self) -> bool:
        return self.kind in ("tensor", "tv_image")


RGB = ImageType("pil", 3)
_NO_IMAGE = Image.new("RGB", (0, 0))
_PIL_TYPES = {"RGB": RGB, "L": ImageType("pil", 1)}


def image_type_of(value: object) -> ImageType | None:
    """Return the type of an RGB or gray 8-bit image, and None for anything else."""
    if isinstance(value, Image.Image):
        return _PIL_TYPES.get(value.mode)
    if type(value) is np.ndarray and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (1, 3):
        return ImageType("array", value.shape[2])
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, tv_tensors.Image):
        return None
    if value.dtype == torch.uint8 and value.ndim == 3 and value.shape[0] in (1, 3) and value.is_cpu:
        return ImageType("tensor" if type(value) is torch.Tensor else "tv_image", value.shape[0])
    return None


def size_of(image: AnyImage) -> tuple[int, int]:
    """Return the height and the width."""
    if isinstance(image, Image.Image):
        return image.size[::-1]
    if isinstance(image, np.ndarray):
        return image.shape[0], image.shape[1]
    with as_plain_tensors():
        return image.shape[-2], image.shape[-1]


def pixels_of(image: AnyImage, box: tuple[int, int, int, int] | None = None) -> Bytes:
    """Return an 8-bit image's pixels, or those in a box (top, left, height, width). They may be a view."""
    top, left, height, width = box or (0, 0, *size_of(image))
    if isinstance(image, Image.Image):
        if extension.kernels and image.mode == "RGB" and height and width:
            image.load()
            wide, pixels = np.empty((height, width, 4), np.uint8), np.empty((height, width, 3), np.uint8)
            _core_over(wide).paste(image.im, (-left, -top, image.width - left, image.height - top))
            extension.kernels.repack(wide, pixels)
            return pixels
        if (width, height) != image.size:
            image = image.crop((left, top, left + width, top + height))
        return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, len(image.mode))
    if isinstance(image, torch.Tensor):
        with as_plain_tensors():
            image = image.numpy().transpose(1, 2, 0)
    pixels = image[top : top + height, left : left + width]
    if pixels.strides[1:] == (pixels.shape[2], 1) and pixels.strides[0] > 0:
        return pixels
    if pixels.strides[1] == 1 and pixels.strides[0] > 0 and pixels.size:
        return edited(pixels)
    return pixels.copy()


def to_pil(pixels: Bytes) -> Image.Image:
    """Return a PIL image with a copy of the pixels."""
    height, width, channels = pixels.shape
    if extension.kernels and channels == 3 and pixels.size:
        wide = np.empty((height, width, 4), np.uint8)
        extension.kernels.repack(np.ascontiguousarray(pixels), wide)
        return _NO_IMAGE._new(_core_over(wide).copy())
    image = Image.new("RGB" if channels == 3 else "L", (width, height), None)
    image.frombytes(np.ascontiguousarray(pixels).data)
    return image


def to_tensor(planes: np.ndarray, image_type: ImageType) -> torch.Tensor:
    """Return the tensor that some (channels, height, width) of `STORAGE_DTYPES` stand for."""
    tensor = torch.from_numpy(planes)
    if image_type.dtype is torch.bfloat16:
        tensor = tensor.view(torch.bfloat16)
    return tensor.as_subclass(tv_tensors.Image) if image_type.kind == "tv_image" else tensor


def _core_over(wide: Bytes) -> Any:
    """Let Pillow copy whole lines from or to an array in its own layout. It packs RGB one pixel at a time.

    No user gets such an image, since parts of Pillow take for granted that it owns an image's memory.
    """
    return Image.core.map_buffer(wide, wide.shape[1::-1], "raw", 0, ("RGB", 0, 1))  # type: ignore[attr-defined]
