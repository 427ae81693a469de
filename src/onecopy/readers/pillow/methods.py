"""The hooks in Pillow's classes, which hand a lazy image's calls to its `Pending`. It imports no library."""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from onecopy.samples import PENDING
from onecopy.system.patches import Function, Patches

# The formats whose images may be lazy, with the module and the class of each.
CLASSES = {
    "JPEG": ("PIL.JpegImagePlugin", "JpegImageFile"),
    "PNG": ("PIL.PngImagePlugin", "PngImageFile"),
    "WEBP": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "BMP": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "PPM": ("PIL.PpmImagePlugin", "PpmImageFile"),
    "TIFF": ("PIL.TiffImagePlugin", "TiffImageFile"),
}


PATCHES = Patches()


def _hook_class(name: str, module: ModuleType) -> None:
    kind = getattr(module, name, object)
    for method in ("convert", "copy", "resize"):
        PATCHES.hook(kind, method, partial(_noted, method))
    PATCHES.hook(kind, "load", _load)
    if name == "Image":
        PATCHES.add(kind, "__getattr__", _getattr(object.__getattribute__))
        PATCHES.before_release(_complete_all)
    else:
        PATCHES.hook(kind, "__getattr__", _getattr)


def _noted(name: str, original: Function) -> Function:
    def method(image: Any, *args: object, **kwargs: object) -> Any:
        if (pending := image.__dict__.get(PENDING)) is not None:
            result = pending.note(image, name, args, kwargs)
            if result is not None:
                return result
        return original(image, *args, **kwargs)

    return method


def _load(original: Function) -> Function:
    def load(image: Any, *args: object, **kwargs: object) -> Any:
        if (pending := image.__dict__.get(PENDING)) is not None:
            return pending.load(image, partial(original, image, *args, **kwargs), sys._getframe(1))
        return original(image, *args, **kwargs)

    return load


def _getattr(otherwise: Function) -> Function:
    def __getattr__(image: Any, name: str) -> Any:
        if (pending := image.__dict__.get(PENDING)) is not None:
            pending.supply(image, name)
            if name in image.__dict__:
                return image.__dict__[name]
        return otherwise(image, name)

    return __getattr__


def _complete_all() -> None:
    """Lazy images need the hooks. Searching for them once costs less than listing each."""
    if "onecopy.readers.pillow.lazy" not in sys.modules:
        return
    kind = sys.modules["PIL.Image"].Image
    for image in gc.get_objects():
        if kind in type(image).__mro__ and (pending := image.__dict__.get(PENDING)) is not None:
            with suppress(OSError):  # Its file is gone.
                pending.complete(image)


for _module, _name in (("PIL.Image", "Image"), ("PIL.ImageFile", "ImageFile"), *CLASSES.values()):
    PATCHES.on_import(_module)(partial(_hook_class, _name))
