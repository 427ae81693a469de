"""Crops, a resize, padding and flips, merged into what the compiled kernel does in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from onecopy.transforms.elementwise import Numbers, anywhere, where
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.table import FILTERS, NEAREST
from onecopy.transforms.masks import NUMPY_DTYPES, MaskArray, real

Color = tuple[int, ...]  # a byte for each channel


class Unfusable(Exception):
    """Says why a step has to run as written."""


class Geometry:
    """What is still to be done to an image, in this order:

    1. Cut out the box `top`, `left`, `box_height`, `box_width`.
    2. Resize it to `resized_height`, `resized_width`, by `mode`.
    3. Take the window `window_top`, `window_left`, `height`, `width`. Where it overhangs, it is `fill`.
    4. Flip the window, if `hflip` or `vflip`.

    For a batch, each number is an array with an entry for each image, or one number for all.
    """

    masks: MaskGeometry | None = None  # in a batch whose images have one each

    def __init__(self, height: Numbers, width: Numbers, image_type: ImageType) -> None:
        self.type = image_type
        self._reset(height, width)

    def _reset(self, height: Numbers, width: Numbers) -> None:
        self.top = self.left = self.window_top = self.window_left = 0
        self.height = self.resized_height = self.box_height = height
        self.width = self.resized_width = self.box_width = width
        self.hflip: Numbers = False
        self.vflip: Numbers = False
        self.mode: str | None = None  # None until it is resized
        self.fill: Color | None = None  # None until it is padded
        self._window_is_cropped = False

    def render(self) -> None:
        """Do what is pending, since the next operation cannot be merged with it."""
        raise Unfusable("its steps do not merge into one pass")

    def crop(self, top: Numbers, left: Numbers, height: Numbers, width: Numbers) -> None:
        """Keep a box that lies inside the image."""
        if self.vflip is not False:
            top = where(self.vflip, self.height - top - height, top)
        if self.hflip is not False:
            left = where(self.hflip, self.width - left - width, left)
        self.height, self.width = height, width
        if self.mode is None and self.fill is None:
            self.top, self.left = self.top + top, self.left + left
            self.box_height = self.resized_height = height
            self.box_width = self.resized_width = width
        else:
            self.window_top, self.window_left = self.window_top + top, self.window_left + left
            self._window_is_cropped = True

    def resize(self, height: Numbers, width: Numbers, mode: str) -> None:
        """Resize by a symmetric filter, which gives the same before a flip and after it."""
        if not anywhere((height != self.height) | (width != self.width)):
            self.height, self.width = height, width  # For a batch, one number may replace an array.
            return
        if self.mode is not None or self.fill is not None:
            self.render()
        self.height = self.resized_height = height
        self.width = self.resized_width = width
        self.mode = mode

    def pad(self, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers, fill: Color) -> None:
        # A wider window would show the pixels that a crop has taken away.
        if self._window_is_cropped or self.fill not in (None, fill):
            self.render()
        self.window_top = self.window_top - where(self.vflip, bottom, top)
        self.window_left = self.window_left - where(self.hflip, right, left)
        self.height, self.width = self.height + top + bottom, self.width + left + right
        self.fill = fill

    def flip(self, horizontal: Numbers, vertical: Numbers) -> None:
        self.hflip, self.vflip = self.hflip ^ horizontal, self.vflip ^ vertical

    def write_rows(self, rows: NDArray[np.void]) -> None:
        """Fill in the geometry of the kernel's table. The source and the slot are left to the caller."""
        rows["top"], rows["left"] = self.top, self.left
        rows["box_height"], rows["box_width"] = self.box_height, self.box_width
        rows["resized_height"], rows["resized_width"] = self.resized_height, self.resized_width
        rows["window_top"], rows["window_left"] = self.window_top, self.window_left
        rows["flip_x"], rows["flip_y"] = self.hflip, self.vflip
        rows["filter"] = FILTERS[self.mode or "bilinear"]
        rows["fill"] = self.fill or 0


class MaskGeometry(Geometry):
    """The same for the masks of a batch, which are stored as bytes and resized by the nearest pixel."""

    def __init__(self, height: Numbers, width: Numbers) -> None:
        super().__init__(height, width, ImageType("mask", 1))
        self.leaf_class: ImageType | type = tv_tensors.Mask
        # A mask with every byte. The steps convert it, which shows what they would make of the real ones.
        self.example: MaskArray | torch.Tensor = MaskArray(np.arange(256, dtype=np.uint8)[None])

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype that the bytes have become, or None if that is more than a cast that keeps them."""
        values = real(self.example).as_subclass(torch.Tensor)
        return NUMPY_DTYPES.get(values.dtype) if values.tolist() == [list(range(256))] else None

    def resize(self, height: Numbers, width: Numbers, mode: str) -> None:
        if anywhere(self.hflip | self.vflip):  # The nearest pixels are not symmetric.
            self.render()
        super().resize(height, width, mode)

    def pad(self, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers, fill: Color) -> None:
        if self.dtype != np.uint8:  # The fill may have been cut to a byte.
            self.render()
        super().pad(left, top, right, bottom, fill)

    def write_rows(self, rows: NDArray[np.void]) -> None:
        super().write_rows(rows)
        rows["filter"] = NEAREST
