"""Removing the records in which a release stored a 16-bit image, clipped to 8 bits.

Only its file tells such a record from a gray photo, and a kept cache is there to spare the files. So a few
gray records are compared, and the rest only if one of those is clipped. Reading a removed one then raises the
error that a miss does. A store of files needs none of this, since each hit decodes the file.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from onecopy.datasets.images.cache import ImageCache
from onecopy.errors import OnecopyError
from onecopy.transforms.imaging.decode import ClippingError, open_rgb

_ROWS_LOOKED_AT, _FILES_READ = 256, 8
_SHALLOW = (".jpg", ".jpeg", ".webp", ".bmp", ".gif")


def remove(cache: ImageCache) -> None:
    if cache.image_store.store == "file" or not (count := len(cache.files.paths)):
        return
    rows = np.linspace(0, count - 1, min(count, _ROWS_LOOKED_AT), dtype=int).tolist()
    with suppress(OSError, OnecopyError):  # The storage is out of reach, and the cache has to do without it.
        some = islice(_gray(cache, rows), _FILES_READ)
        if (first := next((slot for slot in some if _is_clipped(cache, slot)), None)) is None:
            return
        # That one goes last, so that a run which is killed meanwhile leaves the next one its clue.
        for slot in _gray(cache, (*range(first), *range(first + 1, count), first)):
            if _is_clipped(cache, slot):
                cache.store.mark_failed(slot, discard=True)


def _gray(cache: ImageCache, slots: Iterable[int]) -> Iterator[int]:
    for slot in slots:
        may_be_deep = not cache.files.paths[slot].lower().endswith(_SHALLOW)
        if may_be_deep and (payload := cache.store.read(slot)) is not None:
            pixels = np.asarray(cache.image_store.to_image(payload))
            if (pixels == pixels[..., :1]).all():
                yield slot


def _is_clipped(cache: ImageCache, slot: int) -> bool:
    try:
        open_rgb(cache.storage.read(cache.path(slot))[0])
    except FileNotFoundError:
        return False
    except ClippingError:
        return True
    return False
