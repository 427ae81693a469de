"""The colour edits on a machine without the C extension. Most are left to torchvision and Pillow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging.deferred import cv2
from onecopy.transforms.imaging.edits import Kind, Manner

_LEVELS = np.arange(256)
# For each kind whose arithmetic depends on the manner: torchvision's function, and how many values it takes.
_FUNCTIONS = {
    Kind.BRIGHTNESS: ("adjust_brightness", 1),
    Kind.CONTRAST: ("adjust_contrast", 1),
    Kind.SATURATION: ("adjust_saturation", 1),
    Kind.HUE: ("adjust_hue", 1),
    Kind.SHARPNESS: ("adjust_sharpness", 1),
    Kind.GRAY: ("rgb_to_grayscale", 0),
    Kind.AUTOCONTRAST: ("autocontrast", 0),
}


def apply(kind: Kind, manner: Manner, values: Sequence[float], pixels: Bytes) -> Bytes:
    """Return what csrc/color.c makes of (height, width, channels) bytes, which stay as they are."""
    amount = float(values[0]) if len(values) else 0.0
    match kind:
        case Kind.GRAY:
            return _by_torchvision(kind, manner, amount, pixels).repeat(int(amount), axis=2)
        case Kind.PERMUTE:
            return pixels.take([int(channel) for channel in values[: pixels.shape[2]]], axis=2)
        case Kind.POSTERIZE:
            return pixels & np.uint8(0xFF00 >> int(amount) & 0xFF)
        case Kind.SOLARIZE:
            threshold = min(max(amount, 0.0), 256.0)
            limit = np.ceil(threshold if manner == Manner.PILLOW else np.float32(threshold))
            return _looked_up(np.where(limit > _LEVELS, _LEVELS, 255 - _LEVELS), pixels)
        case Kind.LIGHTEN_SHADOWS:
            return _looked_up(np.where(_LEVELS < 128, _LEVELS + amount, _LEVELS), pixels)
        case Kind.INVERT:
            return ~pixels
        case Kind.EQUALIZE:
            return _from_pil(ImageOps.equalize(_to_pil(pixels)))
        case Kind.BLUR:  # torchvision's takes ten times as long.
            sigma = float(values[2])
            width, height = (int(min(side, 2 * np.ceil(5 * sigma) + 1)) for side in values[:2])
            blurred = cv2.GaussianBlur(pixels.astype(np.float32), (width, height), sigma, None, sigma)
            return np.rint(blurred).astype(np.uint8).reshape(pixels.shape)
        case Kind.BOX_BLUR:
            return _from_pil(_to_pil(pixels).filter(ImageFilter.GaussianBlur(amount)))
    return _by_torchvision(kind, manner, amount, pixels)


def _by_torchvision(kind: Kind, manner: Manner, amount: float, pixels: Bytes) -> Bytes:
    name, count = _FUNCTIONS[kind]
    function, arguments = getattr(v2 if manner == Manner.V2 else v1, name), (amount,)[:count]
    if manner == Manner.PILLOW:
        return _from_pil(function(_to_pil(pixels), *arguments))
    planes = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
    return np.ascontiguousarray(function(planes, *arguments).numpy().transpose(1, 2, 0))


def _looked_up(table: NDArray[np.generic], pixels: Bytes) -> Bytes:
    return table.clip(0, 255).astype(np.uint8).take(pixels)


def _to_pil(pixels: Bytes) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _from_pil(image: Image.Image) -> Bytes:
    return np.atleast_3d(np.array(image))
