"""The functions that the steps of a fused module held in format 2. They never run: keys hold their bytecode.

Postponing the annotations would change it.
"""

from collections.abc import Callable

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from onecopy.memory.libc import Bytes

_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
_CUT = -0.499


def sharpness(pixels: Bytes, factor: float) -> Bytes:
    if min(pixels.shape[:2]) <= 2:
        return pixels
    smooth = with_channels(cv2.filter2D(pixels, -1, _SMOOTH))
    result = _blend(pixels, smooth, factor, 1 - factor)
    result[[0, -1]], result[:, [0, -1]] = pixels[[0, -1]], pixels[:, [0, -1]]
    return result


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


def _by_channel(pixels: Bytes, function: Callable[[MatLike], MatLike]) -> Bytes:
    return with_channels(cv2.merge([function(plane) for plane in cv2.split(pixels)]))


def _blend(first: Bytes, second: Bytes, weight: float, other_weight: float, offset: float = 0.0) -> Bytes:
    return with_channels(cv2.addWeighted(first, weight, second, other_weight, offset + _CUT))


def with_channels(pixels: MatLike) -> Bytes:
    """Put back the last axis, which OpenCV and Pillow drop from a gray image."""
    return pixels if pixels.ndim == 3 else pixels[:, :, None]  # type: ignore[return-value]


with_channels.__module__ = "onecopy.imaging.forms"
BY_NAME = {each.__name__: each for each in (sharpness, posterize, solarize, invert, autocontrast, equalize)}
for _kernel in (*BY_NAME.values(), _by_channel, _blend):
    _kernel.__module__ = "onecopy.imaging.color"
