"""A resize and a flip that are decided, but not yet done.

A kernel pushes the interpreter out of the core's caches. So a thread first decides on all the samples of
its chunk, then runs their kernels with hardly any Python between them.
"""

from __future__ import annotations

from onecopy.imaging.decode import Jpeg
from onecopy.imaging.geometry import flip
from onecopy.imaging.resize import resize
from onecopy.memory.libc import Bytes


class Deferred:
    __slots__ = ("mirrored", "mode", "shape", "source")

    def __init__(self, source: Bytes, shape: tuple[int, int, int], mode: str = "bilinear") -> None:
        self.source = source
        self.shape = shape
        self.mode = mode
        self.mirrored = False


Lazy = Bytes | Jpeg | Deferred


def realized(image: Lazy, _: object = None) -> Bytes:
    if type(image) is not Deferred:
        return image.decode() if type(image) is Jpeg else image  # type: ignore[return-value]
    pixels = resize(image.source, image.shape[:2], image.mode, exact=False)
    return flip(pixels, horizontal=True) if image.mirrored else pixels
