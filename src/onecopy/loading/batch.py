"""A batch that several threads write into, with the result that `default_collate` would give."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from onecopy.datasets.samples import replace_first
from onecopy.imaging.deferred import Deferred
from onecopy.loading.collating import collate
from onecopy.loading.columns import ArrayColumn, ImageColumn, Room, is_gathered
from onecopy.loading.readers import Later
from onecopy.loading.recipe import Draft

Write = tuple[ImageColumn | ArrayColumn, int, Any]
_PLACED = 0  # Stands for a value in a column while the rest of the sample is collated.
_WHOLE = object()  # The key of a sample that is no container.


class Batch:
    def __init__(self, count: int, room: Room) -> None:
        self._room = room
        self._rests: list[Any] = [None] * count
        self._columns: dict[Any, ImageColumn | ArrayColumn] = {}
        self._placed: list[list[Any]] = [[] for _ in range(count)]  # the keys, for each sample
        self._lock = threading.Lock()

    def put_all(self, samples: Iterable[tuple[int, Any]]) -> None:
        """Take samples with their positions. The kernels that they have put off run together, at the end."""
        writes: list[Write] = []
        for position, sample in samples:
            self._rests[position] = self._take(position, sample, writes)
        for column, position, value in writes:
            column.write(position, value)

    def _take(self, position: int, sample: Any, writes: list[Write]) -> Any:
        """Give a sample's images and large arrays to their columns, and return the rest."""
        kind = type(sample)
        if kind is tuple or kind is list or kind is dict:
            rest: Any = dict(sample) if kind is dict else list(sample)
            for key, value in sample.items() if kind is dict else enumerate(sample):
                if type(value) is not int and self._place(key, position, value, writes):
                    rest[key] = _PLACED
            return rest
        if isinstance(sample, tuple | list) and sample and type(sample[0]) is Draft:
            return replace_first(sample, _PLACED) if self._place(0, position, sample[0], writes) else sample
        return _PLACED if self._place(_WHOLE, position, sample, writes) else sample

    def _place(self, key: Any, position: int, value: Any, writes: list[Write]) -> bool:
        is_draft = type(value) is Draft
        if key not in self._columns:
            if not (is_draft or is_gathered(value)):
                return False
            with self._lock:
                if key not in self._columns:
                    self._columns[key] = (ImageColumn if is_draft else ArrayColumn)(
                        value, len(self._rests), self._room
                    )
        column = self._columns[key]
        if not column.accepts(value):
            return False
        if is_draft and (type(value.pixels) is not Deferred or value.pixels.source.flags.owndata):
            column.write(position, value)  # At once, while its pixels are in the core's cache.
        else:
            writes.append((column, position, value))
        self._placed[position].append(key)
        return True

    def unlabelled(self) -> list[list[Any]]:
        """Return the samples that end in a `Later`, for the caller to replace."""
        return [rest for rest in self._rests if type(rest) is list and rest and type(rest[-1]) is Later]

    def finish(self) -> Any:
        columns = {key: column.finish() for key, column in self._columns.items()}
        if any(len(keys) < len(columns) for keys in self._placed):
            return collate(default_collate, self._samples(columns))
        batch = collate(default_collate, self._rests)
        for key, tensor in columns.items():
            batch = with_value(batch, key, tensor)
        return batch

    def _samples(self, columns: dict[Any, torch.Tensor]) -> list[Any]:
        """Put the samples together again, for the rare batch whose samples are not all alike."""
        samples = []
        for position, (sample, keys) in enumerate(zip(self._rests, self._placed)):
            for key in columns:
                value = columns[key][position].cpu() if key in keys else _value(sample, key)
                if type(value) is Draft:
                    value = value.finished()
                if value is not None:
                    sample = with_value(
                        sample,
                        key,
                        torch.from_numpy(value)
                        if is_gathered(value) and type(value) is np.ndarray
                        else value,
                    )
            samples.append(sample)
        return samples


def with_value(holder: Any, key: Any, value: Any) -> Any:
    if key is _WHOLE:
        return value
    if isinstance(holder, tuple):
        return replace_first(holder, value)
    holder[key] = value
    return holder


def _value(sample: Any, key: Any) -> Any:
    try:
        return sample if key is _WHOLE else sample[key]
    except (LookupError, TypeError):
        return None
