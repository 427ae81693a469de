"""The colour edits on a machine without the C extension. Most are left to torchvision and Pillow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageOps
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from onecopy.memory.libc import Bytes
from onecopy.transforms.imaging.deferred import cv2
from onecopy.transforms.imaging.edits import Kind, Manner

if TYPE_CHECKING:
    from cv2.typing import MatLike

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


def with_channels(pixels: MatLike) -> Bytes:
    return np.atleast_3d(pixels)


_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
# Pillow and torchvision cut a blend's fraction off, where OpenCV rounds.
_CUT = -0.499
_TENSOR_LUMA = np.array([[0.2989, 0.587, 0.114, -0.49995]])


def brightness(pixels: Bytes, factor: float) -> Bytes:
    return _blend(pixels, pixels, factor, 0.0)


def contrast(pixels: Bytes, factor: float, *, like_pillow: bool) -> Bytes:
    mean = cv2.mean(_luma(pixels, like_pillow))[0]
    return _blend(pixels, pixels, factor, 0.0, (1 - factor) * (int(mean + 0.5) if like_pillow else mean))


def saturation(pixels: Bytes, factor: float, *, like_pillow: bool) -> Bytes:
    if pixels.shape[2] == 1:
        return pixels
    return _blend(pixels, gray(pixels, 3, like_pillow=like_pillow), factor, 1 - factor)


def hue(pixels: Bytes, turn: float, *, like_pillow: bool) -> Bytes:
    if pixels.shape[2] == 1:
        return pixels
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL)
    shift = (int(turn * 255) if like_pillow else round(turn * 256)) % 256
    hsv += np.frombuffer(bytes([shift, 0, 0]) * pixels.shape[1], np.uint8).reshape(-1, 3)  # It wraps around.
    return with_channels(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL))


def gray(pixels: Bytes, channels: int, *, like_pillow: bool) -> Bytes:
    plane = _luma(pixels, like_pillow)
    return with_channels(cv2.cvtColor(plane, cv2.COLOR_GRAY2RGB) if channels == 3 else plane)


# torchvision rounds these in one way for a PIL image, and in another for a tensor.
TAKE_LIKE_PILLOW = frozenset({contrast, saturation, hue, gray})


def sharpness(pixels: Bytes, factor: float) -> Bytes:
    if min(pixels.shape[:2]) <= 2:
        return pixels
    smooth = with_channels(cv2.filter2D(pixels, -1, _SMOOTH))
    result = _blend(pixels, smooth, factor, 1 - factor)
    result[[0, -1]], result[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return result


def blur(pixels: Bytes, kernel: tuple[int, int], sigma: float) -> Bytes:
    """Blur with a kernel of (width, height), leaving out the taps that are too faint to count."""
    width, height = (min(side, 2 * int(3.5 * sigma + 0.5) + 1) for side in kernel)
    return with_channels(
        cv2.GaussianBlur(pixels, (width, height), sigma, None, sigma, cv2.BORDER_REFLECT_101)
    )


def box_blur(pixels: Bytes, radius: float) -> Bytes:
    """Blur as Pillow's `GaussianBlur` does: three times by a box, whose end taps count in part."""
    variance = radius * radius / 3  # of each box
    reach = int((math.sqrt(12 * variance + 1) - 1) / 2)
    end = (2 * reach + 1) * (reach * (reach + 1) - 3 * variance) / (6 * (variance - (reach + 1) ** 2))
    box = np.array([end, *[1.0] * (2 * reach + 1), end])
    taps = np.convolve(np.convolve(box, box), box) / box.sum() ** 3
    return with_channels(cv2.sepFilter2D(pixels, -1, taps, taps, borderType=cv2.BORDER_REPLICATE))


def permute(pixels: Bytes, order: Sequence[int]) -> Bytes:
    planes = cv2.split(pixels)
    return with_channels(cv2.merge([planes[channel] for channel in order]))


def lighten_shadows(pixels: Bytes, amount: int) -> Bytes:
    """Add to the levels below 128, as timm's `SolarizeAdd` does."""
    _, added = cv2.threshold(pixels, 127, amount, cv2.THRESH_BINARY_INV)
    return with_channels(cv2.add(pixels, added))


def posterize(pixels: Bytes, bits: int) -> Bytes:
    return pixels & np.uint8(0xFF00 >> bits & 0xFF)


def solarize(pixels: Bytes, threshold: float) -> Bytes:
    # Inverting a byte is an exclusive or with 255.
    _, inverted = cv2.threshold(pixels, np.ceil(threshold) - 1, 255, cv2.THRESH_BINARY)
    return with_channels(cv2.bitwise_xor(pixels, inverted))


def invert(pixels: Bytes) -> Bytes:
    return ~pixels


def autocontrast(pixels: Bytes) -> Bytes:
    def stretch(plane: MatLike) -> MatLike:
        low, high, _, _ = cv2.minMaxLoc(plane)
        scale = 255 / (high - low) if high > low else 1.0
        return cv2.addWeighted(plane, scale, plane, 0, _CUT - low * scale * (high > low))

    return _by_channel(pixels, stretch)


def equalize(pixels: Bytes) -> Bytes:
    def level(plane: MatLike) -> MatLike:
        counts: NDArray[np.int64] = cv2.calcHist([plane], [0], None, [256], [0, 256]).ravel().astype(np.int64)
        step = (plane.size - counts[counts > 0][-1]) // 255
        table = (counts.cumsum() - counts + step // 2) // step if step else _LEVELS
        return cv2.LUT(plane, table.clip(0, 255).astype(np.uint8))

    return _by_channel(pixels, level)


def _luma(pixels: Bytes, like_pillow: bool) -> Bytes:
    if pixels.shape[2] == 1:
        return pixels
    return with_channels(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if like_pillow else cv2.transform(pixels, _TENSOR_LUMA)
    )


def _by_channel(pixels: Bytes, function: Callable[[MatLike], MatLike]) -> Bytes:
    return with_channels(cv2.merge([function(plane) for plane in cv2.split(pixels)]))


def _blend(first: Bytes, second: Bytes, weight: float, other_weight: float, offset: float = 0.0) -> Bytes:
    return with_channels(cv2.addWeighted(first, weight, second, other_weight, offset + _CUT))
