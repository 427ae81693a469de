"""What a cached dataset does to a sample after its cache. It declares this, and `Loader` runs it too."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from onecopy.datasets.albumentations_steps import takes_array_by_name, vary_in_worker
from onecopy.samples import replace_first

Transform = Callable[..., Any]


class Caller:
    """Calls the user's functions as written. A stage calls them through one, so that `Loader` can fuse."""

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        return transform(*arguments, **named)

    def relabel(self, target_transform: Transform, label: object) -> Any:
        return target_transform(label)

    def call(self, function: Transform, argument: object) -> Any:
        """Run any other code of the user's on a part of a sample."""
        return function(argument)

    def as_array(self, image: Any) -> Any:
        """Return a PIL image as a NumPy array of its own, and anything else as it is."""
        return np.array(image) if isinstance(image, Image.Image) else image


AS_WRITTEN = Caller()
# What `dataset[index]` calls through. `Loader` sets one that fuses, for our datasets inside the user's own.
current_caller = ContextVar("current_caller", default=AS_WRITTEN)


@dataclass
class Stage:
    """The steps of one dataset, in the order in which they run.

    Under `Loader`, an image in a sample may still be the stored bytes. So a stage may move it between tuples,
    lists and dicts, or give it to the caller, but never look into it.
    """

    transform: Transform | None = None  # gets the first element of a tuple, or else the whole sample
    target_transform: Transform | None = None  # gets the label of an (image, label)
    sample_transform: Transform | None = None

    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        """Return the next form of a sample. Only a leaf's stage may use `slot`."""
        if self.transform is not None and sample is not None:
            arguments = self.arguments(sample)[0]
            if takes_array_by_name(self.transform):
                vary_in_worker(self.transform)
                result = caller.transform(self.transform, image=caller.as_array(*arguments))["image"]
            else:
                result = caller.transform(self.transform, *arguments)
            sample = self.with_result(sample, result)
        if self.target_transform is not None:
            sample = sample[0], caller.relabel(self.target_transform, sample[1])
        return sample if self.sample_transform is None else caller.call(self.sample_transform, sample)

    def arguments(self, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments of `transform`."""
        return (sample[0] if isinstance(sample, tuple) and sample else sample,), {}

    def with_result(self, sample: Any, result: object) -> Any:
        """Return the sample with the result of `transform` in its place."""
        return replace_first(sample, result) if isinstance(sample, tuple) and sample else result
