"""What a fused step is, and the checks that steps share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any, ClassVar

import torch
from PIL import Image
from torchvision.transforms import v2

from onecopy.system.patches import unhooked
from onecopy.system.torch_internals import has_hooks
from onecopy.transforms.geometry import Geometry, Unfusable
from onecopy.transforms.imaging.edits import Manner
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.operations import Annotation, Fill, Operations, manner_for
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.recognition import LIBRARIES, UNKNOWN, Libraries, is_known, last_libraries

PATCHED = "it has been hooked or patched"

LibraryTransform = Any  # a step of torchvision's, timm's or open_clip's, none of which ships types


class Step:
    """Our version of one transform of a library.

    The constructor reads the transform's settings, `output_type` looks at an image's type, and `draw` at its
    size. Each of the three may raise `Unfusable`, and the transform then runs as written, with its own
    result or its own error.
    """

    draws_batches: ClassVar[bool] = False  # `draw` also takes arrays.
    needs_one_size: ClassVar[bool] = True  # All the leaves of a sample must have the same size.
    needs_one_depth: ClassVar[bool] = False  # All its images must have the same number of channels.
    needs_one_image: ClassVar[bool] = False
    is_slow: ClassVar[bool] = True  # Fusing a `Compose` with it pays for converting the image there and back.

    def __init__(self, transform: LibraryTransform) -> None:
        self.is_v2 = isinstance(transform, v2.Transform)

    def output_type(self, image: ImageType) -> ImageType:
        """Return the type of the image that the library would return."""
        require_bytes(image)
        return image

    def require_exact(self, image: ImageType) -> None:
        """Raise if it would give such an image other values than the library does."""

    def _require_agreement(self, image: ImageType, *agree: Callable[[Manner], bool]) -> None:
        require(image.floats is None, "fusing it would round floats to bytes")
        manner = manner_for(image, is_v2=self.is_v2)
        does_agree = all(each(manner) for each in agree)
        require(does_agree, "this build of its library rounds otherwise than onecopy")

    def annotation_class(self, kind: type) -> type:
        """Return the class that a mask, boxes, keypoints or a NumPy array has after the step."""
        return kind

    def draw(self, image: Geometry, random: Generators) -> Operations:
        """Decide what to do to a sample, from its image's `height` and `width`.

        It makes the library's own draws, in the library's order. It raises before the first or not at all.
        """
        return ()

    def convert(self, leaf: Annotation) -> Annotation:
        """Change the type of a mask, boxes or keypoints."""
        return leaf


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unfusable(reason)


def require_bytes(image: ImageType) -> None:
    require(image.kind != "array", "its input is a NumPy array")
    require(image.floats is None, "it comes after the step to floats")


def require_movable(image: ImageType, fill: Fill | None = None) -> None:
    """Moving pixels commutes with the step to floats, so it can be done first, on bytes."""
    require(image.kind != "array", "its input is a NumPy array")
    require(not image.patched, "it comes after RandomErasing on floats")
    if fill is not None:
        fill.of_image(image)
        if image.floats is not None:
            setting = fill.of_type(image)
            is_zero = not (any(setting) if isinstance(setting, list | tuple) else setting)
            require(is_zero and not any(image.floats.bias), "it fills floats with a constant")


def mode_name(interpolation: object) -> str:
    """Read an `InterpolationMode`, its name, or one of Pillow's constants."""
    value = getattr(interpolation, "value", interpolation)
    return Image.Resampling(value).name.lower() if isinstance(value, int) else str(value)


def pair(size: int | Sequence[int]) -> tuple[int, int]:
    """Read a size that is given as one side or as (height, width)."""
    sides = [size] if isinstance(size, int) else list(size)
    is_size = len(sides) in (1, 2) and all(side == int(side) > 0 for side in sides)
    require(is_size, "its size is not one or two positive integers")
    return int(sides[0]), int(sides[-1])


def bounds(setting: Sequence[float]) -> tuple[float, float]:
    low, high = setting
    require(low <= high, "one of its ranges runs backwards")
    return low, high


def positive_bounds(setting: Sequence[float]) -> tuple[float, float]:
    """torch draws in float32, where a smaller number may be 0."""
    low, high = bounds(setting)
    require(low > 1e-30, "one of its ranges is not positive")
    return low, high


def obstacle_in(transform: LibraryTransform, kind: type | None = None) -> str:
    """Say why calling a transform, as a `kind`, may not run the code that we know, or return ""."""
    if type(transform) is FunctionType:
        return "" if is_known(transform) else UNKNOWN
    kind = kind or type(transform)
    call = torch.nn.Module.__call__ if issubclass(kind, torch.nn.Module) else None
    names, is_librarys = _read_class(kind, last_libraries(), call, getattr(kind, "forward", None))
    # An attribute may hide a method, or a setting of the class.
    if has_hooks(transform) or not names.isdisjoint(vars(transform)):
        return PATCHED
    return "" if is_librarys else UNKNOWN


@lru_cache(maxsize=256)
def _read_class(kind: type, _: Libraries, *methods: object) -> tuple[frozenset[str], bool]:
    """Return the names in a class, and whether its code is known."""
    # A digest lacks the methods from torch. Their globals tell, since `functools.wraps` copies `__module__`.
    present = filter(None, (unhooked(kind.__call__), *methods))
    homes = (getattr(method, "__globals__", {}).get("__name__", "") for method in present)
    is_librarys = all(home.partition(".")[0] in ("torch", *LIBRARIES) for home in homes)
    return frozenset(dir(kind)), (kind is torch.nn.Sequential or is_known(kind)) and is_librarys
