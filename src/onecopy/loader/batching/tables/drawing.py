"""Drawing for many samples at once, into one table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice

import numpy as np
from torchvision.transforms import Compose

from onecopy.datasets.leaf import Indices
from onecopy.loader.batching.fusing import Pipelines
from onecopy.loader.batching.routes import Route, RoutedSamples, Routes
from onecopy.loader.batching.tables.finding import FoundImages, ImageFinder, has_images
from onecopy.loader.batching.tables.record_images import Unfit
from onecopy.loader.batching.tables.rendering import Masks, RenderTable, TablePart
from onecopy.loader.batching.task import BatchTask
from onecopy.memory.stores.views import Dropped, Views
from onecopy.transforms.elementwise import as_one
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.imaging.table import ROW
from onecopy.transforms.pipeline import Pipeline

_LEAST_SAMPLES = 8  # A leaf's part of a table costs as much to set up as this many samples do one by one.
_TRIES = 3  # A leaf whose samples or steps have not fitted this often in a row is left alone for the pass.


class _Drawer:
    """Draws for the samples of one route."""

    def __init__(self, route: Route, pipelines: Pipelines) -> None:
        self.finder = ImageFinder(route)
        self.tries = _TRIES
        self._route, self._pipelines = route, pipelines

    @cached_property
    def _pipeline(self) -> Pipeline:
        parts = [self._pipelines.of(transform) for _, transform in self._route.transforms]
        return parts[0] if len(parts) == 1 else Pipeline(Compose([part.transform for part in parts]))

    def draw(self, found: FoundImages, key: bytes, positions: Indices) -> TablePart | None:
        """Complete the rows found. Returns None unless batch draws give tensors of one size."""
        rows, form = found.rows.T, found.form
        images = self._pipeline.draw_batch(
            form.image_type, rows[0]["height"], rows[0]["width"], key, positions, with_masks=len(rows) > 1
        )
        if images is None or not images.type.is_tensor or not all(size := _size(images)):
            return None
        rows[0]["channels"] = form.image_type.channels
        edits = images.write_rows(rows[0])
        part = TablePart(found.mapping, edits, self._route.target_transform, images.type, size, form.paths)
        if (masks := images.masks) is None:
            return part
        if (dtype := masks.dtype) is None or _size(masks) != size:
            return None
        return part._replace(
            mask=Masks((*form.mask_axes, *size), dtype), mask_edits=masks.write_rows(rows[1])
        )


class Tables:
    """Makes the tables of one pass on threads."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._drawers = {route: _Drawer(route, routes.pipelines) for route in routes.all if has_images(route)}

    @property
    def may_serve(self) -> bool:
        return any(drawer.tries for drawer in self._drawers.values())

    def of(self, tasks: Sequence[BatchTask], views: Views) -> RenderTable | None:
        """Draw and find the samples of consecutive tasks. Returns None if they must be read one by one."""
        if not self.may_serve:
            return None
        indices = list(chain.from_iterable(task.indices for task in tasks))
        parts = _by_route(islice(self._routes.locate(indices), len(indices) // _LEAST_SAMPLES))
        drawers = [drawer for part in parts if (drawer := self._drawers.get(part.route)) and drawer.tries]
        if len(drawers) < len(parts) or sum(len(part.slots) for part in parts) < len(indices):
            return None
        in_pass = np.concatenate([np.arange(len(task.indices)) + task.position for task in tasks])
        rows, rests = np.empty((len(indices), 2), ROW), np.empty(len(indices), object)
        sources: list[TablePart] = []
        for drawer, (_, positions, slots, labels) in zip(drawers, parts):
            try:
                found = views.run(drawer.finder.find, slots, labels, views)
            except Dropped:
                return None
            except Unfit:
                found, drawer.tries = None, drawer.tries - 1
            if found is None:
                return None
            source = drawer.draw(found, tasks[0].key, in_pass[positions])
            drawer.tries = drawer.tries - 1 if source is None else _TRIES
            if source is None or (sources and source.form != sources[0].form):
                return None
            own, samples = found.rows, found.rests
            if len(parts) == 1:
                return RenderTable(own, [source], samples)
            own["source"], rows = len(sources), rows[:, : own.shape[1]]
            rows[positions], rests[positions] = own, np.fromiter(samples, object, len(samples))
            sources.append(source)
        return RenderTable(rows, sources, rests.tolist())


def _by_route(parts: Iterable[RoutedSamples]) -> list[RoutedSamples]:
    """Join the parts of a dataset that is concatenated with itself, or of its subsets."""
    alike: dict[Route, list[RoutedSamples]] = {}
    for part in parts:
        alike.setdefault(part.route, []).append(part)
    return [own[0] if len(own) == 1 else _joined(own) for own in alike.values()]


def _joined(parts: list[RoutedSamples]) -> RoutedSamples:
    routes, positions, slots, labels = zip(*parts)
    order = (places := np.concatenate(positions)).argsort()
    joined = None if labels[0] is None else list(chain.from_iterable(labels))
    in_order = joined and [joined[at] for at in order.tolist()]
    return RoutedSamples(routes[0], places[order], np.concatenate(slots)[order], in_order)


def _size(geometry: Geometry) -> tuple[int, int]:
    """A side in which the images differ is 0."""
    sides = as_one(geometry.height), as_one(geometry.width)
    height, width = (0 if type(side) is np.ndarray else int(side) for side in sides)
    return height, width
