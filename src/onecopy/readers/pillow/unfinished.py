"""A fused step's image on its way through the user's code, which may well not look at its pixels."""

from __future__ import annotations

from typing import Any

from PIL import Image

from onecopy.readers.pillow.lazy import lazy_image
from onecopy.readers.pillow.pixels import Steps, after
from onecopy.transforms.lazy_image import LazyImage


class UnfinishedPixels:
    """What `StoredPixels` is for an image that the kernel has yet to render."""

    is_kept = False

    def __init__(self, image: LazyImage) -> None:
        image.release_source()
        if image.is_encoded:  # A flaw in it must not surface inside the user's code.
            image.set_pixels(image.pixels())
        self._image, self._is_used = image, False

    def resumed(self) -> LazyImage:
        """Return it for further fused steps. Many views of it share the work that it has put off."""
        if self._is_used:
            rendered = self._image.copy()  # Another thread may be copying it.
            rendered.set_pixels(rendered.pixels())
            self._image = rendered
        self._is_used = True
        return self._image.copy()

    def image(self, steps: Steps) -> Image.Image:
        image = self.resumed().finish()
        assert isinstance(image, Image.Image)
        return after(image, steps) if steps else image

    def source(self, steps: Steps) -> None:
        """`resumed` serves the kernels."""

    def resized(self, steps: Steps) -> None:
        """Nothing is stored."""


def finished_lazily(value: Any) -> Any:
    """Do as `LazyImage.finish` for what stands for a PIL image. Anything else stays as it is."""
    if type(value) is not LazyImage or value.type.kind != "pil" or not (value.height and value.width):
        return value
    size, mode = (value.width, value.height), "RGB" if value.type.channels == 3 else "L"
    return lazy_image(UnfinishedPixels(value.copy()), (), size, mode, dict(value.info or ()))
