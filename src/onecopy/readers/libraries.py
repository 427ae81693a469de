"""The readers that are served, and the hooks that lead to their servers. It imports no library."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from onecopy.attributes import attributes
from onecopy.readers.pillow import methods
from onecopy.readers.reading import current
from onecopy.system.patches import Function, Patches, unhooked

PATCHES = Patches(methods.PATCHES)

# For each module and function: the name in reports, and its server in this package.
_READERS = {
    ("PIL.Image", "open"): ("Image.open", "pillow.opening:open_image"),
    ("torchvision.datasets.folder", "pil_loader"): ("Image.open", "pillow.opening:load_rgb"),
    ("cv2", "imread"): ("cv2.imread", "arrays:imread"),
    ("cv2", "imdecode"): ("cv2.imdecode", "arrays:imdecode"),
    ("torchvision.io.image", "decode_image"): ("torchvision.io.decode_image", "arrays:decode_image"),
    ("torchvision.io.image", "read_image"): ("torchvision.io.read_image", "arrays:decode_image"),
    ("numpy", "load"): ("np.load", "arrays:load_numpy"),
    ("soundfile", "read"): ("soundfile.read", "arrays:read_sound"),
    ("SimpleITK", "ReadImage"): ("SimpleITK.ReadImage", "arrays:read_itk"),
    ("nibabel.openers", "Opener._get_opener_argnames"): ("nibabel.load", "arrays:choose_opener"),
    ("nibabel.volumeutils", "array_from_file"): ("nibabel.load", "arrays:map_volume"),
    ("nibabel.fileslice", "fileslice"): ("nibabel.load", "arrays:slice_volume"),
}
_CALLERS = ("torchvision.datasets.folder", "default_loader"), ("nibabel", "load")  # They only call those.
_ENCODERS = ("PIL.Image", "Image.save"), ("cv2", "imencode"), ("torchvision.io.image", "encode_jpeg")
# The first and the last major release whose readers are known.
_RELEASES = {
    "PIL": (10, 13),
    "cv2": (4, 5),
    "torchvision": (0, 0),
    "numpy": (1, 2),
    "soundfile": (0, 0),
    "SimpleITK": (2, 3),
    "nibabel": (3, 5),
}


def is_reader(function: object) -> bool:
    """Tell a function whose results follow from a file alone, and so are the machine's and need no check."""
    readers = (getattr(sys.modules.get(module), name, None) for module, name in (*_READERS, *_CALLERS))
    return any(_inside(function) is _inside(reader) for reader in readers)


def _inside(function: object) -> object:
    """Look through partials, and through `memoize`'s wrapper, which may have taken a reader's name."""
    while type(function) is partial or hasattr(type(function), "_count_"):
        function = function.func if type(function) is partial else attributes(function).get("__wrapped__")
    return unhooked(function)


def prepare() -> None:
    """Import what serves the libraries that are in use, so that each forked worker need not."""
    for (module, _), (_, server) in _READERS.items():
        if module in sys.modules:
            _server(server)


@cache
def allow_lazy_images() -> bool:
    """Hook Pillow's classes for good, unless its release is unknown. It must have been imported."""
    if _unknown_release("PIL"):
        return False
    methods.PATCHES.hold()
    return True


def _served(package: str, name: str, server: str, original: Function) -> Function:
    def reader(*args: object, **kwargs: object) -> Any:
        if (reading := current.get()) is None:
            return original(*args, **kwargs)
        if unknown := _unknown_release(package):
            reading.tally.problem(f"onecopy does not know {unknown}, so {name} is not cached.")
            return original(*args, **kwargs)
        token, result, fault = current.set(None), NotImplemented, None  # One reader may call another.
        try:
            try:
                result = _server(server)(reading, original, *args, **kwargs)
            except Exception as error:
                fault = error
            if result is NotImplemented:
                result = original(*args, **kwargs)
        finally:
            current.reset(token)
        if fault is not None:  # The library has found nothing wrong with the call.
            reading.fault(name, fault)
        return result

    return reader


def _noting(original: Function) -> Function:
    def encoder(*args: object, **kwargs: object) -> Any:
        if (reading := current.get()) is not None:
            reading.has_encoded = True
        return original(*args, **kwargs)

    return encoder


@cache
def _server(place: str) -> Function:
    module, _, name = place.partition(":")
    server: Function = getattr(import_module(f"{__package__}.{module}"), name)
    return server


@cache
def _unknown_release(package: str) -> str:
    version = str(getattr(sys.modules[package], "__version__", ""))
    major, (first, last) = version.partition(".")[0], _RELEASES[package]
    return "" if major.isdigit() and first <= int(major) <= last else f"{package} {version}"


def _hook(name: str, make: Callable[[Function], Function], module: ModuleType) -> None:
    kind, _, name = name.rpartition(".")
    if kind:
        PATCHES.hook(getattr(module, kind, object), name, make)
        return
    # A wrapper of someone else's may return anything, so the hook goes into the library's own function.
    owner: Any = module
    is_own = partial(_is_own, module.__name__.partition(".")[0], name)
    if (held := vars(module).get(name)) and type(held) is not BuiltinFunctionType and not is_own(held):
        owner = SimpleNamespace(**{name: next(filter(is_own, gc.get_objects()), None)})
    PATCHES.hook(owner, name, make)


def _is_own(package: str, name: str, value: object) -> bool:
    if type(value) is not FunctionType or value.__qualname__ != name:
        return False
    return str(value.__globals__.get("__name__")).partition(".")[0] == package


for (_module, _name), _way in _READERS.items():
    PATCHES.on_import(_module)(partial(_hook, _name, partial(_served, _module.partition(".")[0], *_way)))
for _module, _name in _ENCODERS:
    PATCHES.on_import(_module)(partial(_hook, _name, _noting))
