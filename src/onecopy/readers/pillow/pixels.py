"""An image's pixels as they are stored, and the steps that lead on from them."""

from __future__ import annotations

from typing import Any, NamedTuple

from PIL import Image

from onecopy.memory import codec
from onecopy.memory.libc import Bytes

Step = tuple[Any, ...]  # (mode,) for `convert`, or (width, height, filter) for `resize`
Steps = tuple[Step, ...]

PLAIN_MODES = ("RGB", "L")


class StoredPixels(NamedTuple):
    body: Bytes  # the rows, for a plain mode, and otherwise a sample's payload
    size: tuple[int, int]
    mode: str

    @classmethod
    def of(cls, image: Image.Image) -> StoredPixels:
        parts = [image.tobytes()] if image.mode in PLAIN_MODES else codec.encode(image)
        return cls(codec.join(parts), image.size, image.mode)  # type: ignore[arg-type]

    @property
    def is_kept(self) -> bool:
        return False

    def image(self, steps: Steps) -> Image.Image:
        """Return a plain image of the caller's own, as some steps leave it."""
        if self.mode not in PLAIN_MODES:
            return after(codec.decode(self.body), steps)
        image = Image.new(self.mode, self.size, None)
        image.frombytes(self.body.data)
        return after(image, steps) if steps else image

    def source(self, steps: Steps) -> Bytes | None:
        """Return the same for the kernels, if that takes no work. Nobody may write to it."""
        if steps or self.mode not in PLAIN_MODES:
            return None
        return self.body.reshape(self.size[1], self.size[0], -1)

    def resized(self, steps: Steps) -> None:
        """Only a leading resize is stored."""


def after(image: Image.Image, steps: Steps) -> Image.Image:
    """Run steps on a plain image that shares the pixels, so that `info` can have no part in them."""
    image.load()
    image = image._new(image.im)
    image.info = {}
    for step in steps:
        image = image.convert(*step) if len(step) == 1 else image.resize(step[:2], step[2])
    return image
