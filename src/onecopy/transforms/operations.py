"""Plain records of what a step has decided on. One record is applied to every leaf of a sample.

`apply` acts on an image. `move` returns the new mask, boxes or keypoints, and leaves to torchvision's own
functions whatever is not worth a quicker way.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from onecopy.transforms import matrices
from onecopy.transforms.elementwise import Numbers, anywhere, positive_part, rounded
from onecopy.transforms.geometry import Color, Geometry, Unfusable
from onecopy.transforms.imaging.agreement import warps_agree
from onecopy.transforms.imaging.edits import EXTENDING_MODES, Kind, Manner
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.patches import Patch
from onecopy.transforms.imaging.render import edited
from onecopy.transforms.imaging.table import FILTERS, NEAREST
from onecopy.transforms.masks import MaskArray, real

Annotation = MaskArray | torch.Tensor  # a mask, boxes or keypoints
WARP_FILTERS = {**FILTERS, "nearest": NEAREST}
CLASSES = {
    "pil": Image.Image,
    "array": np.ndarray,
    "tensor": torch.Tensor,
    "tv_image": tv_tensors.Image,
    "mask": tv_tensors.Mask,
}


class Fill:
    """A transform's `fill`: a number, one for each channel, or a dict of those by the type of the leaf."""

    def __init__(self, setting: object) -> None:
        self._by_class = setting if isinstance(setting, dict) else {"others": setting}
        self._colors: dict[tuple[str, int], Color] = {}

    @property
    def is_scalar(self) -> bool:
        return all(each is None or isinstance(each, int | float) for each in self._by_class.values())

    def of_class(self, kind: type) -> Any:
        return self._by_class.get(kind, self._by_class.get("others"))

    def of_type(self, image_type: ImageType) -> Any:
        return self.of_class(CLASSES[image_type.kind])

    def of_image(self, image_type: ImageType) -> Color:
        if (key := image_type[:2]) not in self._colors:
            if (values := self._levels(image_type)) is None:
                raise Unfusable("its fill is not a byte for each channel")
            self._colors[key] = tuple(map(int, values)) * (image_type.channels // len(values))
        return self._colors[key]

    def exactly(self, image_type: ImageType) -> Color | None:
        """Return the fill, if it is one byte or one for each channel. `of_image` cuts fractions off."""
        values = self._levels(image_type)
        return None if values is None or any(value % 1 for value in values) else tuple(map(int, values))

    def _levels(self, image_type: ImageType) -> Sequence[float] | None:
        fill = self.of_type(image_type) or 0
        values = fill if isinstance(fill, list | tuple) else (fill,)
        is_color = all(isinstance(value, int | float) and 0 <= value <= 255 for value in values)
        return values if is_color and len(values) in (1, image_type.channels) else None


BLACK = Fill(0)


class Operation:
    __slots__ = ()

    def apply(self, image: Geometry) -> None:
        """Change an image, or a batch of them."""

    def move(self, leaf: Annotation) -> Annotation:
        return leaf

    def move_all(self, masks: Geometry) -> None:
        """Change the masks of a batch."""
        self.apply(masks)


Operations = Sequence[Operation]


@dataclass(slots=True)
class Crop(Operation):
    top: Numbers
    left: Numbers
    height: Numbers
    width: Numbers

    def apply(self, image: Geometry) -> None:
        image.crop(self.top, self.left, self.height, self.width)

    def move(self, leaf: Annotation) -> Annotation:
        box = self.top, self.left, self.height, self.width
        return leaf.cropped(*box) if type(leaf) is MaskArray else functional.crop(leaf, *box)


@dataclass(slots=True)
class CenterCrop(Operation):
    """An image that is too small is padded first."""

    height: int
    width: int
    fill: Fill = BLACK
    padding_mode: str = "constant"

    def apply(self, image: Geometry) -> None:
        rows, columns = positive_part(self.height - image.height), positive_part(self.width - image.width)
        if anywhere(rows + columns):
            sides = columns // 2, rows // 2, (columns + 1) // 2, (rows + 1) // 2
            Pad(*sides, self.fill, self.padding_mode).apply(image)
        top, left = rounded((image.height - self.height) / 2), rounded((image.width - self.width) / 2)
        image.crop(top, left, self.height, self.width)

    def move(self, leaf: Annotation) -> Annotation:
        return functional.center_crop(real(leaf), [self.height, self.width])  # type: ignore[no-any-return]


@dataclass(slots=True)
class Resize(Operation):
    height: Numbers
    width: Numbers
    mode: Any  # a name, or for a batch an array of `FILTERS`
    mask_mode: str = "nearest"  # what torchvision is told, which chooses between two kinds of nearest
    is_fixed: bool = False  # whether the same image gets the same size at every read

    def apply(self, image: Geometry) -> None:
        is_empty = anywhere(self.height * self.width * image.height * image.width == 0)
        if self.is_fixed and not is_empty and image.resize_in_cache(self.height, self.width, self.mode):
            return
        filter = FILTERS.get(self.mode) if type(self.mode) is str else self.mode
        if filter is not None and not is_empty:
            image.resize(self.height, self.width, filter)
        else:
            image.apply_library(lambda real_image: self._by_library(real_image, self.mode))

    def move(self, leaf: Annotation) -> Annotation:
        if type(leaf) is MaskArray and self.mask_mode == "nearest":
            return leaf.resized(self.height, self.width)
        return self._by_library(real(leaf), self.mask_mode)  # type: ignore[no-any-return]

    def _by_library(self, leaf: object, mode: str) -> Any:
        return functional.resize(leaf, [self.height, self.width], InterpolationMode(mode))


@dataclass(slots=True)
class Pad(Operation):
    left: Numbers
    top: Numbers
    right: Numbers
    bottom: Numbers
    fill: Fill
    mode: str

    def apply(self, image: Geometry) -> None:
        sides = self.left, self.top, self.right, self.bottom
        if self.mode == "constant":
            image.pad(*sides, self.fill.of_image(image.type))
        else:
            image.extend(EXTENDING_MODES.index(self.mode), *sides)

    def move(self, leaf: Annotation) -> Annotation:
        leaf, sides = real(leaf), [self.left, self.top, self.right, self.bottom]
        return functional.pad(leaf, sides, self.fill.of_class(type(leaf)), self.mode)  # type: ignore[no-any-return]


@dataclass(slots=True)
class Flip(Operation):
    horizontal: Numbers
    vertical: Numbers

    def apply(self, image: Geometry) -> None:
        image.flip(self.horizontal, self.vertical)

    def move(self, leaf: Annotation) -> Annotation:
        if type(leaf) is MaskArray:
            return leaf.flipped(self.horizontal, self.vertical)
        leaf = functional.horizontal_flip(leaf) if self.horizontal else leaf
        return functional.vertical_flip(leaf) if self.vertical else leaf


@dataclass(slots=True)
class Warp(Operation):
    """A call of torchvision's `rotate`, `affine` or `perspective`."""

    mode: str
    fill: Fill
    library: ModuleType  # torchvision's functions, v1 or v2
    function: str
    arguments: dict[str, Any]

    def apply(self, image: Geometry) -> None:
        if edit := self._edit(image, self.mode):
            return image.edit(*edit)
        fill = self.fill.of_type(image.type)
        return image.apply_library(lambda real_image: self._by_library(real_image, fill))

    def move_all(self, masks: Geometry) -> None:
        if not (edit := self._edit(masks, "nearest")):
            raise Unfusable("only its library warps its masks, one at a time")
        masks.edit(*edit)

    def move(self, leaf: Annotation) -> Annotation:
        if type(leaf) is MaskArray and leaf.array.dtype == np.uint8:
            height, width = leaf.array.shape[-2:]
            is_one = leaf.array.size == height * width
            if is_one and (edit := self._edit(Geometry(height, width, ImageType("mask", 1)), "nearest")):
                pixels = np.ascontiguousarray(leaf.array).reshape(height, width, 1)
                return MaskArray(edited(pixels, [edit]).reshape(leaf.array.shape))
        leaf = real(leaf)
        return self._by_library(leaf, self.fill.of_class(type(leaf)))  # type: ignore[no-any-return]

    def _edit(self, image: Geometry, mode: str) -> tuple[Kind, Manner, tuple[Numbers, ...]] | None:
        """Return None if only the library gives the right result."""
        is_v2 = self.library is functional
        manner = manner_for(image.type, is_v2=is_v2)
        # What is moved without blending may be a mask, in which a tie that went the other way would show.
        if "expand" in self.arguments or (mode == "nearest" and not warps_agree(manner)):
            return None
        fill = self.fill.of_image(image.type) if manner == Manner.PILLOW else self.fill.exactly(image.type)
        if fill is None:
            return None
        if self.function == "perspective":
            kind, matrix = Kind.PERSPECTIVE, matrices.perspective(**self.arguments)
        else:
            kind, matrix = Kind.WARP, getattr(matrices, self.function)(image, is_v2, **self.arguments)
        has_fill = self.fill.of_type(image.type) is not None
        return (kind, manner, (WARP_FILTERS[mode], *(fill * 3)[:3], *matrix, has_fill)) if matrix else None

    def _by_library(self, leaf: object, fill: object) -> Any:
        function = getattr(self.library, self.function)
        return function(leaf, **self.arguments, interpolation=InterpolationMode(self.mode), fill=fill)


class _OnImages(Operation):
    """It leaves masks, boxes and keypoints alone."""

    __slots__ = ()

    def move_all(self, masks: Geometry) -> None:
        pass


@dataclass(slots=True)
class Adjust(_OnImages):
    """One of the kernel's edits."""

    kind: Numbers
    values: Sequence[Numbers] = ()
    is_v2: bool = False

    def apply(self, image: Geometry) -> None:
        image.edit(self.kind, manner_for(image.type, is_v2=self.is_v2), self.values)


def manner_for(image: ImageType, *, is_v2: bool) -> Manner:
    return Manner.PILLOW if image.kind == "pil" else Manner.V2 if is_v2 else Manner.V1


@dataclass(slots=True)
class Erase(_OnImages):
    patch: Patch

    def apply(self, image: Geometry) -> None:
        if image.type.floats is not None:
            image.patches += (self.patch,)
        else:
            box, color = self.patch.box, self.patch.color.ravel().tolist()
            image.edit(Kind.ERASE, Manner.PILLOW, (*box, *(color * 3)[:3]))


@dataclass(slots=True)
class NormalizePatches(_OnImages):
    """The image itself is normalised by its type's floats, which do not reach what was erased."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    def apply(self, image: Geometry) -> None:
        if image.patches:
            image.patches = tuple(patch.normalized(self.mean, self.std) for patch in image.patches)
