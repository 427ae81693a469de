"""Splitting a source at its one call of its transform: what is stored, and how a read completes it.

A record holds the call's arguments and the rest of the sample, in one of three layouts, which are part of
the stored format:

    "whole"  the one argument, where the result is the whole sample
    "first"  the sample, with the one argument in the result's place as its first element
    "any"    (positional, named, rest, places, unpacked). `rest` is the sample with None for each part of the
             result, and `places` pairs that part's path in the sample with its path in the result.
             `unpacked` has the path and keys of each container of the result that the source took apart.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from onecopy.datasets.stage import AS_WRITTEN, Caller
from onecopy.memory import codec
from onecopy.memory.codec import as_stored
from onecopy.results.cached.split.placeholders import (
    CannotSplit,
    Outline,
    PlaceholderResult,
    signature_of,
    usual_outline,
)
from onecopy.results.cached.split.stand_ins import StandIn, replacing, view_of
from onecopy.results.cached.split.step_lists import Arguments, Step, StepList
from onecopy.samples import Path, Source, items_of, leaves_of, map_leaves, replace_at, replace_first

Layout = Literal["whole", "first", "any"]
Outlines = dict[tuple[object, ...], Outline]  # by the signature of the call
STEERS = "seeds it or sets it up for each sample"

_PLAIN_PLACES: dict[object, Layout] = {(((), ()),): "whole", (((0,), ()),): "first"}


class SplitRecord(NamedTuple):
    arguments: Arguments
    rest: Any
    places: tuple[tuple[Path, Path], ...]
    unpacked: tuple[tuple[Path, list[Any]], ...]

    @property
    def layout(self) -> Layout:
        """The simplest layout that can hold this record."""
        is_plain = len(self.arguments.positional) == 1 and not self.arguments.named
        layout = _PLAIN_PLACES.get(self.places, "any") if is_plain else "any"
        return "any" if layout == "first" and isinstance(self.rest, dict) else layout

    def laid_out(self, layout: Layout) -> Any:
        if layout == "any":
            return *self.arguments, self.rest, self.places, self.unpacked
        if layout != self.layout:
            raise CannotSplit("calls its transform, or returns the result, otherwise than for other samples")
        (value,) = self.arguments.positional
        return value if layout == "whole" else replace_first(self.rest, value)


@dataclass
class AsWritten:
    """What a miss gives in place of a record, where it could not be split. It is never stored."""

    sample: Any
    is_transformed: bool


class NotCalled(CannotSplit):
    """The load never reached the transform, so its sample is as written."""

    def __init__(self, sample: object) -> None:
        super().__init__("returns None" if sample is None else "does not call its transform")
        self.sample = sample


@dataclass
class Load:
    """One load in which placeholders stand for the transform's result."""

    outlines: Outlines
    prepare: Callable[[Arguments], Arguments]  # makes what is stored of the arguments
    arguments: Arguments | None = None
    result: PlaceholderResult | None = None
    fault: str | None = None

    def run(self, view: Source, index: int) -> SplitRecord:
        """Load from a source's `splitting_view`. Raises `CannotSplit`, or the source's own error."""
        token = _current_load.set(self)
        try:
            sample = view[index]
        except Exception as error:
            if self.result is None:
                raise
            raise CannotSplit(self.fault or f"works on the transform's result ({error!s:.100})") from None
        finally:
            _current_load.reset(token)
        if fault := self.fault or (self.result and self.result.misuse):  # A bare `except` may hide it.
            raise CannotSplit(fault)
        if self.result is None or self.arguments is None:
            raise NotCalled(sample)
        places = tuple(self.result.find_in(sample))
        if not places:
            raise CannotSplit("does not return the transform's result in a tuple, list or dict")
        for path, holder in [(path, reduce(getitem, path[:-1], sample)) for path, _ in places]:
            sample = replace_at(sample, path, None)
            if path and issubclass(type(holder), dict | list):  # It may be a row that the source keeps.
                holder[path[-1]] = None
        opened = dict.fromkeys(path[:end] for _, path in places for end in range(len(path)))
        unpacked = tuple((path, self.result.keys_at(path)) for path in opened)
        return SplitRecord(self.arguments, sample, places, unpacked)

    def on_call(self, arguments: Arguments) -> Any:
        if self.result is not None:
            self.refuse("calls its transform more than once")
        outline = self.outlines.get(signature_of(arguments), usual_outline(arguments))
        self.arguments, self.result = self.prepare(arguments), PlaceholderResult(outline)
        return self.result.value

    def refuse(self, fault: str) -> None:
        self.fault = self.fault or fault
        raise CannotSplit(self.fault)


@dataclass
class Replay:
    """One load in which the transform's first call ends as the steps after the cache have just ended."""

    result: Any = None
    error: Exception | None = None

    def run(self, view: Source, index: int) -> Any:
        token = _current_load.set(self)
        try:
            return view[index]
        finally:
            _current_load.reset(token)

    def on_call(self, arguments: Arguments) -> Any:
        _current_load.set(None)  # Any further call is as written.
        if self.error is not None:
            raise self.error
        return self.result


_current_load: ContextVar[Load | Replay | None] = ContextVar("load", default=None)


def splitting_view(source: Source, name: str, transform: Step, pinned: dict[str, Any]) -> Source:
    """Return a view of a source for `Load.run`. Outside of that, it reads as written."""

    def on_call(arguments: Arguments) -> Any:
        load = _current_load.get()
        return arguments.pass_to(transform) if load is None else load.on_call(arguments)

    def on_change() -> None:
        if isinstance(load := _current_load.get(), Load):
            load.refuse(STEERS)

    original = view_of(source, pinned)
    return view_of(source, pinned | replacing(original, {name: StandIn(transform, on_call, on_change)}))


@dataclass
class SplitPoint:
    """Where the probes found that a source can be split."""

    name: str  # of the attribute that holds the transform
    cut: int  # how many steps run before the cache
    layout: Layout
    is_random: bool
    outlines: Outlines = field(default_factory=dict)


class Split:
    """A source's transform in two parts."""

    def __init__(self, transform: Step, point: SplitPoint) -> None:
        self.point = point
        self.pipeline = StepList(transform)
        self._before = self.pipeline.part(0, point.cut) if point.cut else None
        self.after = self.pipeline.part(point.cut)

    def followed_by(self, transform: Step) -> Split:
        """Return this split with another transform in place of the steps after the cache."""
        twin = copy.copy(self)
        twin.after = transform
        return twin

    def load(self, view: Source, index: int) -> Any:
        """Return the record of a sample."""
        return Load(self.point.outlines, self.prepare).run(view, index).laid_out(self.point.layout)

    def finish(self, stored: Any, caller: Caller = AS_WRITTEN) -> Any:
        """Return the sample, or a `Replay` if only the source's own code can tell what the sample is."""
        positional, named = self.arguments(stored)
        try:
            result = caller.transform(self.after, *positional, **named)
        except Exception as error:  # Many sources catch it, and give another sample.
            return Replay(error=error)
        if result is None or (self.point.layout == "any" and not _fits(result, stored)):
            return Replay(result)
        return self.with_result(stored, result)

    def arguments(self, stored: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments of the steps after the cache."""
        if self.point.layout == "any":
            return stored[0], stored[1]
        return (stored if self.point.layout == "whole" else stored[0],), {}

    def with_result(self, stored: Any, result: object) -> Any:
        """Return the sample in which the steps after the cache gave `result`."""
        if self.point.layout == "any":
            return place(result, stored[2], stored[3])
        return result if self.point.layout == "whole" else replace_first(stored, result)

    def skip(self, stored: Any) -> Any:
        """Return the sample as if the steps after the cache gave back their arguments."""
        if self.point.layout != "any":
            return stored
        positional, named, sample, places, _ = stored
        values = (positional if len(positional) > 1 else positional[0]) if positional else named
        for in_sample, in_result in places:
            value = values
            for key in in_result:
                value = dict(items_of(value) or ()).get(key, value)
            sample = replace_at(sample, in_sample, value)
        return sample

    def prepare(self, arguments: Arguments) -> Arguments:
        """Run the steps before the cache."""
        return snapshot(arguments if self._before is None else self.pipeline.advance(self._before, arguments))


def place(result: Any, sample: object, places: tuple[tuple[Path, Path], ...]) -> Any:
    """Put the parts of a transform's result in their places."""
    for in_sample, in_result in places:
        sample = replace_at(sample, in_sample, reduce(getitem, in_result, result))
    return sample


def _fits(result: Any, stored: Any) -> bool:
    """Tell whether a result has the keys that the source met in the miss, and no None of its own making."""
    for path, keys in stored[4]:
        if (items := items_of(reduce(getitem, path, result))) is None:
            continue
        parts = dict(items)
        if parts.keys() != set(keys) or (_has_none(parts.values()) and not _has_none(leaves_of(stored[:2]))):
            return False
    return True


def _has_none(values: Iterable[object]) -> bool:
    return any(value is None for value in values)


def snapshot(arguments: Arguments) -> Arguments:
    """Copy containers and pixels, which the source may go on to change or close."""
    return Arguments(*map_leaves(tuple(arguments), _copy_pixels))


def _copy_pixels(value: Any) -> Any:
    if codec.is_image(value):
        return as_stored(value) if getattr(value, "is_animated", False) else value.copy()
    return as_stored(value) if isinstance(value, np.ndarray | torch.Tensor) else value
