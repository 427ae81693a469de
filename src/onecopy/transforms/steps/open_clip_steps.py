"""The steps of open_clip's that neither torchvision nor timm has."""

from __future__ import annotations

from onecopy.transforms.elementwise import everywhere, rounded, where
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.edits import Kind
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Adjust, Flip, Operations
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import LibraryTransform, Step, pair, require
from onecopy.transforms.steps.conversions import ToTensor
from onecopy.transforms.steps.resizes import _Resizing

_NOT_PIL = "its input is not a PIL image"
# It moves nothing, but the result is a new image as `convert`'s is, which later steps may draw on.
_ANOTHER_IMAGE = (Flip(False, False),)


class ConvertToRgb(Step):
    """The function `_convert_to_rgb`. An image that is RGB already is neither decoded nor copied by it."""

    draws_batches = True
    is_slow = False

    def output_type(self, image: ImageType) -> ImageType:
        require(image.kind == "pil", _NOT_PIL)
        return image._replace(channels=3)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        if image.type.kind != "pil":
            return ()
        return _ANOTHER_IMAGE if image.type.channels == 3 else (Adjust(Kind.GRAY, (3,)),)


class MaybeConvertMode(ConvertToRgb):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        require(transform.mode == "RGB", "it converts to another mode than RGB")

    def output_type(self, image: ImageType) -> ImageType:
        return super().output_type(image) if image.kind == "pil" else image


class MaybeToTensor(ToTensor):
    def output_type(self, image: ImageType) -> ImageType:
        if not image.is_tensor:
            return super().output_type(image)
        require(image.floats is not None, "its input is a tensor of bytes")  # Only some releases scale it.
        return image


class ResizeKeepRatio(_Resizing):
    draws_batches = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._size, self._longest = pair(transform.size), transform.longest
        require(len(transform.size) == 2, "its size has only one side")
        is_random = transform.random_scale_prob > 0 or transform.random_aspect_prob > 0
        require(not (is_random or self._picks_mode), "it draws its scale, aspect or interpolation")

    def output_type(self, image: ImageType) -> ImageType:
        require(image.kind == "pil", _NOT_PIL)  # Only some releases take a tensor.
        return super().output_type(image)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        down, across = image.height / self._size[0], image.width / self._size[1]
        most, least = where(down > across, down, across), where(down > across, across, down)
        shrink = most * self._longest + least * (1.0 - self._longest)
        height, width = rounded(image.height / shrink), rounded(image.width / shrink)
        require(everywhere((height > 0) & (width > 0)), "it leaves an image no pixel")  # or one, by release
        return self._resize(height, width, random)
