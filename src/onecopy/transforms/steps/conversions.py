"""The steps to tensors and floats. They touch no pixel, and only change the type that an image stands for."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torchvision import tv_tensors

from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.floats import Floats, table_of
from onecopy.transforms.imaging.forms import STORAGE_DTYPES, ImageType
from onecopy.transforms.masks import NUMPY_DTYPES, MaskArray, real
from onecopy.transforms.operations import CLASSES, Annotation, NormalizePatches, Operations
from onecopy.transforms.random_source import Generators
from onecopy.transforms.steps.base import LibraryTransform, Step, require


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
        return _as_floats(image._replace(kind="tensor"), torch.float32, divides=True)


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
            return _converted(image, dtype)
        if not self._scales:
            return _as_floats(image, dtype)
        return _as_floats(image, dtype, multiplies=self.is_v2, divides=not self.is_v2)

    def require_exact(self, image: ImageType) -> None:
        _require_exact_patches(image)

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
        return _normalized(image, tuple(self._mean.ravel().tolist()), tuple(self._std.ravel().tolist()))

    def require_exact(self, image: ImageType) -> None:
        _require_exact_patches(image)

    def draw(self, image: Geometry, random: Generators) -> Operations:
        return self._operations


def by_channel(values: ArrayLike) -> NDArray[np.float64]:
    """Return one value, or one for each channel, in the shape (channels, 1, 1)."""
    array = np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.float64)
    require(array.shape[1:] in ((), (1, 1)), "it has more than a value for each channel")
    return array.reshape(-1, 1, 1)


def _require_exact_patches(image: ImageType) -> None:
    require(not image.patched or image.dtype == torch.float32, "it would round erased values otherwise")


# These do torchvision's arithmetic on every byte. They are cached for a `Compose` that is built per sample.
@lru_cache(maxsize=64)
def _as_floats(
    image: ImageType, dtype: torch.dtype, *, multiplies: bool = False, divides: bool = False
) -> ImageType:
    values = torch.arange(256, device="cpu").repeat(image.channels, 1).to(dtype)
    values = values * (1 / 255) if multiplies else values / 255 if divides else values
    scale = float(np.float32(1 / 255)) if multiplies else 1 / 255 if divides else 1.0
    table = table_of(values.float().numpy(), scale)
    return image._replace(
        floats=Floats((scale,) * image.channels, (0.0,) * image.channels, table), dtype=dtype
    )


@lru_cache(maxsize=64)
def _converted(image: ImageType, dtype: torch.dtype) -> ImageType:
    floats, values = _values_of(image)
    old = floats.channels
    table = table_of(values.float().numpy(), old["scale"], old["mean"], old["gain"])
    return image._replace(floats=floats._replace(table=table), dtype=dtype)


@lru_cache(maxsize=64)
def _normalized(image: ImageType, mean: tuple[float, ...], std: tuple[float, ...]) -> ImageType:
    floats, values = _values_of(image)
    own_mean, own_std = (torch.tensor(each, dtype=image.dtype, device="cpu") for each in (mean, std))
    values = (values - own_mean[:, None]) / own_std[:, None]
    require(values.isfinite().all(), "its results are not finite")
    gain = 1 / own_std.double().numpy()
    table = table_of(values.float().numpy(), floats.channels["scale"], own_mean.double().numpy(), gain)
    scale, bias = np.divide(floats.scale, std), np.subtract(floats.bias, mean) / std
    return image._replace(floats=Floats(tuple(scale.tolist()), tuple(bias.tolist()), table))


def _values_of(image: ImageType) -> tuple[Floats, torch.Tensor]:
    assert image.floats is not None
    return image.floats, torch.from_numpy(image.floats.channels["values"].copy()).to(image.dtype)
