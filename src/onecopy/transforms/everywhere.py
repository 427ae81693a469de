"""Fusing a `Compose` wherever it is called, by hooks on the libraries' classes. It imports no library.

1. A hook only passes its call on, unless its thread is inside `Fusing.in_place`.
2. Nothing is stored on a transform, so it pickles, copies and is keyed as before.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    *("AutoAugment", "RandAugment", "TrivialAugmentWide"),
)
HOOKED = {
    "torchvision.transforms": _TORCHVISION,
    "torchvision.transforms.v2": _TORCHVISION,
    "torchvision.transforms._presets": ("ImageClassification",),
    "timm.data.transforms": ("RandomResizedCropAndInterpolation", "ResizeKeepRatio"),
    "timm.data.auto_augment": ("RandAugment", "AutoAugment"),
}

_current: ContextVar[Fusing | None] = switch("fusing")


class Fusing:
    """Runs transforms fused, with the draws that their library would make from the global generators.

    Args:
        is_exact: Run a resize as written unless ours gives the library's very values.
        tally: Counts ("fused", step) and ("as written", "step: reason"), and is told of unknown releases.
    """

    def __init__(self, *, is_exact: bool, tally: Tally | None) -> None:
        self._is_exact, self._tally = is_exact, tally
        self._calls: LiveCalls | None = None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Fuse what this thread calls meanwhile, if `PATCHES` are held, by the libraries as they are now."""
        self._calls = None
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def _compile(self, transform: object, kind: type) -> Callable[[tuple[object, ...]], Any] | None:
        """Return what runs a transform on its arguments, or None if the library is to do that."""
        try:
            calls = self._calls
            if calls is None:
                from onecopy.transforms.live_calls import LiveCalls

                calls = self._calls = LiveCalls(is_exact=self._is_exact, tally=self._tally)
            return calls.compile(transform, kind)
        except Exception as error:
            _current.set(None)  # until the end of `in_place`
            (self._tally or Tally()).problem(
                f"Transforms run as written, since onecopy failed to fuse one: {error!r}."
            )
            return None


@cache
def hold_for_good() -> None:
    """For `Loader` and `fuse`. Putting hooks in and out would have every step recognised anew."""
    PATCHES.hold()


def prepare() -> None:
    """Import and recognise what most programs need, so that each forked worker need not."""
    if "torchvision" in sys.modules:
        with suppress(Exception):  # The first call meets the same fault, and reports it.
            _prepare()


@cache
def _prepare() -> None:
    names = "torchvision.transforms", "torchvision.transforms.v2"
    in_use = [sys.modules[name] for name in names if name in sys.modules]  # before we import both
    from onecopy.transforms.live_calls import recognise_common_steps

    recognise_common_steps(in_use)


def _hook(kind: type, original: Callable[..., Any]) -> Callable[..., Any]:
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def call(self: object, /, *args: object, **kwargs: object) -> Any:
        # `torch.compile` must see no more than the first test. The last fails for whoever has wrapped this.
        if is_compiling() or (fusing := _current.get()) is None or kwargs or type(self).__call__ is not call:
            return original(self, *args, **kwargs)
        run = fusing._compile(self, kind)
        return original(self, *args) if run is None else run(args)

    return call


def _hook_classes(names: tuple[str, ...], module: ModuleType) -> None:
    for name in names:
        if isinstance(kind := vars(module).get(name), type) and kind.__module__.startswith(module.__name__):
            PATCHES.hook(kind, "__call__", partial(_hook, kind))


for _module, _names in HOOKED.items():
    PATCHES.on_import(_module)(partial(_hook_classes, _names))
