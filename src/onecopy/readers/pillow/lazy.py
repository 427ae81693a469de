"""Images of Pillow's own classes, whose attributes are made when something first asks for them.

1. A lazy image has its size, mode and `info`, and a `Pending`. It lacks the rest, so that Pillow's code comes
   to `__getattr__` for whatever else it needs, and then goes on as it always does.
2. `load`, `convert`, `copy` and `resize` are only noted, as long as the image has no pixels of its own.
3. An attribute that the image has is never replaced, since it may have been edited.
"""

from __future__ import annotations

import dis
import pickle
from collections.abc import Callable
from functools import cache, lru_cache
from importlib import import_module
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageFile

from onecopy.attributes import instance_dict
from onecopy.memory.libc import Bytes
from onecopy.readers.pillow.methods import CLASSES
from onecopy.readers.pillow.opened_file import OpenedFile, load_in_memory
from onecopy.readers.pillow.pixels import PLAIN_MODES, Step, Steps, StoredPixels
from onecopy.readers.pillow.records import CORE, OWN
from onecopy.samples import PENDING
from onecopy.system.patches import unhooked
from onecopy.transforms.imaging.decode import Jpeg

if TYPE_CHECKING:  # They import torch, which a program that only reads images may not need.
    from onecopy.readers.pillow.unfinished import UnfinishedPixels
    from onecopy.transforms.lazy_image import LazyImage

    Origin = OpenedFile | StoredPixels | UnfinishedPixels

_CONVERTED_MODES = (*PLAIN_MODES, "RGBA", "LA", "P", "CMYK", "1")
_FILTERS = frozenset(Image.Resampling)
_BY_MODE = {each.name.lower(): int(each) for each in Image.Resampling} | {"nearest-exact": 0}
_MOST_PIXELS = 1 << 26  # of a noted resize, so that one that is too large fails in its own call
_MOST_STEPS = 8
_NO_PIXELS = Image.new("L", (0, 0)).im
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name != CORE}


class Pending:
    """What is still to be done for an image that `convert`, `copy` or `resize` has returned."""

    def __init__(self, origin: Origin, steps: Steps, size: tuple[int, int], mode: str) -> None:
        self._origin, self._steps, self._size, self._mode = origin, steps, size, mode

    def note(self, image: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the lazy result of a method, or None if that is Pillow's to work out."""
        try:
            step = _STEPS[method](image, *args, **kwargs)
        except TypeError:
            return None
        if step is None or len(self._steps) >= _MOST_STEPS or not self._note_load(image):
            return None
        size, mode = step[:2] if step[1:] else self._size, step[0] if len(step) == 1 else self._mode
        if mode not in PLAIN_MODES or (mode != self._mode and "transparency" in image.info):
            return None
        origin, steps = self._origin, self._steps
        steps += () if (size, mode) == (self._size, self._mode) else (step,)
        if size != self._size:  # The result lets go of the file, which may be far larger.
            if (resized := origin.resized(steps)) is None:
                return image._new(origin.image(steps).im)
            origin, steps = resized, ()
        info = image.info  # Late releases of Pillow copy the lists in it too.
        info = image._new(_NO_PIXELS).info if list in map(type, info.values()) else info.copy()
        return lazy_image(origin, steps, size, mode, info)

    def load(self, image: Any, load: Callable[[], Any], caller: FrameType) -> Any:
        if self._note_load(image) and _drops_result(caller.f_code, caller.f_lasti):
            return None
        return self._load(image, load)

    def source(self, image: Any) -> Bytes | Jpeg | None:
        """Return an image's pixels for the kernels, if that spares work. It stays lazy."""
        return self._origin.source(self._steps) if self._note_load(image) else None

    def resumed(self, image: Any) -> LazyImage | None:
        """Return what fused steps left unfinished, if that is still all that the image is."""
        resume = getattr(self._origin, "resumed", None)
        return resume() if resume and not self._steps and self._note_load(image) else None

    def resized(self, image: Any, size: tuple[int, int], mode: str) -> Bytes | Image.Image | None:
        """Return its pixels after a resize that a fused step makes at every read, or else None."""
        if size == self._size or size[0] * size[1] > _MOST_PIXELS or not self._note_load(image):
            return None
        steps = (*self._steps, (*size, _BY_MODE[mode]))
        stored = self._origin.resized(steps)
        return self._origin.image(steps) if stored is None else stored.source(())

    def supply(self, image: Any, name: str) -> None:
        """Give an image an attribute that it lacks, if Pillow's would have it."""
        if name == CORE:
            vars(image).setdefault(CORE, self._origin.image(self._steps).im)
            self._finish(image)

    def complete(self, image: Any) -> None:
        """Make an image all that Pillow's would be."""
        getattr(image, CORE)

    def _note_load(self, image: Any) -> bool:
        """Tell whether an image is loaded, and its pixels are still those that the steps lead to."""
        held = vars(image)
        is_unchanged = CORE not in held and held["_size"] == self._size and held["_mode"] == self._mode
        return is_unchanged and not self._origin.is_kept

    def _load(self, image: Any, load: Callable[[], Any]) -> Any:
        return load()

    def _finish(self, image: Any) -> None:
        vars(image).pop(PENDING, None)


class PendingFile(Pending):
    """The same for an image that `open` has returned, which has a header's attributes too."""

    def __init__(self, file: OpenedFile, stream: Any, *, is_real: bool = False) -> None:
        """`stream` is the user's own file object, if one was given."""
        super().__init__(file, (), file.header.size, file.header.mode)
        self._file, self._stream, self._is_real, self._is_loaded = file, stream, is_real, False
        self._takes_cut_files = ImageFile.LOAD_TRUNCATED_IMAGES

    def supply(self, image: Any, name: str) -> None:
        header = self._file.header
        if self._is_real or (header.format and f" {name} " not in header.names):
            return
        if self._is_loaded and name == CORE:
            super().supply(image, name)
        elif known := header.loaded_attribute(name) if self._is_loaded else (None,) * (name == "_exif"):
            vars(image).setdefault(name, known[0])
        else:
            self.complete(image)

    def complete(self, image: Any) -> None:
        if self._is_real:
            return
        real = self._file.open(None if self._is_loaded else self._stream)
        self._file.keep_file()
        if self._is_loaded:
            load_in_memory(real)
        for held in map(instance_dict, vars(real).values()):  # A PNG's reader adds to `info` as it loads.
            held.update({name: image.info for name, value in held.items() if value is real.info})
        vars(image).update(vars(real) | vars(image))
        self._is_real = True

    def _note_load(self, image: Any) -> bool:
        if self._is_real or not super()._note_load(image):
            return False
        if not self._is_loaded:
            added = vars(image).keys() - _PASSIVE
            is_edited = added and any(f" {name} " in self._file.header.names for name in added)
            is_closed = self._stream is not None and self._stream.closed
            has_other_rules = self._takes_cut_files != ImageFile.LOAD_TRUNCATED_IMAGES
            if is_edited or is_closed or has_other_rules or not self._file.loads():
                return False
            self._is_loaded = True
            if later := self._file.header.later_info:
                image.info.update(pickle.loads(later))
        return "palette" not in vars(image) or self._mode != "P"

    def _load(self, image: Any, load: Callable[[], Any]) -> Any:
        if self._is_loaded and not self._is_real:
            return unhooked(Image.Image.load)(image)  # All that is left to do for any format.
        self.complete(image)
        pixels = load_in_memory(image, load)
        if not vars(image).get("is_animated"):  # Not by the property, which seeks in a GIF.
            vars(image).pop(PENDING, None)
        return pixels

    def _finish(self, image: Any) -> None:
        """Its other attributes may yet be asked for."""


def lazy_image(origin: Origin, steps: Steps, size: tuple[int, int], mode: str, info: object) -> Image.Image:
    image, pending = object.__new__(Image.Image), Pending(origin, steps, size, mode)
    image.__dict__ = {**_BLANK, "_size": size, "_mode": mode, "info": info, PENDING: pending}
    return image


def opened_at_once(file: OpenedFile, image: Image.Image) -> Image.Image:
    """Return an image that Pillow has opened, and will load without the storage."""
    vars(image)[PENDING] = PendingFile(file, None, is_real=True)
    return image


def opened_lazily(file: OpenedFile, filename: str | bytes, stream: Any) -> Image.Image:
    header = file.header
    image: Image.Image = object.__new__(_class_of(header.format))
    image.__dict__ = {
        "_size": header.size,
        "_mode": header.mode,
        "info": pickle.loads(header.info),
        "filename": filename,
        "_exclusive_fp": stream is None,
        PENDING: PendingFile(file, stream),
    }
    return image


@cache
def _class_of(format: str) -> Any:
    module, name = CLASSES[format]
    return getattr(import_module(module), name)


def _convert(image: Any, mode: object) -> Step | None:
    return (mode,) if type(mode) is str and image.mode in _CONVERTED_MODES else None


def _copy(image: Any) -> Step:
    return (image.mode,)


def _resize(image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None) -> Any:
    if type(size) not in (tuple, list) or list(map(type, size)) != [int, int]:
        return None
    resample = Image.Resampling.BICUBIC if resample is None else resample
    is_plain = box is None and reducing_gap is None and isinstance(resample, int) and resample in _FILTERS
    is_sized = min(size) > 0 and size[0] * size[1] <= _MOST_PIXELS
    return (*size, int(resample)) if is_plain and is_sized else None


_STEPS: dict[str, Callable[..., Step | None]] = {"convert": _convert, "copy": _copy, "resize": _resize}
_PASSIVE = OWN | {"_exif", PENDING}


@lru_cache(256)
def _drops_result(code: CodeType, offset: int) -> bool:
    """Tell a call whose result nobody takes. Only one that is taken needs `load` to give pixels."""
    following = (step for step in dis.get_instructions(code) if step.offset > offset)
    return next(following).opname == "POP_TOP"
