"""What a table needs of one record of `cache`: where its image and mask lie, and the rest of the sample."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision import tv_tensors

from onecopy.datasets.stage import Stage
from onecopy.loader.batching.batch import PLACED
from onecopy.loader.batching.lazy_samples import OpaqueSample, with_lazy_images
from onecopy.loader.batching.routes import Route
from onecopy.memory.libc import Bytes
from onecopy.samples import SCALARS, Path, items_of, replace_at
from onecopy.system.torch_internals import as_plain_tensors
from onecopy.transforms.imaging.decode import Jpeg
from onecopy.transforms.imaging.forms import ImageType, image_type_of
from onecopy.transforms.lazy_image import LazyImage

FIELDS = ("offset", "nbytes", "height", "width", "stride", "pixel_stride", "channel_stride")
_pack_fields = struct.Struct(f"{len(FIELDS)}q").pack
_MOST_LEAVES = 256  # A table holds the rests of many batches, which no bound on bytes counts.
_IMAGE, _MASK = object(), object()  # They stand for a transform's results.


class SampleForm(NamedTuple):
    """What the samples of a table have in common."""

    image_type: ImageType  # as it is stored
    paths: tuple[Path, ...]  # to the image in the finished sample, and then to its mask if it has one
    mask_axes: tuple[int, ...] = ()  # a mask's shape before its height and width


class RecordImages(NamedTuple):
    places: bytes  # `FIELDS` for each of `form.paths`, with the offset counted from the start of the payload
    form: SampleForm
    rest: Any  # the sample, with `PLACED` at those paths
    is_constant: bool  # whether every record with this pickle is the same, but for its pixels


class Unfit(Exception):
    """A table cannot hold the sample."""


def images_in(route: Route, slot: int, payload: Bytes) -> RecordImages:
    first, *later = [stage for stage, _ in route.transforms] or [Stage()]
    try:
        sample = route.before_transforms(with_lazy_images(route.cache.decode_lazily(slot, payload)), slot)  # type: ignore[union-attr]
        arguments, named = first.arguments(sample)
        sample = first.with_result(sample, _IMAGE if len(arguments) == 1 else (_IMAGE, _MASK))
    except (OpaqueSample, LookupError, TypeError):  # The source may take a part of an image.
        raise Unfit from None
    is_chain = not later or (len(arguments) == 1 and later[0].arguments(sample)[0][0] is _IMAGE)
    if named or len(arguments) not in (1, 2) or not is_chain:
        raise Unfit
    image_type, sources, mask_axes = _sources(*arguments)
    places = b"".join(_place(source, payload) for source in sources)
    leaves = list(islice(_leaves_with_paths(sample), _MOST_LEAVES))
    paths = [[path for path, leaf in leaves if leaf is mark] for mark in (_IMAGE, _MASK)[: len(sources)]]
    others = [leaf for _, leaf in leaves if not (type(leaf) in SCALARS or leaf is _IMAGE or leaf is _MASK)]
    is_plain = len(leaves) < _MOST_LEAVES and all(hasattr(leaf, "dtype") for leaf in others)
    if not is_plain or any(len(found) != 1 for found in paths):
        raise Unfit
    for (path,) in paths:
        sample = replace_at(sample, path, PLACED)
    # The pickle holds neither the values of an array nor the size of a JPEG.
    is_constant = type(sources[0]) is not Jpeg and all(isinstance(leaf, np.generic) for leaf in others)
    form = SampleForm(image_type, tuple(path for (path,) in paths), mask_axes)
    return RecordImages(places, form, sample, is_constant)


def _sources(image: Any, *masks: Any) -> tuple[ImageType, list[Bytes | Jpeg], tuple[int, ...]]:
    """Return an image's type, it and its mask as (height, width, channels), and the mask's other axes."""
    if type(image) is LazyImage:
        image_type, source = image.type, image.source
    elif (found := image_type_of(image)) and found.kind != "pil":
        image_type, source = found, image.numpy().transpose(1, 2, 0) if found.is_tensor else image
    else:
        raise Unfit
    if not masks:
        return image_type, [source], ()
    (mask,), size = masks, source.shape[:2]
    with as_plain_tensors():
        if type(mask) is tv_tensors.Mask and mask.dtype == torch.uint8 and mask.shape in (size, (1, *size)):
            return image_type, [source, mask.numpy().reshape(*size, 1)], tuple(mask.shape[:-2])
    raise Unfit


def _place(source: Bytes | Jpeg, payload: Bytes) -> bytes:
    data = source.data if isinstance(source, Jpeg) else source
    offset = data.ctypes.data - payload.ctypes.data
    if not (0 <= offset < len(payload) and data.size):
        raise Unfit
    if isinstance(source, Jpeg):
        return _pack_fields(offset, len(data), *source.shape[:2], 0, 0, 0)
    return _pack_fields(offset, 0, *source.shape[:2], *source.strides)


def _leaves_with_paths(value: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (items := items_of(value)) is None:
        yield path, value
    else:
        for key, item in items:
            yield from _leaves_with_paths(item, (*path, key))
