"""What `cache` tells a user whose source it cannot serve, or serves otherwise than they may expect."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset

from onecopy.attributes import package_of, walk
from onecopy.errors import RandomSourceError, warn
from onecopy.results.cached.split.step_lists import Step, steps_of
from onecopy.samples import Source

_MOVES_PIXELS = re.compile(r"Crop|Flip|Resize|Size|Scale|Zoom|Pad|Rotat|Affine|Perspective|Elastic|Augment")

_KNOWN_READERS = (
    "onecopy.open, and those of Pillow, OpenCV, torchvision, NumPy, soundfile, SimpleITK and nibabel"
)


def refusal(source: Source, fault: str) -> RandomSourceError:
    return RandomSourceError(
        f"nothing of {type(source).__name__} can be cached. Its __getitem__ {fault}, so stored samples would "
        f"repeat the first epoch, and it calls none of the readers that onecopy knows: {_KNOWN_READERS}.",
        remedy="In place of cache(), wrap the function that reads its data in onecopy.memoize. Or take the "
        "random steps out of it, and pass them as transform= or sample_transform=. To freeze the first loads "
        "knowingly, pass allow_random=True.",
    )


def refusal_of_images(source: Source, fault: str) -> RandomSourceError:
    return RandomSourceError(
        f"size= and store= act on a stored sample, and those of {type(source).__name__} cannot be stored: "
        f"its __getitem__ {fault}.",
        remedy="Leave them out, and its files are cached. To hold smaller images, resize each as it is "
        "opened, or read it through onecopy.memoize(your_function, size=...).",
    )


def about_files(calls_readers: bool | None) -> str:
    """Say what is left of a cache whose source runs as written."""
    if calls_readers is False:
        return "It calls no reader that onecopy knows, so wrap the function that reads in onecopy.memoize."
    return "Its files are cached instead" + ("." if calls_readers else ", where it calls a known reader.")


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
