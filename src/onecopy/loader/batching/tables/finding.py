"""Where the images of many records lie in a cache, in the terms of the kernel's table."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onecopy.datasets.images.cache import ImageCache
from onecopy.datasets.images.image_store import PIXELS_OFFSET
from onecopy.datasets.leaf import Indices
from onecopy.datasets.shards.cache import ShardCache
from onecopy.datasets.shards.records import leading_images
from onecopy.loader.batching.batch import PLACED
from onecopy.loader.batching.routes import Route
from onecopy.loader.batching.tables.record_images import FIELDS, RecordImages, SampleForm, images_in
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.log import Located
from onecopy.memory.stores.views import Views
from onecopy.samples import leaves_of
from onecopy.transforms.imaging import jpeg
from onecopy.transforms.imaging.forms import RGB, ImageType
from onecopy.transforms.imaging.table import ROW
from onecopy.transforms.sample import describe

_MOST_REMEMBERED = 4096
_MOST_REMEMBERED_BYTES = 1024  # of one pickle


class FoundImages(NamedTuple):
    mapping: Bytes
    rows: NDArray[np.void]  # For each sample, the source of its image and, if it has one, of its mask.
    form: SampleForm
    rests: list[Any]  # each sample, with `PLACED` for those


def has_images(route: Route) -> bool:
    """Tell whether a route's cache holds 8-bit images, in a form that `ImageFinder` knows."""
    if isinstance(route.cache, ImageCache | ShardCache):
        return route.leads_with_image
    return any(isinstance(describe(leaf), ImageType) for leaf in leaves_of(route.example))


class ImageFinder:
    """Finds the images of one route."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._cache: Any = route.cache
        # Most samples of a classification data set have one of a few pickles: a size and a label.
        self._by_pickle: dict[bytes, RecordImages] = {}

    def find(self, slots: Indices, labels: list[Any] | None, views: Views) -> FoundImages | None:
        """Return None unless every sample is cached, and all have one form. May raise `Unfit`."""
        if slots.min() < 0 or (located := self._cache.store.locate(slots, views)).lengths.min() < 0:
            return None
        if isinstance(self._cache, ShardCache):
            return self._of_files(*leading) if (leading := leading_images(located)) else None
        if labels is None:
            return self._of_samples(located, slots, views)
        return self._of_files(located, [(PLACED, label) for label in labels])

    def _of_files(self, located: Located, rests: list[Any]) -> FoundImages | None:
        mapping, offsets, lengths = located
        rows, store = np.zeros(len(offsets), ROW), self._cache.image_store
        if store.store == "pixels":
            sizes = mapping.view(np.uint32)[offsets[:, None] // 4 + (0, 1)]
            rows["offset"], rows["stride"] = offsets + PIXELS_OFFSET, 3 * sizes[:, 1]
        elif store.store == "jpeg" or store.size is None:
            sizes = jpeg.sizes(mapping, offsets, lengths)
            rows["offset"], rows["nbytes"] = offsets, lengths
        else:
            return None
        if not sizes.all():
            return None
        rows["height"], rows["width"] = sizes.T
        return FoundImages(mapping, rows[:, None], SampleForm(RGB, ((0,),)), rests)

    def _of_samples(self, located: Located, slots: Indices, views: Views) -> FoundImages | None:
        mapping, offsets, lengths = located
        memory, known = mapping.data, self._by_pickle
        starts = offsets + mapping.view(np.int64)[offsets // 8]  # of the pickles, as `codec` lays them out
        pickles = [
            memory[start:end].tobytes() if end - start < _MOST_REMEMBERED_BYTES else b""
            for start, end in zip(starts.tolist(), (offsets + lengths).tolist())
        ]
        records: list[Any] = list(map(known.get, pickles))
        for at in [at for at, record in enumerate(records) if record is None]:
            payload = mapping[offsets[at] : offsets[at] + lengths[at]]
            records[at] = record = known.get(pickles[at]) or images_in(self._route, int(slots[at]), payload)
            if record.is_constant and pickles[at] and len(known) < _MOST_REMEMBERED and views.are_whole:
                known[pickles[at]] = record
        places, forms, rests, _ = zip(*records)
        if forms.count(forms[0]) < len(forms):
            return None
        rows = np.zeros((len(offsets), len(forms[0].paths)), ROW)
        values = np.frombuffer(b"".join(places), np.int64).reshape(*rows.shape, len(FIELDS))
        for at, name in enumerate(FIELDS):
            rows[name] = values[..., at]
        rows["offset"] += offsets[:, None]
        return FoundImages(mapping, rows, forms[0], list(rests))
