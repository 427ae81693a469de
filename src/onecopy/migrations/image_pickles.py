"""Image caches that a release pickled as their private attributes.

The first release did so in every dataset. The second did so in `dataset.loader`, and in a subclass that
chose its own state.
"""

from __future__ import annotations

import os
from typing import Any

from onecopy.datasets.images import opening
from onecopy.datasets.images.base import ImageDataset
from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.files.listing import listing_of
from onecopy.datasets.images.files.root import Root
from onecopy.datasets.images.files.table import FileTable
from onecopy.datasets.images.image_store import ImageStore
from onecopy.datasets.images.options import ImageOptions
from onecopy.datasets.images.own_loader.probes import LoaderProbes
from onecopy.datasets.images.pickling import SavedCache, arguments_of
from onecopy.datasets.images.rows import EditableList, share_rows
from onecopy.migrations import image_stores
from onecopy.storage.base import FileInfo


def upgrade_second(cache: Any) -> None:
    """Turn an `ImageCache` that has got the second release's attributes into today's saved one."""
    root, options = cache.files.root, vars(cache.options)
    arguments = (
        {name: getattr(root, name) for name in ("path", "workdir", "local", "rows_are_relative", "name")},
        options | {name: dict(vars(options[name])) for name in ("image_store", "placement")},
        cache.files.shared_rows,
    )
    del arguments[1]["arguments"]  # That is `Retired`'s own.
    vars(cache).clear()
    cache.__class__ = SavedCache
    cache.__setstate__(arguments)


class FirstCache(SavedCache):
    """An `ImageCache` of the first release. Its labels lie in the dataset, so it waits for that."""

    def __setstate__(self, state: Any) -> None:
        self._saved = state

    def __reduce__(self) -> tuple[object, ...]:
        self.open()
        return SavedCache, (), arguments_of(self)  # type: ignore[arg-type]

    def _reopen(self, owner: ImageDataset | None) -> ImageCache:
        store, table, form = self._saved["store"], self._saved["files"], self._saved["form"]
        old, placement = store.segment.identity, store.segment.placement
        store.close()  # Its records can only move while nobody has it open.
        options = ImageOptions(
            ImageStore(form.store, form.size, form.interpolation),
            self._saved.get("_loader"),
            old.version,
            owner._on_error if owner is not None else "raise",
            placement,
        )
        root = Root.from_arguments(_root_arguments(table, old.name), placement)
        rows = zip(table.paths, owner._listed_labels if owner is not None else [None] * len(table.paths))
        if table.stamps is None:
            files = FileTable(root, share_rows(rows, options.transient), options)
        else:
            infos = (FileInfo(-1, stamp) for stamp in table.stamps)
            listing = listing_of(root, zip(rows, infos), options.transient)
            files = FileTable(root, listing.rows, options, listing)
        if owner is not None:
            _share_rows_of(owner, files)
        if not image_stores.when_written(old, options):
            return opening.open_cache(files, options)
        probes = None if options.loader is None else LoaderProbes(files, options.loader)
        return opening.cache_over(image_stores.take_over(old, files, options, probes), files, options, probes)


def _root_arguments(table: Any, name: str) -> dict[str, object]:
    """A list's `base` is its root, if it had one. A folder's is the working directory."""
    if table.stamps is None:
        path = table.base if os.path.realpath(table.base) == name else ""
    else:
        path = table.paths[0] if table.paths else name
        while path.strip("/") and os.path.realpath(os.path.join(table.base, path)) != name:
            path = os.path.dirname(path)
        path = path if path.strip("/") else name
    is_list = table.stamps is None
    return {"path": path, "workdir": table.base, "local": True, "rows_are_relative": is_list, "name": name}


def _share_rows_of(dataset: ImageDataset, files: FileTable) -> None:
    """Let go of the private lists that the pickle has made, unless they were edited."""
    vars(dataset).pop("_portable_digest", None)
    dataset._listed_labels = files.shared_rows.column(1)
    dataset._listed_rows._before_edit = files.index
    for rows, shared in (dataset._listed_rows, files.rows), (dataset.targets, dataset._listed_labels):
        if isinstance(rows, EditableList) and not rows.edited:
            rows.rows = shared
