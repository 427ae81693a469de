"""What `cache` tells a user whose source it cannot serve, or serves otherwise than they may expect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from types import FunctionType
from typing import Any

from torch.utils.data import Dataset

from onecopy.attributes import attributes, package_of, walk
from onecopy.errors import RandomSourceError, warn
from onecopy.identity.bytecode import variable_uses
from onecopy.identity.dependencies import Dependencies
from onecopy.identity.draws.generators import names_in
from onecopy.identity.evidence import unhashed
from onecopy.results.cached.split.stand_ins import transforms_of
from onecopy.results.cached.split.step_lists import Step, holds_generator, looks_random, steps_of
from onecopy.samples import Source

_DEEPEST = 3  # of datasets inside datasets
_READS = re.compile(r"(^|_)(im|dcm)?(load|loader|read|open|decode|fetch|pull)(_|$)|^_?get_(image|img)$")
_DRAWS = re.compile(r"^_?(rand|rng|choice|uniform|transform|augment)")
_MOVES_PIXELS = re.compile(r"Crop|Flip|Resize|Size|Scale|Zoom|Pad|Rotat|Affine|Perspective|Elastic|Augment")


def memoize_line(source: Source, holder: str = "dataset") -> str:
    """Return a line that would cache what a source reads: through a method of its own, or a library."""
    kind = type(source)
    used = _names_in(source, "__getitem__")
    for name in sorted(filter(_READS.search, used)):
        names = _names_in(source, name)
        if callable(attributes(source).get(name) or getattr(kind, name, None)) and not any(
            map(_DRAWS.search, names)
        ):
            return f"{holder}.{name} = onecopy.memoize({holder}.{name})"
    for name, inner in attributes(source).items():
        if isinstance(inner, Dataset) and name in used and holder.count(".") < _DEEPEST:
            return memoize_line(inner, f"{holder}.{name}")  # type: ignore[arg-type]
    for function in _code_of(source, "__getitem__"):
        for use in variable_uses(function.__code__):
            path = [use.name, *map(str, takewhile(lambda step: type(step) is str, use.path))]
            if use.scope == "global" and use.name in function.__globals__ and _READS.search(path[-1]):
                return f"read = onecopy.memoize({'.'.join(path)})"
    return "read = onecopy.memoize(your_function_that_reads)"


def _code_of(source: Source, method: str) -> list[FunctionType]:
    return Dependencies(method, source, skipping=attributes(source), inspect_value=unhashed).functions


def _names_in(source: Source, method: str) -> set[str]:
    return {name for function in _code_of(source, method) for name in names_in(function.__code__)}


def refusal(source: Source, fault: str) -> RandomSourceError:
    return RandomSourceError(
        f"{type(source).__name__} cannot be cached as a whole, or every epoch would repeat the first: its "
        f"__getitem__ {fault}.",
        remedy="Cache what it reads instead, in place of cache(), and have __getitem__ read through that:\n\n"
        f"    {memoize_line(source)}\n\n{_other_way(source)} To freeze the first loads knowingly, pass "
        "allow_random=True.",
    )


def _other_way(source: Source) -> str:
    used = _names_in(source, "__getitem__")
    random = [
        name
        for name, value in attributes(source).items()
        if name in used and callable(value)
        if any(looks_random(step) or holds_generator(step) for step in steps_of(value))
    ]
    if len(random) == 1 and not transforms_of(source):
        return f"Or rename self.{random[0]} to self.transform, which is where cache() splits a dataset."
    return "Or take the random steps out of it, and pass them as transform= or sample_transform=."


def warn_of_unmoved(geometry: str, transform: Step | None) -> None:
    if any(map(_may_move_pixels, steps_of(transform))):
        warn(
            f"transform= runs on the first element of a sample alone, so the {geometry} beside it does not "
            "move with it. If it should, or to say that it need not, use sample_transform=, which gets the "
            "whole sample."
        )


def call_on_source(method: Callable[..., Any], /, *arguments: object, **named: object) -> Any:
    """Call a source's method for its cached dataset, and warn if that goes around the cache."""
    source: Any = method.__self__  # type: ignore[attr-defined]
    result = method(*arguments, **named)
    parts = (
        result.values() if isinstance(result, dict) else result if type(result) in (tuple, list) else [result]
    )
    first = next(iter(parts), None)
    gives_rows = isinstance(result, Iterator) and "iter" in method.__name__
    if gives_rows or (first is not source and isinstance(first, type(source) | Dataset)):
        warn(
            f"{method.__name__}() is the source's own method, so what it returns has neither the cache nor "
            "its transform= and sample_transform=. Call it on the source and cache the result, or use "
            "torch.utils.data.Subset."
        )
    return result


def _may_move_pixels(step: Step) -> bool:
    return any(
        package_of(type(part)) != "torchvision" or _MOVES_PIXELS.search(type(part).__name__)
        for _, part in walk(
            step, enter=lambda part: not callable(part) or package_of(type(part)) == "torchvision"
        )
        if callable(part) and not type(part).__name__.startswith("Module")
    )
