"""Describing a probe: its digest, its form in words, and what in it calls for a warning."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from onecopy.attributes import is_a
from onecopy.identity.hashing import fingerprint
from onecopy.memory import codec
from onecopy.samples import SCALARS, Path, items_of, leaves_of
from onecopy.system.torch_internals import tree_leaves

_MOST_DESCRIBED_ITEMS = 6


def is_array(value: object) -> bool:
    return is_a(value, (np.ndarray, torch.Tensor))


def is_bulk(value: object) -> bool:
    """Tell the data that is worth a cache from labels and names."""
    return is_array(value) or codec.is_image(value) or is_a(value, (bytes, bytearray))


class Summary(NamedTuple):
    """What is kept of a probe."""

    digest: str
    outline: str  # a digest of its types and shapes
    form: str  # as in "(RGB image, int)"
    sized_form: str  # as in "(RGB image 256x256, int)"
    is_none: bool
    names_only_files: bool
    array_bytes: int
    image_bytes: int

    @classmethod
    def of(cls, record: object, shown: object = None) -> Summary:
        """`shown` is the part of the record that tells a user most, if not all of it."""
        outline = fingerprint(list(map(_outline, tree_leaves(record))))
        form, sized_form = (
            _describe(record if shown is None else shown, sized=sized) for sized in (False, True)
        )
        leaves = list(leaves_of(record))
        sizes = (
            sum(leaf.nbytes for leaf in leaves if is_a(leaf, np.ndarray) or codec.is_plain_tensor(leaf)),
            sum(leaf.width * leaf.height * len(leaf.getbands()) for leaf in leaves if codec.is_image(leaf)),
        )
        return cls(
            fingerprint(record), outline, form, sized_form, record is None, _names_only_files(record), *sizes
        )


def digests_by_path(value: object, path: Path = ()) -> list[tuple[Path, object]]:
    """List what some tuples, lists and dicts hold: scalars as they are, and digests of the rest."""
    if (items := items_of(value)) is None:
        return [(path, value if type(value) in SCALARS else fingerprint(value))]
    return [part for key, item in items for part in digests_by_path(item, (*path, key))]


def _outline(leaf: Any) -> object:
    if codec.is_image(leaf):
        return leaf.mode, leaf.size
    return type(leaf), str(getattr(leaf, "dtype", None)), str(getattr(leaf, "shape", None))


def _names_only_files(record: object) -> bool:
    """Tell whether a record holds a file's name and no data."""
    leaves = list(leaves_of(record))
    return not any(map(is_bulk, leaves)) and any(
        is_a(leaf, (str, os.PathLike)) and os.path.isfile(leaf) for leaf in leaves[:100]
    )


def geometry_beside_first(sample: object) -> str | None:
    """Name what should move with a tuple's first element: a mask, boxes, or another image of its size."""
    if not isinstance(sample, tuple) or not sample:
        return None
    sizes = _possible_sizes(sample[0])
    for leaf in leaves_of(sample[1:]):
        if is_a(leaf, tv_tensors.TVTensor) or not sizes.isdisjoint(_possible_sizes(leaf)):
            return _describe(leaf, sized=False) if is_bulk(leaf) else None
    return None


def _possible_sizes(value: Any) -> set[tuple[int, ...]]:
    """Return an image's height and width, for channels first and last."""
    if codec.is_image(value):
        return {value.size[::-1]}
    shape = tuple(value.shape) if is_array(value) else ()
    return {size for size in (shape[:2], shape[-2:]) if len(size) == 2 and min(size) > 3}


def _describe(value: Any, *, sized: bool) -> str:
    if codec.is_image(value):
        return f"{value.mode} image" + (f" {value.width}x{value.height}" if sized else "")
    if is_array(value):
        kind = {np.ndarray: "array", torch.Tensor: "tensor"}.get(type(value), type(value).__name__)
        size = f" {'x'.join(map(str, value.shape))}" if sized and value.ndim else ""
        return f"{str(value.dtype).removeprefix('torch.')} {kind}{size}"
    items = items_of(value)
    if (
        items is None
        or len(value) > _MOST_DESCRIBED_ITEMS
        or (type(value) is list and not any(map(is_bulk, value)))
    ):
        return type(value).__name__
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe(item, sized=sized)}" for key, item in items) + "}"
    return "(" + ", ".join(_describe(item, sized=sized) for _, item in items) + ")"
