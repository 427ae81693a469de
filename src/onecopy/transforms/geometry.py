"""What is still to be done to an image or a batch, in the terms of the compiled kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from onecopy.transforms.elementwise import Numbers, among, anywhere, as_one, where
from onecopy.transforms.imaging.edits import NO_EDIT, Edit, Kind, Manner, list_edits
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.patches import Patch
from onecopy.transforms.imaging.table import BILINEAR, NEAREST, frames_of
from onecopy.transforms.masks import NUMPY_DTYPES, MaskArray, real

G = TypeVar("G", bound="Geometry")
Placed = TypeVar("Placed", Edit, Patch)
Color = tuple[int, ...]  # a byte for each channel


class Unfusable(Exception):
    """Says why a step has to run as written."""


class Geometry:
    """Crops, a resize, padding and flips merge into one frame, which takes one pass. It is, in this order:

    1. Cut out the box `top`, `left`, `box_height`, `box_width`.
    2. Resize it to `resized_height`, `resized_width`, by `filter`.
    3. Take the window `window_top`, `window_left`, `height`, `width`. Where it overhangs, it is `fill`.
    4. Flip the window, if `hflip` or `vflip`.

    What cannot be merged ends the frame, which joins the `edits` that come before the next one. After the
    last frame comes the step to floats, and then the `patches`.

    For a batch, each number is an array with an entry for each image, or one number for all.
    """

    masks: MaskGeometry | None = None  # in a batch whose images have one each
    edits: tuple[Edit, ...] = ()
    patches: tuple[Patch, ...] = ()
    _reads_source = True  # whether this frame is the first, which is needed even if it changes nothing

    def __init__(self, height: Numbers, width: Numbers, image_type: ImageType) -> None:
        self.type = image_type
        self.channels = image_type.channels  # In the middle of a step, `type` still has the old number.
        self.count = np.size(height)
        self._reset(height, width)

    def _reset(self, height: Numbers, width: Numbers) -> None:
        self.top = self.left = self.window_top = self.window_left = 0
        self.height = self.resized_height = self.box_height = height
        self.width = self.resized_width = self.box_width = width
        self.hflip: Numbers = False
        self.vflip: Numbers = False
        self.filter: Numbers = None  # None until it is resized
        self.fill: Color | None = None  # None until it is padded
        self._is_whole, self._window_is_cropped = True, False

    def copy(self: G) -> G:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def frame(self) -> tuple[Numbers, ...]:
        """Return the numbers of `table.FRAME`."""
        return (
            self.top, self.left, self.box_height, self.box_width, self.resized_height, self.resized_width,
            self.window_top, self.window_left, self.height, self.width, self.hflip, self.vflip,
            BILINEAR if self.filter is None else self.filter, *((self.fill or (0,)) * 3)[:3],
        )  # fmt: skip

    def end_frame(self) -> None:
        if self._reads_source or not self._is_whole:
            self.edits += (Edit(Kind.REFRAME, Manner.PILLOW, self.frame()),)
            self._reset(self.height, self.width)
            self._reads_source = False

    def recipe(self) -> tuple[Sequence[Numbers], tuple[Edit, ...]]:
        """Return the first frame, and the edits that follow it."""
        if self._reads_source:
            return self.frame(), ()
        last = () if self._is_whole else (Edit(Kind.REFRAME, Manner.PILLOW, self.frame()),)
        return self.edits[0].values, self.edits[1:] + last

    def edit(self, kind: Numbers, manner: Manner, values: Sequence[Numbers]) -> None:
        if kind is not NO_EDIT:
            self.end_frame()
            self.edits += (Edit(kind, manner, values),)
            if kind is Kind.GRAY:
                self.channels = values[0]

    def extend(self, mode: int, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers) -> None:
        """Pad with the image's own pixels."""
        self.edit(Kind.EXTEND, Manner.PILLOW, (mode, left, top, right, bottom))
        self._reset(self.height + top + bottom, self.width + left + right)

    def apply_library(self, function: Any) -> None:
        raise Unfusable("only its library can do it, one sample at a time")

    def resize_in_cache(self, height: int, width: int, mode: str) -> bool:
        return False

    def crop(self, top: Numbers, left: Numbers, height: Numbers, width: Numbers) -> None:
        """Keep a box that lies inside the image."""
        if self.vflip is not False:
            top = where(self.vflip, self.height - top - height, top)
        if self.hflip is not False:
            left = where(self.hflip, self.width - left - width, left)
        self.height, self.width, self._is_whole = height, width, False
        if self.filter is None and self.fill is None:
            self.top, self.left = self.top + top, self.left + left
            self.box_height = self.resized_height = height
            self.box_width = self.resized_width = width
        else:
            self.window_top, self.window_left = self.window_top + top, self.window_left + left
            self._window_is_cropped = True

    def resize(self, height: Numbers, width: Numbers, filter: Numbers) -> None:
        """Resize by a symmetric filter, which gives the same before a flip and after it."""
        if not anywhere((height != self.height) | (width != self.width)):
            self.height, self.width = height, width  # For a batch, one number may replace an array.
            return
        if self.filter is not None or self.fill is not None:
            self.end_frame()
        self.height = self.resized_height = height
        self.width = self.resized_width = width
        self.filter, self._is_whole = filter, False

    def pad(self, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers, fill: Color) -> None:
        # A wider window would show the pixels that a crop has taken away.
        if self._window_is_cropped or self.fill not in (None, fill):
            self.end_frame()
        self.window_top = self.window_top - where(self.vflip, bottom, top)
        self.window_left = self.window_left - where(self.hflip, right, left)
        self.height, self.width = self.height + top + bottom, self.width + left + right
        self.fill, self._is_whole = fill, False

    def flip(self, horizontal: Numbers, vertical: Numbers) -> None:
        self.hflip, self.vflip = self.hflip ^ horizontal, self.vflip ^ vertical
        self._is_whole = False

    def among(self: G, places: NDArray[np.intp]) -> G:
        """Return some images of a batch as they now are. `join` takes back what is then done to them."""
        part = self.copy()
        part.edits, part.patches, part._reads_source, part.count = (), (), False, len(places)
        part._reset(among(self.height, places), among(self.width, places))
        return part

    def join(self, part: Geometry, places: NDArray[np.intp]) -> None:
        part.end_frame()
        self.patches += _placed(part.patches, places)
        if part.edits:
            self.end_frame()
            self.edits += _placed(part.edits, places)
            sides = zip((self.height, self.width), (part.height, part.width))
            self._reset(*(old if old is new else self._joined(old, new, places) for old, new in sides))

    def _joined(self, old: Numbers, new: Numbers, places: NDArray[np.intp]) -> Numbers:
        numbers = np.full(self.count, old)
        numbers[places] = new
        return as_one(numbers)

    def write_rows(self, rows: NDArray[np.void]) -> NDArray[np.void]:
        """Fill in a batch's rows but for their sources and slots, and return the edits that they point to."""
        frame, edits = self.recipe()
        for column, numbers in zip(frames_of(rows).T, frame):
            column[:] = numbers
        return list_edits([*edits, *map(Patch.as_edit, self.patches)], rows)


def _placed(records: Sequence[Placed], places: NDArray[np.intp]) -> tuple[Placed, ...]:
    return tuple(
        type(each)(*each[:-1], places if each.among is None else places[each.among]) for each in records
    )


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

    def resize(self, height: Numbers, width: Numbers, filter: Numbers) -> None:
        if anywhere(self.hflip | self.vflip):  # The nearest pixels are not symmetric.
            self.end_frame()
        super().resize(height, width, NEAREST)

    def pad(self, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers, fill: Color) -> None:
        if self.dtype != np.uint8:  # The fill may have been cut to a byte.
            raise Unfusable("it pads masks that are no longer bytes")
        super().pad(left, top, right, bottom, fill)
