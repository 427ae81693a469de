"""One opening of an image's file: where its pixels come from, and which form of it the cache keeps.

1. At a miss Pillow itself opens and loads the file, so its errors come where they would. A hit never fails.
2. The first use decides the form: the pixels after a leading resize, the JPEG for a crop, or all pixels.
3. A use that the form cannot serve reads the file again, and leaves a form that serves every use.
"""

from __future__ import annotations

import io
import math
from collections.abc import Callable
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, features

from onecopy.memory import codec
from onecopy.memory.libc import Buffer, Bytes
from onecopy.readers.file_cache import Entry
from onecopy.readers.pillow.records import Header, Record, Steps, parts_of
from onecopy.readers.pillow.resizes import Resizes
from onecopy.readers.reading import Reading, unserved
from onecopy.transforms.imaging.decode import Jpeg
from onecopy.transforms.imaging.jpeg import file_of, indexed
from onecopy.transforms.imaging.resize import resize_exactly

READER = "Image.open"
_TO_RGB = (("RGB",),)
_KERNEL_FILTERS = {int(Image.Resampling.BILINEAR): "bilinear", int(Image.Resampling.BICUBIC): "bicubic"}
_MOST_ENLARGEMENT = 4  # in pixels, of a resize that is stored


class OpenedFile:
    def __init__(
        self,
        reading: Reading,
        entry: Entry,
        record: Record | None,
        data: bytes | None,
        filename: str | bytes,
        opener: Callable[..., Image.Image],
    ) -> None:
        """`data` is the file, if it has no path. `opener` is Pillow's own `open`."""
        self._reading, self._entry, self._record, self._data = reading, entry, record, data
        self._filename, self._open = filename, opener
        self._whole: Image.Image | None = None  # loaded, and never handed out
        self._is_new = record is None
        self.header = record.header if record else Header("")

    def open(self, stream: IO[bytes] | None = None) -> Image.Image:
        """Have Pillow open the file anew. It can be read for as long as the user's `stream` is open."""
        with unserved():
            image = self._open(file := _InMemory(self._bytes()))
        vars(image).update(filename=self._filename, _exclusive_fp=stream is None)
        file.stream = stream
        return image

    def begin(self, header: Header) -> None:
        """Go on from a miss. A file of which nothing but the header is asked is stored all the same."""
        self.header = header
        self._reading.unfinished[id(self)] = self._keep_unused

    def loads(self) -> bool:
        """Tell whether the file loads without an error, and as a lazy image can repeat."""
        if not self.header.loaded and self.header.format:
            try:
                image = self.open()
                load_in_memory(image)
                self.header, self._whole = self.header.after_load(image) or Header(""), image
            except Exception:
                self.header = Header("")
        return bool(self.header.format)

    def keep_file(self) -> None:
        """Store the form that serves every use."""
        if self._record is None or (self._record.steps, self._record.wish) != (None, None):
            self._keep(None, None)

    def image(self, steps: Steps) -> Image.Image:
        """Return a plain image of the caller's own, as some steps leave it."""
        self._note_use(steps, is_for_crop=False)
        if (stored := self._stored_pixels(steps)) is not None:
            return _after(codec.decode(stored[0]), stored[1], is_own=True)
        if (jpeg := self._jpeg(steps)) is None:
            return _after(self._decoded(), steps, is_own=False)
        steps = steps[1:] if steps[:1] == _TO_RGB else steps
        if steps and (mode := _KERNEL_FILTERS.get(steps[0][-1])):
            width, height, _ = steps[0]
            return _after(
                Image.fromarray(resize_exactly(jpeg, (height, width), mode)), steps[1:], is_own=True
            )
        return _after(Image.fromarray(jpeg.decode()), steps, is_own=True)

    def source(self, steps: Steps) -> Bytes | Jpeg | None:
        """Return the same for the kernels, if that takes no work. Nobody may write to it."""
        self._note_use(steps, is_for_crop=True)
        if (stored := self._stored_pixels(steps)) is not None:
            pixels = None if stored[1] else codec.decode_to_pixels(stored[0])
            return pixels.array if type(pixels) is codec.Pixels else None
        return self._jpeg(steps) if steps in ((), _TO_RGB) else None

    def holds_resized(self, steps: Steps) -> bool:
        """Take note of steps that end in their only resize, and tell whether the form is their result."""
        record, size = self._record, steps[-1][:2]
        if record is None or (record.wish is not None and record.wish in ((), steps)):
            is_repeated = record is not None and record.wish == steps
            resizes = self._reading.resizes.setdefault(steps[-1][2], Resizes())
            if not self._is_worth_storing(size[0] * size[1]):
                self._keep_whole(None, is_for_crop=True)
            elif resizes.is_regular(self.header.size, size) or is_repeated:
                self._keep(steps, None)
            else:
                self._keep_whole(steps, is_for_crop=True)
        elif record.steps != steps:
            self._keep_for_all_uses(is_for_crop=True)
        is_held = self._record is not None and self._record.steps == steps
        if is_held:
            self._reading.count("resized", READER)
        else:
            self._reading.count_original("decoded", READER, math.prod(self.header.size))
        return is_held

    def _note_use(self, steps: Steps, *, is_for_crop: bool) -> None:
        if not has_resize(steps):
            use = "cropped" if is_for_crop else "decoded"
            self._reading.count_original(use, READER, math.prod(self.header.size))
            self._keep_for_all_uses(is_for_crop=is_for_crop)

    def _keep_for_all_uses(self, *, is_for_crop: bool) -> None:
        record = self._record
        if record is None or record.wish is not None or record.steps:
            self._keep_whole(None, is_for_crop=is_for_crop)
        elif not record.header.loaded:
            self._keep(None, None)

    def _is_worth_storing(self, pixels: int) -> bool:
        width, height = self.header.size
        return pixels <= _MOST_ENLARGEMENT * width * height and self._has_room(3 * pixels)

    def _has_room(self, nbytes: int) -> bool:
        return nbytes <= self._entry.nbytes or self._reading.fits(nbytes)

    def _keep_whole(self, wish: Steps | None, *, is_for_crop: bool) -> None:
        (width, height), is_jpeg = self.header.size, self.header.format == "JPEG"
        nbytes = width * height * Image.getmodebands(self.header.mode)
        self._keep(() if not (is_jpeg and is_for_crop) and self._has_room(nbytes) else None, wish)

    def _keep_unused(self) -> None:
        if self._reading.files.is_closed or self._reading.files.store.has(*self._entry[:2]):
            return
        self._keep(None, ())

    def _keep(self, steps: Steps | None, wish: Steps | None) -> None:
        """Store the file, or its pixels after some steps."""
        reading, is_stored = self._reading, False
        reading.unfinished.pop(id(self), None)
        if steps is None:
            body: list[Buffer] = indexed(self._bytes()) if _is_libjpeg_turbo() else [self._bytes()]
        else:
            body = codec.encode(_after(self._decoded(), steps, is_own=False))
        self._record = Record(self.header, steps, wish, codec.join(body))
        # The user holds the bytes of a file that has no path, so its index is enough.
        stored = body[:-1] if steps is None and not self._entry.files else body
        try:
            is_stored = reading.files.put(self._entry, parts_of(self.header, steps, wish, stored))
        except Exception as error:
            reading.fault(READER, error)
        # A lazy image may be kept for long, and must not hold more than its form.
        self._data = None if self._entry.files else self._data
        if steps is not None or len(body) > 1:
            self._whole = None
        if self._is_new:
            reading.count("stored" if is_stored else "unstored", READER)
            self._is_new = False

    def _stored_pixels(self, steps: Steps) -> tuple[Bytes, Steps] | None:
        """Return the record's pixels, if they lie on the way of some steps, and the steps that are left."""
        record = self._record
        if record is None or record.steps is None or steps[: len(record.steps)] != record.steps:
            return None
        return record.body, steps[len(record.steps) :]

    def _jpeg(self, steps: Steps) -> Jpeg | None:
        record, (width, height) = self._record, self.header.size
        is_rgb = self.header.mode == "RGB" or steps[:1] == _TO_RGB
        if record is None or record.steps is not None or not is_rgb or file_of(record.body) is record.body:
            return None
        return Jpeg(record.body, (height, width, 3))

    def _decoded(self) -> Image.Image:
        if self._whole is None:
            if (stored := self._stored_pixels(())) is not None:
                return codec.decode(stored[0])  # type: ignore[no-any-return]
            load_in_memory(image := self.open())
            self._whole = image
        return self._whole

    def _bytes(self) -> bytes:
        if self._data is None:
            if self._record is not None and self._record.steps is None:
                self._data = file_of(self._record.body).tobytes()
            else:
                with open(self._entry.files[0][0], "rb") as file:
                    self._data = file.read()
        return self._data


class _InMemory(io.BytesIO):
    stream: IO[bytes] | None = None

    def read(self, size: int | None = -1, /) -> bytes:
        self._follow_stream()
        return super().read(size)

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._follow_stream()
        return super().seek(offset, whence)

    def getvalue(self) -> bytes:
        self._follow_stream()
        return super().getvalue()

    def _follow_stream(self) -> None:
        if self.stream is not None and self.stream.closed:
            self.close()


def load_in_memory(image: Any, load: Callable[[], Any] | None = None) -> Any:
    """Load an image. Given its name, Pillow would map a file that is not compressed from the storage."""
    name, image.filename = image.filename, ""
    try:
        return (load or image.load)()
    finally:
        image.filename = name


def joined(record: Record, data: bytes) -> Record:
    """Complete the record of a file that has no path."""
    if record.steps is not None:
        return record
    return record._replace(body=np.concatenate([record.body, np.frombuffer(data, np.uint8)]))


def has_resize(steps: Steps) -> bool:
    return any(len(step) > 1 for step in steps)


def _after(image: Image.Image, steps: Steps, *, is_own: bool) -> Image.Image:
    """Run steps on a plain image with the same pixels, whose `info` can have no part in them."""
    image.load()
    image = image._new(image.im if steps or is_own else image.im.copy())
    image.info = {}
    for step in steps:
        image = image.convert(*step) if len(step) == 1 else image.resize(step[:2], step[2])
    return image


@cache
def _is_libjpeg_turbo() -> bool:
    """Our decoder gives its pixels, and not those of the original libjpeg."""
    return bool(features.check_feature("libjpeg_turbo"))
