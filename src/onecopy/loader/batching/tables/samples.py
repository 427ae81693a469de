"""The samples of a batch from a table, for a loader whose only code of the user's is its `collate_fn`."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from onecopy.loader.batching.routes import Routes
from onecopy.loader.batching.tables.drawing import Tables
from onecopy.loader.batching.tables.rendering import RenderTable
from onecopy.loader.batching.task import BatchTask
from onecopy.memory.stores.views import Dropped, Views
from onecopy.samples import replace_at
from onecopy.system.recycling import empty_sample
from onecopy.transforms.imaging.forms import STORAGE_DTYPES, to_tensor
from onecopy.transforms.imaging.render import render


class TableSamples:
    """Serves one pass."""

    def __init__(self, routes: Routes, *, keeps_mappings: bool) -> None:
        """The page tables of a mapping would grow with the cache in each worker."""
        self._tables = None if any(route.obstacle() for route in routes.all) else Tables(routes)
        self._keeps_mappings = keeps_mappings
        # The rest of a stored sample may view the cache, or be shared with other samples.
        self._copies_rests = not all(route.leads_with_image for route in routes.all)

    def of(self, task: BatchTask) -> list[Any] | None:
        """Return None if the samples must be read one by one."""
        if self._tables is None or not task.indices:
            return None
        views, samples = Views(), None
        if (table := self._tables.of([task], views)) and table.sources[0].mask:
            self._tables = None
        elif table:
            with suppress(Dropped):
                samples = views.run(self._rendered, table)
        if not self._keeps_mappings:
            views.unmap()
        return table.relabelled(samples) if table and samples else None

    def _rendered(self, table: RenderTable) -> list[Any] | None:
        rows, samples = table.rows[:, :1].copy(), []
        parts = [table.sources[number] for number in rows["source"][:, 0].tolist()]
        rows["source"] = rows["slot"] = 0
        for row, part, rest in zip(rows, parts, table.rests):
            form = part.image_type
            planes, shown = empty_sample((form.channels, *part.size), STORAGE_DTYPES[form.dtype])
            if render(
                row, (part.mapping,), planes, floats=form.floats, edits=part.edits, has_patches=form.patched
            ):
                return None  # Only a dataset can name the file that failed, or substitute another.
            own = copy.deepcopy(rest) if self._copies_rests else rest
            samples.append(replace_at(own, part.paths[0], to_tensor(shown, form)))
        return samples
