"""Samples whose images are still the stored bytes, as they are until they are written to a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from onecopy.datasets.sample_cache import SampleCache
from onecopy.memory.codec import Pixels
from onecopy.memory.libc import Bytes
from onecopy.samples import SCALARS
from onecopy.transforms.imaging.decode import Jpeg, read_info
from onecopy.transforms.imaging.forms import RGB, ImageType
from onecopy.transforms.lazy_image import LazyImage

# Collating copies these, so they may be views of the cache until then.
_COPIED_TYPES = {np.ndarray, torch.Tensor, tv_tensors.Image, tv_tensors.Mask, tv_tensors.BoundingBoxes}


class OpaqueSample(Exception):
    """A stored sample holds an object in which an undecoded image, or a view of the cache, could hide."""


def lazy_sample(cache: SampleCache, slot: int, payload: Bytes, *, for_user: bool = False) -> Any:
    """Decode a sample, lazily if it can be. `for_user` keeps metadata, and `payload` must then be no view."""
    try:
        return with_lazy_images(cache.decode_lazily(slot, payload), read_info if for_user else None)
    except OpaqueSample:
        return cache.decode(slot, payload if for_user else payload.copy())


def with_lazy_images(value: Any, info_of: Callable[[Bytes], dict[Any, Any]] | None = None) -> Any:
    """Turn what `decode_lazily` gave into a sample for a pipeline. `info_of` reads a JPEG's metadata."""
    kind = type(value)
    if kind is Pixels:
        channels = value.array.shape[2]
        return LazyImage(value.array, RGB if channels == 3 else ImageType("pil", channels), value.info)
    if kind is Jpeg:
        return LazyImage(value, RGB, info_of(value.data) if info_of else None)
    if kind is tuple or kind is list:
        return kind([item if type(item) in SCALARS else with_lazy_images(item, info_of) for item in value])
    if kind is dict:
        return {key: with_lazy_images(item, info_of) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(with_lazy_images(item, info_of) for item in value)
    if kind in SCALARS or isinstance(value, Image.Image | np.number | np.bool_ | bytes):
        return value
    if kind in _COPIED_TYPES and not (kind is np.ndarray and value.dtype.hasobject):
        return value
    raise OpaqueSample
