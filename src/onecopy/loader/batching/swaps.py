"""Keeping a transform that is swapped in during a pass out of that pass.

Workers have copies of the datasets. But the training process reads the datasets themselves where it makes a
sample on its own, and where it starts workers again after an error.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onecopy.attributes import instance_dict, is_a
from onecopy.datasets.leaf import StagedDataset
from onecopy.identity.passes import datasets_within
from onecopy.results.cached.inputs import TRANSFORMS

_GONE = object()


class PassTransforms:
    """The callables that some datasets held when a pass began."""

    def __init__(self, dataset: object) -> None:
        # Any other empty attribute may be a handle that opens later, and must then stay.
        self._places: list[tuple[dict[str, Any], str]] = [
            (held, name)
            for each in datasets_within(dataset)
            for held in [instance_dict(each)]
            for name, value in list(held.items())
            if callable(value) or (value is None and (name in TRANSFORMS or is_a(each, StagedDataset)))
        ]
        self._values = self._now()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put them back for a while. What the datasets' own code assigns meanwhile belongs to the pass."""
        swapped = []
        try:
            for (held, name), ours in zip(self._places, self._values):
                theirs = held.get(name, _GONE)
                if theirs is not ours and ours is not _GONE and (theirs is None or callable(theirs)):
                    swapped.append((held, name, theirs))
                    held[name] = ours
            yield
        finally:
            self._values = self._now()
            for held, name, theirs in swapped:
                held[name] = theirs

    def _now(self) -> list[object]:
        return [held.get(name, _GONE) for held, name in self._places]
