"""What a cached dataset does to a sample after its cache, as a list that `Loader` can read and run too."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from onecopy.samples import replace_first

Transform = Callable[..., Any]


class Caller:
    """Calls the user's functions as written. A stage calls them through one, so that `Loader` can fuse."""

    def transform(self, transform: Transform, /, *arguments: object, **named: object) -> Any:
        """Apply a transform, which `Loader` may fuse."""
        return transform(*arguments, **named)

    def call(self, function: Transform, argument: object) -> Any:
        """Run any other code of the user's on a part of a sample."""
        return function(argument)


AS_WRITTEN = Caller()
# What `dataset[index]` calls through. `Loader` sets one that fuses, for our datasets inside the user's own.
current_caller = ContextVar("current_caller", default=AS_WRITTEN)


class Stage(ABC):
    """Under `Loader`, an image in a sample may still be the stored bytes.

    So a stage may move it between tuples, lists and dicts, or give it to the caller, but never look into it.
    """

    @abstractmethod
    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        """Return the next form of a sample. Only the stages of a leaf may use `slot`."""


class TransformStage(Stage):
    """A `transform`, which gets the first element of a tuple, or else the whole sample."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def arguments(self, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments of the transform."""
        return (sample[0] if isinstance(sample, tuple) and sample else sample,), {}

    def with_result(self, sample: Any, result: object) -> Any:
        """Return the sample with the transform's result in its place."""
        return replace_first(sample, result) if isinstance(sample, tuple) and sample else result

    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        if sample is None:
            return None
        return self.with_result(sample, caller.transform(self.transform, *self.arguments(sample)[0]))


class LabelStage(Stage):
    """A `target_transform`, on a sample of an image and its label."""

    def __init__(self, function: Transform) -> None:
        self.function = function

    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        return sample[0], self.function(sample[1])


class SampleStage(Stage):
    """A `sample_transform`, which gets the whole sample and is never fused."""

    def __init__(self, function: Transform) -> None:
        self.function = function

    def run(self, sample: Any, slot: int, caller: Caller) -> Any:
        return caller.call(self.function, sample)


def run_stages(stages: Iterable[Stage], sample: Any, slot: int, caller: Caller) -> Any:
    for stage in stages:
        sample = stage.run(sample, slot, caller)
    return sample
