"""What the kernel does to an image between its first crop and its batch, while it is in the CPU's cache."""

from __future__ import annotations

from enum import IntEnum

import numpy as np


class Kind(IntEnum):
    """It matches `EditKind` in csrc/edit.h. The comments name each kind's values."""

    BRIGHTNESS = 0  # factor
    CONTRAST = 1  # factor
    SATURATION = 2  # factor
    HUE = 3  # turn, from -0.5 to 0.5
    GRAY = 4  # channels of the result, 1 or 3
    PERMUTE = 5  # for each channel, the one that it is taken from
    POSTERIZE = 6  # bits
    SOLARIZE = 7  # threshold
    LIGHTEN_SHADOWS = 8  # what is added to the levels below 128, as by timm's `SolarizeAdd`
    INVERT = 9
    AUTOCONTRAST = 10
    EQUALIZE = 11
    SHARPNESS = 12  # factor
    BLUR = 13  # width, height and sigma of torchvision's Gaussian kernel
    BOX_BLUR = 14  # radius of Pillow's `GaussianBlur`
    WARP = 15  # filter, 3 bytes of fill, and the 6 numbers that take a point of the result to its source
    PERSPECTIVE = 16  # the same with 8 numbers
    REFRAME = 17  # a further crop, resize, pad and flip: the fields `FRAME` of a row
    EXTEND = 18  # one of `EXTENDING_MODES` by its place, and the lines added left, above, right and below
    ERASE = 19  # top, left, height, width, and a byte for each channel
    PATCH = 20  # top, left, height, width, 3 scales, 3 biases and a seed: `noise * scale + bias`, in floats


class Manner(IntEnum):
    """Whose arithmetic an edit repeats: Pillow's, or that of torchvision's v1 or v2 on a tensor of bytes."""

    PILLOW = 0
    V1 = 1
    V2 = 2


VALUES = 15
EDIT = np.dtype([("kind", np.int32), ("manner", np.int32), ("values", np.float64, VALUES)])
