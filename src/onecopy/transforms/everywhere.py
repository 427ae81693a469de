"""Fusing a `Compose` wherever it is called, by hooks on the libraries' classes. It imports no library.

1. A hook only passes its call on, unless its thread is inside `Fusing.in_place`.
2. Nothing is stored on a transform, so it pickles, copies and is keyed as before.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from onecopy.system.patches import Patches, switch
from onecopy.tally import Tally

if TYPE_CHECKING:
    from onecopy.transforms.live_calls import LiveCalls

PATCHES = Patches()

# Beside the containers, the steps that gain more alone than it costs to convert their image there and back.
_TORCHVISION = (
    *("Compose", "RandomApply", "RandomChoice", "RandomOrder", "ToTensor"),
    *("RandomResizedCrop", "Resize", "RandomResize", "RandomShortestSize", "ScaleJitter"),
    *("RandomRotation", "RandomAffine", "RandomPerspective"),
    *("ColorJitter", "RandomPhotometricDistort", "GaussianBlur", "RandomAdjustSharpness"),
    *("RandomAutocontrast", "RandomEqualize", "RandomSolarize"),
    *("AutoAugment", "RandAugment", "TrivialAugmentWide"),
)
HOOKED = {
    "torchvision.transforms": _TORCHVISION,
    "torchvision.transforms.v2": _TORCHVISION,
    "torchvision.transforms._presets": ("ImageClassification",),
    "timm.data.transforms": ("RandomResizedCropAndInterpolation", "ResizeKeepRatio"),
    "timm.data.auto_augment": ("RandAugment", "AutoAugment"),
    "open_clip.transform": ("ResizeKeepRatio",),
}

_current: ContextVar[Fusing | None] = switch("fusing")


class Fusing:
    """Runs transforms fused, with the draws that their library would make from the global generators.

    Args:
        is_exact: Run a step as written unless ours gives the library's very values.
        tally: Counts ("fused", step) and ("as written", "step: reason"), and is told of unknown releases.
    """

    def __init__(self, *, is_exact: bool, tally: Tally | None) -> None:
        self._is_exact, self._tally = is_exact, tally
        self._calls: LiveCalls | None = None

    def in_place(self) -> AbstractContextManager[None]:
        """Fuse what this thread calls meanwhile, if `PATCHES` are held, by the libraries as they are now."""
        if self._calls is not None:
            self._calls.look_again()
        return _Switched(self)

    def _compile(self, transform: object, kind: type, first: object) -> Callable[[Any], Any] | None:
        try:
            if self._calls is None:
                from onecopy.transforms.live_calls import LiveCalls

                self._calls = LiveCalls(is_exact=self._is_exact, tally=self._tally)
            return self._calls.compile(transform, kind, first)
        except Exception as error:
            _current.set(None)  # until the end of `in_place`
            (self._tally or Tally()).problem(
                f"Transforms run as written, since onecopy failed to fuse one: {error!r}."
            )
            return None


class QuietFusing(Fusing):
    """For `fuse` and `Loader`, which explain when they are asked. It puts the hooks in by itself."""

    def __init__(self) -> None:
        super().__init__(is_exact=False, tally=None)

    def in_place(self) -> AbstractContextManager[None]:
        hold_for_good()
        return super().in_place()


class _Switched:
    """It may be entered for each sample, and a generator would cost three times as much."""

    def __init__(self, fusing: Fusing | None) -> None:
        self._fusing = fusing

    def __enter__(self) -> None:
        self._token = _current.set(self._fusing)

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def is_fusing() -> bool:
    return _current.get() is not None


def not_fusing() -> AbstractContextManager[None]:
    """For a cache's miss that is not stored, which must still equal a hit, whichever loader has asked."""
    return _Switched(None)


@cache
def hold_for_good() -> None:
    """Putting the hooks in and out would have every step recognised anew."""
    PATCHES.hold()


def is_hooked(kind: type) -> bool:
    """Tell whether a class has a hook while `PATCHES` are held."""
    return any(kind.__module__.startswith(home) and kind.__name__ in names for home, names in HOOKED.items())


def prepare() -> None:
    """Import and recognise what most programs need, so that each forked worker need not."""
    if present := tuple(name for name in ("torchvision", "albumentations") if name in sys.modules):
        with suppress(Exception):  # The first call meets the same fault, and reports it.
            _prepare(present)


@cache
def _prepare(_: tuple[str, ...]) -> None:
    names = "torchvision.transforms", "torchvision.transforms.v2", "albumentations"
    in_use = [sys.modules[name] for name in names if name in sys.modules]  # before we import the first two
    from onecopy.transforms.live_calls import recognise_common_steps

    recognise_common_steps(in_use)


def _hook(kind: type, original: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def call(self: object, /, *args: object, **kwargs: object) -> Any:
        # `torch.compile` must see no more than the first test. The last fails for whoever has wrapped this.
        if is_compiling() or (fusing := _current.get()) is None or type(self).__call__ is not call:
            return original(self, *args, **kwargs)
        run = fusing._compile(self, kind, args[0]) if args and not kwargs else None
        return original(self, *args, **kwargs) if run is None else run(args)

    return call


@PATCHES.on_import("albumentations.core.composition")
def _hook_albumentations(module: ModuleType) -> None:
    def hook(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: object, /, *args: object, **kwargs: object) -> Any:
            if (fusing := _current.get()) is None or args or type(self).__call__ is not call:
                return original(self, *args, **kwargs)
            run = fusing._compile(self, kind, None)
            return original(self, **kwargs) if run is None else run(kwargs)

        return call

    if isinstance(kind := vars(module).get("Compose", 0), type):
        PATCHES.hook(kind, "__call__", hook)


def _hook_classes(names: tuple[str, ...], module: ModuleType) -> None:
    for name in names:
        if isinstance(kind := vars(module).get(name), type) and kind.__module__.startswith(module.__name__):
            PATCHES.hook(kind, "__call__", partial(_hook, kind))


for _module, _names in HOOKED.items():
    PATCHES.on_import(_module)(partial(_hook_classes, _names))
