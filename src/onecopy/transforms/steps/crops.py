"""The steps that move whole pixels: crops, padding and flips."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onecopy.transforms import operations
from onecopy.transforms.elementwise import Numbers, anywhere, everywhere, positive_part
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.edits import EXTENDING_MODES
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import BLACK, Fill, Operations
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import LibraryTransform, Step, pair, require, require_movable


class _Moving(Step):
    draws_batches = True
    is_slow = False

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image)
        return image


class HorizontalFlip(_Moving):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance = transform.p

    def draw(self, image: Geometry, random: Generators) -> Operations:
        flips = random.torch.chance(self._chance)
        return (operations.Flip(flips, False),) if anywhere(flips) else ()


class VerticalFlip(HorizontalFlip):
    def draw(self, image: Geometry, random: Generators) -> Operations:
        flips = random.torch.chance(self._chance)
        return (operations.Flip(False, flips),) if anywhere(flips) else ()


class _Padding(_Moving):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._fill = Fill(transform.fill) if hasattr(transform, "fill") else BLACK
        self._mode = getattr(transform, "padding_mode", "constant")
        self._may_pad = True
        require(self._mode == "constant" or self._mode in EXTENDING_MODES, f"it pads by {self._mode}")

    def output_type(self, image: ImageType) -> ImageType:
        require_movable(image, self._fill if self._may_pad and self._mode == "constant" else None)
        if self._may_pad and (self._mode != "constant" or (image.is_tensor and not self.is_v2)):
            require(self._fill.is_scalar, "its fill is not one number")
        return image

    def _pad(
        self, image: Geometry, left: Numbers, top: Numbers, right: Numbers, bottom: Numbers
    ) -> Operations:
        if not anywhere(left + top + right + bottom):
            return ()
        if self._mode in ("reflect", "symmetric"):
            width, height = image.width, image.height
            fits = (left < width) & (right < width) & (top < height) & (bottom < height)
            require(everywhere(fits), "it mirrors more than the whole image")
        return (operations.Pad(left, top, right, bottom, self._fill, self._mode),)


class Pad(_Padding):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._sides = _sides(transform.padding)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return self._pad(image, *self._sides)


class CenterCrop(_Padding):
    """Also timm's `CenterCropOrPad`, which has a `fill` and a `padding_mode`."""

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._operation = operations.CenterCrop(*pair(transform.size), self._fill, self._mode)

    def output_type(self, image: ImageType) -> ImageType:
        require(self._mode == "constant" or not image.is_tensor, "it mirrors a tensor")
        return super().output_type(image)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return (self._operation,)


class RandomCrop(_Padding):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        padding: Any = transform.padding or 0
        if self.is_v2 and padding:  # It keeps left, right, top, bottom.
            padding = [padding[0], padding[2], padding[1], padding[3]]
        self._size, self._sides, self._grows = pair(transform.size), _sides(padding), transform.pad_if_needed
        self._may_pad = any(self._sides) or self._grows

    def draw(self, image: Geometry, random: Generators) -> Operations:
        (height, width), (left, top, right, bottom) = self._size, self._sides
        spare_rows, spare_columns = image.height + top + bottom - height, image.width + left + right - width
        if anywhere((spare_rows < 0) | (spare_columns < 0)):
            require(self._grows, "an image is smaller than its crop")
            # v1 pads twice, and the second time it mirrors the first padding.
            require(self._mode == "constant" or not any(self._sides), "it pads an image twice")
            rows, columns = positive_part(-spare_rows), positive_part(-spare_columns)
            left, top, right, bottom = left + columns, top + rows, right + columns, bottom + rows
            spare_rows, spare_columns = abs(spare_rows), abs(spare_columns)
        padding = self._pad(image, left, top, right, bottom)
        # v2 draws for each side that has room, and v1 for both if either has.
        has_rows, has_columns = spare_rows > 0, spare_columns > 0
        if not self.is_v2:
            has_rows = has_columns = has_rows | has_columns
        down = random.torch.below(spare_rows + 1, needed=has_rows)
        across = random.torch.below(spare_columns + 1, needed=has_columns)
        if type(down) is int and not (has_rows or has_columns):  # A crop would also clamp boxes.
            return padding
        return *padding, operations.Crop(down, across, height, width)


class RandomZoomOut(_Padding):
    draws_batches = False

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._chance, self._zoom = transform.p, tuple(transform.side_range)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        generator, (low, high) = random.torch, self._zoom
        if not generator.chance(self._chance):
            return ()
        single = np.float32  # torchvision computes this in float32.
        zoom = single(low) + single(generator.random()) * single(high - low)
        columns, rows = (int(single(side) * zoom) - side for side in (image.width, image.height))
        left, top = (int(single(spare) * single(generator.random())) for spare in (columns, rows))
        return (operations.Pad(left, top, columns - left, rows - top, self._fill, self._mode),)


class TimmRandomCropOrPad(CenterCrop):
    draws_batches = False

    def draw(self, image: Geometry, random: Generators) -> Operations:
        height, width = self._operation.height, self._operation.width
        rows, columns = height - image.height, width - image.width  # that are missing, or spare if negative
        down, across = random.python.below(abs(rows) + 1), random.python.below(abs(columns) + 1)
        top, bottom = (down, rows - down) if rows > 0 else (0, 0)
        left, right = (across, columns - across) if columns > 0 else (0, 0)
        crop = operations.Crop(down - top, across - left, height, width)
        if rows <= 0 and columns <= 0:
            return (crop,)
        return operations.Pad(left, top, right, bottom, self._fill, self._mode), crop


class TimmTrimBorder(_Moving):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._border = transform.border_size
        require(type(self._border) is int and self._border >= 0, "its border is not a number of pixels")

    def draw(self, image: Geometry, random: Generators) -> Operations:
        height, width = image.height - 2 * self._border, image.width - 2 * self._border
        require(everywhere((height > 0) & (width > 0)), "it leaves nothing of an image")
        return (operations.Crop(self._border, self._border, height, width),)


def _sides(padding: float | Sequence[float]) -> tuple[int, int, int, int]:
    values = [padding] if isinstance(padding, int | float) else list(padding)
    is_plain = len(values) in (1, 2, 4) and all(value == int(value) >= 0 for value in values)
    require(is_plain, "its padding is negative or has fractions")
    left, top, right, bottom = map(int, values * (4 // len(values)))
    return left, top, right, bottom
