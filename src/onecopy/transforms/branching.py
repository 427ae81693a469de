"""Draws that depend on earlier draws, written once for a sample and for a batch.

A sample takes one branch. A batch is split into the groups that take each, and every image draws what it
would have drawn alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onecopy.transforms.elementwise import Numbers, among
from onecopy.transforms.geometry import Geometry
from onecopy.transforms.operations import Operation, Operations
from onecopy.transforms.random_source import Generators

Places = NDArray[np.intp]


def branch(
    choice: Numbers, draw: Callable[..., Operations], image: Geometry, random: Generators, *numbers: Numbers
) -> Operations:
    """Return `draw(choice, image, random, *numbers)`, where it is called with one choice at a time."""
    if type(choice) is not np.ndarray:
        return draw(choice, image, random, *numbers)
    return [
        Among(places, draw(value, image.among(places), own, *[among(each, places) for each in numbers]))
        for value, places, own in groups(choice, random)
    ]


def when(
    condition: Numbers,
    draw: Callable[..., Operations],
    image: Geometry,
    random: Generators,
    *numbers: Numbers,
) -> Operations:
    """Return `draw(image, random, *numbers)` for the images that meet a condition."""
    if type(condition) is not np.ndarray:
        return draw(image, random, *numbers) if condition else ()
    return [
        Among(places, draw(image.among(places), own, *[among(each, places) for each in numbers]))
        for _, places, own in groups(condition, random, least=1)
    ]


def only(condition: Numbers, operations: Operations) -> Operations:
    """Keep operations that are the same for all images to those that meet a condition."""
    if type(condition) is not np.ndarray:
        return operations if condition else ()
    return (Among(np.flatnonzero(condition), operations),) if condition.any() else ()


def groups(choice: NDArray[Any], random: Any, least: int = 0) -> Iterator[tuple[int, Places, Generators]]:
    """Yield each choice of a batch, the images that have made it, and their `BatchRandomSource`."""
    order, end = choice.argsort(kind="stable"), 0
    for value, count in enumerate(np.bincount(choice).tolist()):
        places, end = order[end : end + count], end + count
        if count and value >= least:
            yield value, places, (own := random.among(places))
            random.go_on_from(own, places)


@dataclass(slots=True)
class Among(Operation):
    """Some operations on some images of a batch."""

    places: Places
    operations: Operations

    def apply(self, image: Geometry) -> None:
        part = image.among(self.places)
        for operation in self.operations:
            operation.apply(part)
        image.join(part, self.places)

    def move_all(self, masks: Geometry) -> None:
        part = masks.among(self.places)
        for operation in self.operations:
            operation.move_all(part)
        masks.join(part, self.places)
