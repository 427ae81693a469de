"""Drawing the crops and flips of many samples at once, into one table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from onecopy.datasets.leaf import Indices
from onecopy.datasets.tree import Wrapper, indices_behind, parts_behind, read_as
from onecopy.loader.batching.plan import Plan, Route
from onecopy.loader.batching.readers import PendingLabel
from onecopy.loader.batching.tables.layouts import Layout, Layouts
from onecopy.loader.batching.tables.records import Unfit
from onecopy.loader.batching.tables.rendering import Source, Table
from onecopy.loader.batching.task import Task
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.render import ROW
from onecopy.transforms.pipeline import Pipeline

_LEAST_SAMPLES = 8  # A leaf's part of a table costs as much to set up as this many samples do one by one.
_TRIES = 3  # A leaf whose samples or steps have not fitted this often in a row is left alone for the pass.


class _Leaf:
    def __init__(self, route: Route) -> None:
        self.route = route
        self.layouts = Layouts(route)
        self.tries = _TRIES
        self._pipeline = route.calls[0][0] if len(route.calls) == 1 else None

    @property
    def pipeline(self) -> Pipeline:
        self._pipeline = self._pipeline or Pipeline.chain([each.transform for each, _ in self.route.calls])
        return self._pipeline

    def draw(self, layout: Layout, key: bytes, positions: Indices) -> Source | None:
        """Complete a layout's rows. Returns None unless its steps merge, and give tensors of one size."""
        rows, form = layout.rows.T, layout.form
        images = self.pipeline.draw_batch(
            form.image_type, rows[0]["height"], rows[0]["width"], key, positions, with_masks=len(rows) > 1
        )
        if images is None or not images.type.is_tensor or not all(size := _size(images)):
            return None
        images.write_rows(rows[0])
        if (masks := images.masks) is None:
            return Source(layout.mapping, images.type, size, form.paths)
        if (dtype := masks.dtype) is None or _size(masks) != size:
            return None
        masks.write_rows(rows[1])
        return Source(layout.mapping, images.type, size, form.paths, ((*form.mask_axes, *size), dtype))


class Tables:
    def __init__(self, plan: Plan) -> None:
        self._dataset: Any = plan.dataset
        self._leaves = {
            (id(route.leaf), *(id(pipeline.transform) for pipeline, _ in route.calls)): _Leaf(route)
            for route in plan.routes
            if route.has_image and not route.obstacle
        }

    @property
    def may_serve(self) -> bool:
        return any(leaf.tries for leaf in self._leaves.values())

    def of(self, tasks: Sequence[Task]) -> Table | None:
        """Draw and find the samples of consecutive tasks. Returns None if they must be read one by one."""
        indices = list(chain.from_iterable(task.indices for task in tasks))
        if not (parts := self._split(indices)):
            return None
        in_pass = np.concatenate([np.arange(len(task.indices)) + task.position for task in tasks])
        rows, rests = np.empty((len(indices), 2), ROW), np.empty(len(indices), object)
        sources: list[Source] = []
        for leaf, positions, inside in parts:
            try:
                layout = leaf.layouts.of(inside)
            except Unfit:
                layout, leaf.tries = None, leaf.tries - 1
            if layout is None:
                return None
            source = leaf.draw(layout, tasks[0].key, in_pass[positions])
            leaf.tries = leaf.tries - 1 if source is None else _TRIES
            if source is None or (sources and not source.fits(sources[0])):
                return None
            own, samples = layout.rows, layout.rests
            if (transform := leaf.route.target_transform) is not None:
                samples = [(image, PendingLabel(transform, label)) for image, label in samples]
            if len(parts) == 1:
                return Table(own, [source], samples)
            own["source"], rows = len(sources), rows[:, : own.shape[1]]
            rows[positions], rests[positions] = own, np.fromiter(samples, object, len(samples))
            sources.append(source)
        return Table(rows, sources, rests.tolist())

    def _split(self, indices: list[Any]) -> list[tuple[_Leaf, Indices, Indices]] | None:
        """Return each leaf that some samples lie in, with their positions in the list and indices in it."""
        most = len(indices) // _LEAST_SAMPLES
        try:
            array = np.array(indices)
            if array.ndim != 1 or array.dtype.kind != "i":
                return None
            parts = list(islice(self._parts(self._dataset, np.arange(len(array)), array, ()), most + 1))
        except (LookupError, TypeError, ValueError):  # Reading one by one reports a bad index in its place.
            return None
        return parts if len(parts) <= most and all(leaf.tries for leaf, _, _ in parts) else None

    def _parts(
        self, dataset: Any, positions: Indices, indices: Indices, outer: tuple[int, ...]
    ) -> Iterator[tuple[_Leaf, Indices, Indices]]:
        kind = read_as(dataset)
        if kind is None or indices.min() < 0 or indices.max() >= len(dataset):
            raise LookupError
        if kind is Subset:
            yield from self._parts(dataset.dataset, positions, indices_behind(dataset, indices), outer)
        elif kind is ConcatDataset:
            for part, chosen, inside in parts_behind(dataset, indices):
                yield from self._parts(part, positions[chosen], inside, outer)
        else:
            steps = (*map(id, dataset._after_cache()), *outer)
            if isinstance(dataset, Wrapper):
                yield from self._parts(dataset._inner, positions, indices, steps)
            else:
                yield self._leaves[(id(dataset), *steps)], positions, indices


def _size(geometry: Geometry) -> tuple[int, int]:
    return _the_same(geometry.height), _the_same(geometry.width)


def _the_same(numbers: Any) -> int:
    """Return the one number that all images have, or 0."""
    if isinstance(numbers, np.ndarray):
        return int(numbers[0]) if (numbers == numbers[0]).all() else 0
    return int(numbers)
