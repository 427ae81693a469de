"""Making a batch from some rows of a table, in which everything has been drawn and found."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from onecopy.datasets.stage import Transform
from onecopy.loader.batching.batch_columns import ImageColumn
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.collating import collate
from onecopy.memory.libc import Bytes
from onecopy.samples import Path, replace_at
from onecopy.transforms.imaging.edits import NO_EDITS
from onecopy.transforms.imaging.forms import ImageType
from onecopy.transforms.imaging.render import render

_LEAST_CALL_NANOSECONDS = 400_000  # Handing a shorter call to a thread costs more than it gains.
_NANOSECONDS_PER_BYTE, _NANOSECONDS_PER_ENCODED_BYTE = 0.5, 8


class Masks(NamedTuple):
    """What a sample's mask is after the transform."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class TablePart(NamedTuple):
    """One cache's part in a table."""

    mapping: Bytes
    edits: NDArray[np.void]
    target_transform: Transform | None
    image_type: ImageType  # after the transform
    size: tuple[int, int]  # likewise
    paths: tuple[Path, ...]  # to the image in a sample, and then to its mask if it has one
    mask: Masks | None = None
    mask_edits: NDArray[np.void] = NO_EDITS

    @property
    def form(self) -> tuple[object, ...]:
        """What all parts of a table have in common."""
        return self.image_type.channels, self.image_type.dtype, self.size, self.paths, self.mask


class RenderTable:
    def __init__(self, rows: NDArray[np.void], sources: list[TablePart], rests: list[Any]) -> None:
        self.rows = rows  # for each sample, that of its image and then that of its mask
        self.sources = sources
        self.rests = rests  # each sample, with a placeholder for its image
        self.encoded_bytes = int(rows["nbytes"].sum()) // len(rows)  # of a mean image
        self.passes = 1 + sum(len(source.edits) for source in sources) / len(rows)  # over a mean image
        self.labels: NDArray[np.int64] | None = None  # if each sample is an image and an int
        self.has_target_transforms = any(source.target_transform is not None for source in sources)
        if sources[0].paths == ((0,),) and set(map(type, rests)) <= {tuple, list}:
            lasts = [rest[-1] for rest in rests]
            if set(map(type, lasts)) == {int} and set(map(len, rests)) == {2}:
                with suppress(OverflowError):
                    self.labels = np.array(lasts, np.int64)

    def relabelled(self, samples: list[Any], part: slice = slice(None)) -> list[Any]:
        """Run the user's `target_transform`s on the samples of some rows, or on their rests."""
        if not self.has_target_transforms:
            return samples
        transforms = (self.sources[n].target_transform for n in self.rows["source"][part, 0].tolist())
        return [each if own is None else (each[0], own(each[1])) for each, own in zip(samples, transforms)]


class TableBatch:
    """The samples from `start` to `stop`. It is whole once each of `calls` has returned True."""

    def __init__(self, table: RenderTable, start: int, stop: int, memory: BatchMemory, threads: int) -> None:
        first, rows = table.sources[0], table.rows[start:stop]
        self._table, self._part = table, slice(start, stop)
        image_type = first.image_type._replace(patched=any(each.image_type.patched for each in table.sources))
        self._column = column = ImageColumn(image_type, *first.size, len(rows), memory)
        self._masks = first.mask and memory.take((len(rows), *first.mask.shape), first.mask.dtype)
        rows["slot"] = np.arange(len(rows))[:, None]
        each = (
            column.sample_bytes * table.passes * _NANOSECONDS_PER_BYTE
            + table.encoded_bytes * _NANOSECONDS_PER_ENCODED_BYTE
        )
        self.is_short = len(rows) * each < _LEAST_CALL_NANOSECONDS
        size = math.ceil(len(rows) / max(1, min(threads, len(rows) * each // _LEAST_CALL_NANOSECONDS)))
        self._pieces = [rows[at : at + size] for at in range(0, len(rows), size)]

    @property
    def calls(self) -> list[Callable[[], bool]]:
        """Keeping these would make a cycle, which would hold the batch's memory back from being recycled."""
        return [partial(self._render, rows) for rows in self._pieces]

    def finish(self) -> Any:
        """Return the batch. This runs the user's `target_transform`, if there is one."""
        table, images = self._table, self._column.finish()
        paths = table.sources[0].paths
        if paths == ((),):
            return images
        if table.labels is not None and not table.has_target_transforms:
            return [images, torch.from_numpy(table.labels[self._part].copy())]
        rests = table.relabelled(table.rests[self._part], self._part)
        batch = replace_at(collate(default_collate, rests), paths[0], images)
        return replace_at(batch, paths[1], self._masks[1]) if self._masks else batch

    def _render(self, rows: NDArray[np.void]) -> bool:
        sources = self._table.sources
        if len(sources) == 1:
            return self._render_from(sources[0], rows)
        for number in np.unique(rows["source"]).tolist():
            own = rows[rows["source"][:, 0] == number]
            own["source"] = 0
            if not self._render_from(sources[number], own):
                return False
        return True

    def _render_from(self, source: TablePart, rows: NDArray[np.void]) -> bool:
        if self._masks:
            _render_masks(rows[:, 1], source, self._masks[0])
        return self._column.render(rows[:, 0], source.edits, source.mapping, source.image_type)


def _render_masks(rows: NDArray[np.void], source: TablePart, masks: NDArray[Any]) -> None:
    planes = masks.reshape(len(masks), 1, *masks.shape[-2:])
    if masks.dtype == np.uint8:
        render(rows, (source.mapping,), planes, edits=source.mask_edits, has_patches=False)
        return
    own, as_bytes = rows.copy(), np.empty((len(rows), *planes.shape[1:]), np.uint8)
    own["slot"] = np.arange(len(rows))
    render(own, (source.mapping,), as_bytes, edits=source.mask_edits, has_patches=False)
    planes[rows["slot"]] = as_bytes
