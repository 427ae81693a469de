"""The steps to tensors and floats. They touch no pixel, and only change the type that an image stands for."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torchvision import tv_tensors

from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.forms import STORAGE_DTYPES, Floats, ImageType
from onecopy.transforms.masks import NUMPY_DTYPES, MaskArray, real
from onecopy.transforms.operations import CLASSES, Annotation, NormalizePatches
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import LibraryTransform, Operations, Step, require


class Identity(Step):
    draws_batches = True
    needs_one_size = False
    is_slow = False

    def output_type(self, image: ImageType) -> ImageType:
        return image


class _FromArrays(Identity):
    """In v2, these also convert every NumPy array in a sample."""

    def annotation_class(self, kind: type) -> type:
        require(kind is not np.ndarray, "the sample holds a NumPy array")
        return kind


class ToTensor(_FromArrays):
    is_slow = True

    def output_type(self, image: ImageType) -> ImageType:
        if image.is_tensor:
            require(self.is_v2, "its input is a tensor already")
            return image
        require(torch.get_default_dtype() == torch.float32, "torch's default dtype is not float32")
        return _as_floats(image._replace(kind="tensor"), torch.float32, 1 / 255)


class TimmMaybeToTensor(ToTensor):
    def output_type(self, image: ImageType) -> ImageType:
        return image if image.is_tensor else super().output_type(image)


class PILToTensor(Identity):
    def output_type(self, image: ImageType) -> ImageType:
        require(image.kind == "pil" or self.is_v2, "its input is not a PIL image")
        return image._replace(kind="tensor") if image.kind == "pil" else image


class TimmMaybePILToTensor(PILToTensor):
    def output_type(self, image: ImageType) -> ImageType:
        return image if image.is_tensor else super().output_type(image)


class ToImage(_FromArrays):
    def output_type(self, image: ImageType) -> ImageType:
        return image._replace(kind="tv_image")


class ToPILImage(_FromArrays):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        require(transform.mode is None, "it converts modes")

    def output_type(self, image: ImageType) -> ImageType:
        require(image.kind != "pil" or self.is_v2, "its input is a PIL image already")
        require(image.floats is None, "it comes after the step to floats")
        return image._replace(kind="pil")


class ToPureTensor(Identity):
    def output_type(self, image: ImageType) -> ImageType:
        return image._replace(kind="tensor") if image.is_tensor else image

    def annotation_class(self, kind: type) -> type:
        return kind if kind is np.ndarray else torch.Tensor

    def convert(self, leaf: Annotation) -> Annotation:
        return real(leaf).as_subclass(torch.Tensor)  # type: ignore[no-any-return]


class ToDtype(Identity):
    """Also `ConvertImageDtype`, which always scales, and in v2 converts masks and boxes too."""

    is_slow = True

    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._scales = getattr(transform, "scale", True)
        dtype = transform.dtype
        if isinstance(dtype, dict):
            self._dtypes = dict(dtype)
        elif hasattr(transform, "scale"):
            self._dtypes = {torch.Tensor: dtype, tv_tensors.Image: dtype, "others": None}
        else:
            self._dtypes = {"others": dtype}

    def _dtype_of(self, kind: type) -> torch.dtype | None:
        require(kind in self._dtypes or "others" in self._dtypes, f"it has no dtype for a {kind.__name__}")
        return self._dtypes.get(kind, self._dtypes.get("others"))

    def output_type(self, image: ImageType) -> ImageType:
        require(image.is_tensor, "its input is not a tensor")
        dtype = self._dtype_of(CLASSES[image.kind])
        if dtype is None or dtype == image.dtype:
            return image
        require(dtype in STORAGE_DTYPES and dtype.is_floating_point, f"it converts to {dtype}")
        if image.floats is not None:
            return image._replace(dtype=dtype)
        # v1 divides, and v2 multiplies by a float32. A mask that goes this way must come out exactly.
        scale = float(np.float32(1 / 255)) if self.is_v2 else 1 / 255
        return _as_floats(image, dtype, scale if self._scales else 1.0)

    def annotation_class(self, kind: type) -> type:
        if kind is not np.ndarray:
            self._dtype_of(kind)
        return kind

    def convert(self, leaf: Annotation) -> Annotation:
        dtype = self._dtype_of(tv_tensors.Mask if type(leaf) is MaskArray else type(leaf))
        if dtype is None:
            return leaf
        if type(leaf) is MaskArray and dtype in NUMPY_DTYPES and leaf.array.dtype.kind != "f":
            return MaskArray(leaf.array.astype(NUMPY_DTYPES[dtype], order="C"))
        return real(leaf).to(dtype)  # type: ignore[no-any-return]


class Normalize(Identity):
    def __init__(self, transform: LibraryTransform) -> None:
        super().__init__(transform)
        self._mean, self._std = by_channel(transform.mean), by_channel(transform.std)
        require(self._std.all(), "its std is zero")
        self._operations = (NormalizePatches(self._mean.astype(np.float32), self._std.astype(np.float32)),)

    def output_type(self, image: ImageType) -> ImageType:
        require(image.floats is not None, "its input is not made of floats")
        require({len(self._mean), len(self._std)} <= {1, image.channels}, "it lacks a value for each channel")
        scale, bias = np.array(image.floats)
        mean, std = self._mean.ravel(), self._std.ravel()
        return image._replace(
            floats=Floats(tuple((scale / std).tolist()), tuple(((bias - mean) / std).tolist()))
        )

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return self._operations


def by_channel(values: ArrayLike) -> NDArray[np.float64]:
    """Return one value, or one for each channel, in the shape (channels, 1, 1)."""
    array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float64)
    require(array.shape[1:] in ((), (1, 1)), "it has more than a value for each channel")
    return array.reshape(-1, 1, 1)


def _as_floats(image: ImageType, dtype: torch.dtype, scale: float) -> ImageType:
    return image._replace(floats=Floats((scale,) * image.channels, (0.0,) * image.channels), dtype=dtype)
