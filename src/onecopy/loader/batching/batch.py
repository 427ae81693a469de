"""A batch that several threads write into, with the result that `default_collate` would give."""

from __future__ import annotations

import threading
from typing import Any

from torch.utils.data import default_collate

from onecopy.loader.batching.batch_columns import ArrayColumn, ImageColumn, is_gathered
from onecopy.loader.batching.buffers import BatchMemory
from onecopy.loader.batching.collating import collate
from onecopy.samples import SCALARS, Path, replace_at
from onecopy.transforms.lazy_image import LazyImage, finished
from onecopy.workers.in_place import Columns

Column = ImageColumn | ArrayColumn
PLACED = 0  # Stands for a value in a column while the rest of the sample is collated.


class BatchWriter:
    """Images and large arrays go straight to their columns, and the rest is collated at the end."""

    def __init__(self, count: int, memory: BatchMemory, in_place: Columns | None = None) -> None:
        self._memory, self._in_place = memory, in_place
        self._rests: list[Any] = [None] * count
        self._columns: dict[Path, Column] = {}
        self._placed: list[list[Path]] = [[]] * count  # what each sample has in columns
        self._lock = threading.Lock()

    @property
    def sample_bytes(self) -> int:
        return sum(column.sample_bytes for column in list(self._columns.values()))

    def put(self, position: int, sample: object) -> None:
        self._placed[position] = []
        self._rests[position] = self._take(position, (), sample)

    def put_label(self, position: int, label: object) -> None:
        """Complete a sample of an image and a label that was put without the label."""
        self._rests[position][1] = label

    def finish(self) -> Any:
        if min(map(len, self._placed), default=0) < len(self._columns):
            return collate(default_collate, self._samples(), self._in_place)
        batch = collate(default_collate, self._rests, self._in_place)
        for path, column in self._columns.items():
            batch = replace_at(batch, path, column.finish())
        return batch

    def _take(self, position: int, path: Path, value: Any) -> Any:
        """Give a value's images and large arrays to their columns, and return the rest."""
        kind = type(value)
        if kind is dict:
            return {
                key: item if type(item) in SCALARS else self._take(position, (*path, key), item)
                for key, item in value.items()
            }
        if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_make")):
            items = [
                item if type(item) in SCALARS else self._take(position, (*path, key), item)
                for key, item in enumerate(value)
            ]
            return items if kind is tuple or kind is list else value._make(items)
        if kind is LazyImage and not value.type.is_tensor:
            value = value.finish()
        if self._in_place and kind is not LazyImage and self._in_place.holds(value):
            return value
        column = self._columns.get(path) or self._new_column(path, value)
        if column is None or not column.accepts(value):
            return finished(value)
        column.write(position, value)
        self._placed[position].append(path)
        return PLACED

    def _new_column(self, path: Path, first: object) -> Column | None:
        if type(first) is not LazyImage and not is_gathered(first):
            return None
        count, memory = len(self._rests), self._memory
        with self._lock:
            if path not in self._columns:
                self._columns[path] = (
                    ImageColumn(first.type, first.height, first.width, count, memory)
                    if type(first) is LazyImage
                    else ArrayColumn(first, count, memory)
                )
            return self._columns[path]

    def _samples(self) -> list[Any]:
        """Put the samples together again, for the rare batch whose samples are not all alike."""
        samples = list(self._rests)
        for position, paths in enumerate(self._placed):
            for path in paths:
                samples[position] = replace_at(samples[position], path, self._columns[path].item(position))
        return samples
