"""A sample on its way through a transform: whole for the steps that run as written, in leaves for ours."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from onecopy.samples import SCALARS
from onecopy.system.torch_internals import tree_flatten, tree_unflatten
from onecopy.transforms.imaging.forms import ImageType, image_type_of
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.masks import MaskArray, as_mask_array
from onecopy.transforms.random_source import Generators

# What decides whether a step can be fused. It describes each leaf that torchvision may act on: an 8-bit
# image by its type, and anything else by its class.
Signature = tuple[ImageType | type, ...]

_ARRAYS = (torch.Tensor, Image.Image, np.ndarray)
_LEAVES = (LazyImage, *_ARRAYS, *SCALARS)
_BARE, _FLAT_TUPLE = object(), object()  # The two commonest structures, which skip torch's slower code.


class NotFused(Exception):
    """A step would have to run as written on this sample."""


class Sample:
    __slots__ = (
        "_leaves",
        "_places",
        "_structure",
        "_value",
        "count",
        "defer",
        "fused_only",
        "is_arguments",
        "parts",
        "random",
        "signature",
    )

    def __init__(
        self,
        arguments: tuple[object, ...],
        random: Generators,
        *,
        fused_only: bool = False,
        count: Callable[[Any, str], None] | None = None,
        defer: Callable[[Any], Any] | None = None,
    ) -> None:
        self.count = count  # It gets each step, and why that runs as written or else "".
        self.defer = defer  # It may make a lazy PIL image of a part, for a step that runs as written.
        self.random = random
        self._structure: Any = None
        self.fused_only = fused_only
        self.is_arguments = len(arguments) != 1  # Each step is called as `step(*value)`.
        self.parts: list[Any] = []  # the leaves that `signature` describes
        self.signature: Signature | None = None  # None while the value is whole
        self._value = arguments if self.is_arguments else arguments[0]

    @property
    def is_bare(self) -> bool:
        """Tell whether the sample that has been taken apart is a single leaf, in no container."""
        return self._structure is _BARE

    def has_several_arguments(self) -> bool:
        value = self._value
        if type(value) is list:  # A step may return its results as a list.
            value = self._value = tuple(value)
        return type(value) is tuple and len(value) > 1

    def take_apart(self) -> Signature:
        value = self._value
        if isinstance(value, _LEAVES):
            self._leaves, self._structure = [value], _BARE
        elif type(value) is tuple and all(isinstance(item, _LEAVES) for item in value):
            self._leaves, self._structure = list(value), _FLAT_TUPLE
        else:
            self._leaves, self._structure = tree_flatten(value)
        self._places, self.parts, signature = [], [], []
        for place, leaf in enumerate(self._leaves):
            if (description := describe(leaf)) is not None:
                if type(leaf) is LazyImage:
                    leaf = leaf.copy()
                elif description is tv_tensors.Mask:
                    leaf = as_mask_array(leaf)
                self._places.append(place)
                self.parts.append(leaf)
                signature.append(description)
        self.signature = tuple(signature)
        return self.signature

    def value(self, *, lazy: bool) -> Any:
        """Return the whole sample. Its images may stay lazy, but nothing else does."""
        if self.signature is None:
            return self._value
        leaves = self._leaves
        for place, part in zip(self._places, self.parts):
            if type(part) is LazyImage and lazy:
                part.release_source()
            elif type(part) is LazyImage or type(part) is MaskArray:
                part = part.finish()
            leaves[place] = part
        if self._structure is _BARE:
            return leaves[0]
        return tuple(leaves) if self._structure is _FLAT_TUPLE else tree_unflatten(leaves, self._structure)

    def call(self, step: Callable[..., Any]) -> None:
        """Run a step as written."""
        if self.fused_only:
            raise NotFused
        if self.defer:
            self.parts = list(map(self.defer, self.parts))
        value = self.value(lazy=False)
        self.parts, self.signature = [], None
        self._value = step(*value) if self.is_arguments else step(value)

    def find_lazy_images(self) -> None:
        """Take the sample apart if it has lazy images, so that no step that runs as written sees one."""
        self.take_apart()
        if LazyImage not in map(type, self.parts):
            self.signature = None


def describe(leaf: object) -> ImageType | type | None:
    """Return a leaf's entry in a signature, or None for a leaf that every known step passes by."""
    if type(leaf) is LazyImage:
        return leaf.type
    if not isinstance(leaf, _ARRAYS):
        return None
    if image_type := image_type_of(leaf):
        return image_type
    if isinstance(leaf, tv_tensors.TVTensor):
        return type(leaf)
    return next(kind for kind in _ARRAYS if isinstance(leaf, kind))
