"""Albumentations' `Compose`, with the flips, `Normalize` and `ToTensorV2` at its end left to the kernel.

The library's own code runs, on shallow copies of the `Compose` and of those steps. A copy differs in one
thing: it notes what it would do to the `image`, and leaves it alone. None of those steps changes a size, so
the draws, checks and errors, and what becomes of masks, boxes and further images, are the library's.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

from onecopy.attributes import package_of
from onecopy.system.patches import unhooked
from onecopy.transforms.imaging.floats import Floats, table_of
from onecopy.transforms.imaging.forms import ImageType, image_type_of
from onecopy.transforms.lazy_image import LazyImage
from onecopy.transforms.node import Node, Trace
from onecopy.transforms.steps.base import PATCHED, LibraryTransform
from onecopy.transforms.steps.recognition import UNKNOWN, Libraries, full_name, is_known, last_libraries

_COMPOSE = "albumentations.core.composition.Compose"
_STEPS = "HorizontalFlip", "VerticalFlip", "Normalize", "ToTensorV2"  # Their modules differ by release.

_NOT_AT_END = "only a closing Normalize and ToTensorV2 are fused, with the flips next to them"
_NOT_BYTES = "its input is not an 8-bit array with 1 or 3 channels"
_NOT_PER_CHANNEL = "it lacks a finite result for each channel"
_MOST_TABLES = 64
_LEAST_VALUES = 3 * 96 * 96  # Less is quicker as written, unless it goes straight into a batch.

_tables: dict[object, Floats | None] = {}  # by the settings of a `Normalize`


class AlbumentationsCompose(Node):
    """It reads the `Compose` at each call, so it follows any edit."""

    transform: LibraryTransform

    def call(
        self, named: dict[str, Any], *, lazy: bool = False, count: Callable[[Any, str], None] | None = None
    ) -> Any:
        """Return `compose(**named)`. With `lazy`, a tensor under "image" may be a `LazyImage`."""
        compose = self.transform
        original = unhooked(type(compose).__call__)
        image = named.get("image")
        if type(image) is not np.ndarray or (image.size < _LEAST_VALUES and not lazy):
            return original(compose, **named)
        if reason := _obstacle(compose):
            if count:
                count(compose, reason)
            return original(compose, **named)
        steps = list(compose.transforms)
        start, reason = _start_of_ending(steps)
        ending = _Ending(steps[start:])
        twins = list(map(ending.twin, ending.steps))
        try:
            result = original(_copy(compose, transforms=steps[:start] + twins) if twins else compose, **named)
        finally:
            for step, twin in zip(ending.steps, twins):
                step.params = twin.params  # for `get_applied_params`
        if count:
            for step, verdict in zip(steps, _verdicts(steps, start, reason, ending.reason)):
                if verdict is not _NOT_AT_END:  # A report would advise to replace each crop.
                    count(step, verdict)
        if ending.image is not None:
            result["image"] = ending.image if lazy and ending.image.type.is_tensor else _finish(ending.image)
        return result

    def trace(self, trace: Trace) -> None:
        if reason := _obstacle(self.transform):
            trace.note(self.transform, reason)
            return
        steps = list(self.transform.transforms)
        start, reason = _start_of_ending(steps)
        ending = _Ending(steps[start:])
        ending.look_at(next((each for each in trace.signatures[0] if isinstance(each, ImageType)), None))
        trace.note(self.transform, "it draws from generators of its own")
        trace.depth += 1
        for step, verdict in zip(steps, _verdicts(steps, start, reason, ending.reason)):
            trace.note(step, verdict)
        trace.depth -= 1


def is_compose(kind: type) -> bool:
    """A subclass, such as `ReplayCompose`, is none."""
    return full_name(kind) == _COMPOSE


def classes_in(library: ModuleType) -> list[type]:
    """Return the classes whose code has to be known, as far as they have been imported."""
    held = vars(library) | getattr(vars(library).get("pytorch"), "__dict__", {})
    return [held[name] for name in ("Compose", *_STEPS) if name in held]


class _Ending:
    """What the last steps would do to the image in one call."""

    def __init__(self, steps: list[LibraryTransform]) -> None:
        self.steps = steps
        self.image: LazyImage | None = None
        self.reason = ""  # why they run as written on this image
        self._floats: Floats | None = None

    def twin(self, step: LibraryTransform) -> LibraryTransform:
        return _copy(step, _key2func=step._key2func | {"image": partial(self._apply, step)})

    def look_at(self, image_type: ImageType | None) -> None:
        if image_type is None:
            self.reason = _NOT_BYTES
            return
        for step in self.steps:
            if type(step).__name__ == "Normalize":
                self._floats = _floats_of(step, image_type.channels)
                self.reason = "" if self._floats else _NOT_PER_CHANNEL

    def _apply(self, step: LibraryTransform, pixels: Any, /, **params: object) -> Any:
        if self.image is None and not self.reason:
            image_type = image_type_of(pixels) if type(pixels) is np.ndarray and pixels.size else None
            self.look_at(image_type)
            self.image = LazyImage(pixels, image_type) if image_type and not self.reason else None
        if (image := self.image) is None:
            return step.apply(pixels, **params)
        name = type(step).__name__
        if name == "Normalize":
            image.type = image.type._replace(floats=self._floats, dtype=torch.float32)
        elif name == "ToTensorV2":
            image.type = image.type._replace(kind="tensor")
        else:
            image.flip(name == "HorizontalFlip", name == "VerticalFlip")
        return pixels


def _copy(original: LibraryTransform, **changes: object) -> LibraryTransform:
    twin = object.__new__(type(original))
    twin.__dict__ = vars(original) | changes
    return twin


def _finish(image: LazyImage) -> Any:
    if image.type.is_tensor or image.type.floats is None:
        return image.finish()
    floats = np.empty(image.shape, np.float32)
    image.write(floats, channels_last=True)
    return floats


def _start_of_ending(steps: list[LibraryTransform]) -> tuple[int, str]:
    """Return where the fused steps begin, and why the one before them is not among them."""
    allowed, start, reason = set(_STEPS), len(steps), ""
    for step in reversed(steps):
        name = type(step).__name__
        is_allowed = name in allowed and package_of(type(step)) == "albumentations"
        if reason := (_obstacle(step) or _odd_setting(step)) if is_allowed else _NOT_AT_END:
            break
        allowed -= {"ToTensorV2", name} if name == "Normalize" else {"ToTensorV2"}
        start -= 1
    if start < len(steps) and all(type(step).__name__.endswith("Flip") for step in steps[start:]):
        return len(steps), _NOT_AT_END  # OpenCV's flip is as quick as ours.
    return start, reason


def _verdicts(steps: list[LibraryTransform], start: int, reason: str, of_ending: str) -> list[str]:
    return [_NOT_AT_END] * (start - 1) + [reason] * (start > 0) + [of_ending] * (len(steps) - start)


def _obstacle(transform: LibraryTransform) -> str:
    """Say why calling a `Compose` or a step may not run the code that we know, or return ""."""
    kind: type = type(transform)
    methods = _known_methods(kind, last_libraries())
    if methods is None:
        return UNKNOWN
    held = vars(transform)
    is_listed = type(held.get("transforms", [])) in (list, tuple)  # Reading an iterator would use it up.
    return "" if is_listed and methods.isdisjoint(held) else PATCHED


@lru_cache(maxsize=64)
def _known_methods(kind: type, _: Libraries) -> frozenset[str] | None:
    with suppress(Exception):  # Code that cannot be read is not known.
        if is_known(kind):
            return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))
    return None


def _odd_setting(step: LibraryTransform) -> str:
    if step._key2func.get("image") != step.apply:
        return PATCHED
    if step.deterministic or step.replay_mode:
        return "it is recorded or replayed"
    return "" if getattr(step, "normalization", "standard") == "standard" else "it normalises by each image"


def _floats_of(normalize: LibraryTransform, channels: int) -> Floats | None:
    """Have a `Normalize` convert every byte. If that fails, it will meet the image and raise by itself."""
    with suppress(Exception):
        mean, gain = normalize.mean_np, normalize.denominator
        key = channels, *((each.dtype, each.shape, each.tobytes()) for each in (mean, gain))
        if key not in _tables:
            if len(_tables) >= _MOST_TABLES:
                _tables.clear()
            every_byte = np.arange(256, dtype=np.uint8).repeat(channels).reshape(1, 256, channels)
            result = normalize.apply(every_byte)
            _tables[key] = _as_floats(result[0].T, mean, gain) if result.shape == every_byte.shape else None
        return _tables[key]
    return None


def _as_floats(values: Any, mean: Any, gain: Any) -> Floats | None:
    if values.dtype != np.float32 or not np.isfinite(values).all():
        return None
    first, last = values[:, [0, 255]].T.astype(np.float64)
    table = table_of(values, 1, np.resize(mean, len(values)), np.resize(gain, len(values)))
    return Floats(tuple(((last - first) / 255).tolist()), tuple(first.tolist()), table)
