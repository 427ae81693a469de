"""One opening of an image's file: where its pixels come from, and which form of it the cache keeps.

1. At a miss Pillow itself opens and loads the file, so its errors come where they would. A hit never fails.
2. The first use decides the form: the pixels after a leading resize, the JPEG for a crop, or all pixels.
3. A use that the form cannot serve reads the file again, and leaves a form that serves every use. A resize
   that then comes twice in a row is stored after all. Uses that take turns settle the form for good.
4. An image that the user keeps gets such a form at once, since its file may be gone by its next use.
"""

from __future__ import annotations

import errno
import io
import math
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import IO, Any

import numpy as np
from PIL import Image, features

from onecopy.memory import codec
from onecopy.memory.libc import Buffer, Bytes
from onecopy.readers.file_cache import Entry
from onecopy.readers.pillow.pixels import Step, Steps, StoredPixels, after
from onecopy.readers.pillow.records import WHOLE, Header, Record, parts_of
from onecopy.readers.pillow.resizes import Resizes
from onecopy.readers.reading import Reading
from onecopy.system.patches import storing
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
        self._is_used, self._servings_outlived = False, 0
        reading.images.append(weakref.ref(self))

    @property
    def is_kept(self) -> bool:
        """Whether the user keeps its image for more uses, so that decoding it once is the quickest."""
        return self._is_used and self._servings_outlived > 0

    def outlive(self) -> bool:
        """Note that a serving has ended, and tell whether the end of the next one matters too.

        An image outlives one by chance, as a generator's variable.
        """
        self._servings_outlived += 1
        if self._servings_outlived > 1 and self._record is not None and self._record.steps:
            with suppress(OSError):
                self._keep_whole(None, is_for_crop=True)
        return self._servings_outlived == 1

    def open(self, stream: IO[bytes] | None = None) -> Image.Image:
        """Have Pillow open the file anew. It can be read for as long as the user's `stream` is open."""
        with storing():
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
        if not steps or len(steps[-1]) == 1:  # Otherwise `resized` has seen them.
            self._note_use(is_for_crop=False)
        if (record := self._record) is not None and record.steps == ():
            return record.pixels.image(steps)
        if (jpeg := self._jpeg(steps)) is None:
            return after(self._decoded(), steps) if steps else after(self._decoded(), ()).copy()
        steps = steps[1:] if steps[:1] == _TO_RGB else steps
        if steps and (mode := _KERNEL_FILTERS.get(steps[0][-1])):
            width, height, _ = steps[0]
            return Image.fromarray(resize_exactly(jpeg, (height, width), mode))
        return after(Image.fromarray(jpeg.decode()), steps)

    def source(self, steps: Steps) -> Bytes | Jpeg | None:
        """Return the same for the kernels, if that takes no work. Nobody may write to it."""
        self._note_use(is_for_crop=True)
        if (record := self._record) is not None and record.steps == ():
            return record.pixels.source(steps)
        return self._jpeg(steps) if steps in ((), _TO_RGB) else None

    def resized(self, steps: Steps) -> StoredPixels | None:
        """Take note of steps that end in their only resize, and return their result if that is the form."""
        record, size, was_used, self._is_used = self._record, steps[-1][:2], self._is_used, True
        if record is None or record.steps != steps:
            wish = record.wish if record else ()
            is_settled = record is not None and wish is None and not record.steps
            has_other_uses = was_used or self._servings_outlived > 1 or wish not in ((), WHOLE, steps, None)
            if is_settled or has_other_uses or not self._is_worth_storing(size[0] * size[1]):
                self._keep_for_all_uses(None, is_for_crop=True)
            elif wish == steps or (wish == () and self._is_regular(steps[-1])):
                self._keep(steps, None)
            else:
                self._keep_whole(steps, is_for_crop=True)
        held = self._record if self._record is not None and self._record.steps == steps else None
        self._reading.count("resized" if held else "resized anew", READER)
        return held.pixels if held else None

    def _note_use(self, *, is_for_crop: bool) -> None:
        use, self._is_used = "cropped" if is_for_crop else "decoded", True
        self._reading.count_original(use, READER, math.prod(self.header.size))
        is_only_use = self._record is None or self._record.wish in ((), WHOLE)
        self._keep_for_all_uses(WHOLE if is_only_use else None, is_for_crop=is_for_crop)

    def _is_regular(self, resize: Step) -> bool:
        resizes: Resizes = self._reading.resizes.setdefault(resize[2], Resizes())
        return resizes.is_regular(self.header.size, resize[:2])

    def _keep_for_all_uses(self, wish: Steps | None, *, is_for_crop: bool) -> None:
        record = self._record
        if record is None or record.wish != wish or record.steps:
            self._keep_whole(wish, is_for_crop=is_for_crop)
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
            body = [StoredPixels.of(after(self._decoded(), steps)).body]
        self._record = Record(self.header, steps, wish, codec.join(body))
        # The user holds the bytes of a file that has no path, so its index is enough.
        stored = body[:-1] if steps is None and not self._entry.files else body
        try:
            is_stored = reading.files.put(self._entry, parts_of(self.header, steps, wish, stored))
        except Exception as error:
            reading.fault(READER, error)
        if steps == () or len(body) > 1:  # This form serves as well.
            self._whole = None
        if self._is_new:
            reading.count("stored" if is_stored else "unstored", READER)
            self._is_new = False

    def _jpeg(self, steps: Steps) -> Jpeg | None:
        record, (width, height) = self._record, self.header.size
        is_rgb = self.header.mode == "RGB" or steps[:1] == _TO_RGB
        if record is None or record.steps is not None or not is_rgb or file_of(record.body) is record.body:
            return None
        return Jpeg(record.body, (height, width, 3))

    def _decoded(self) -> Image.Image:
        if self._whole is None:
            if self._record is not None and self._record.steps == ():
                return self._record.pixels.image(())
            load_in_memory(image := self.open())
            self._whole = image
        return self._whole

    def _bytes(self) -> bytes:
        if self._data is None:
            if self._record is not None and self._record.steps is None:
                self._data = file_of(self._record.body).tobytes()
            else:
                with open(path := self._entry.files[0][0], "rb") as file:
                    data = file.read()
                if self._record is not None and not self._entry.is_current():
                    raise OSError(errno.ESTALE, "The file was changed while its image was in use", path)
                self._data = data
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


@cache
def _is_libjpeg_turbo() -> bool:
    """Our decoder gives its pixels, and not those of the original libjpeg."""
    return bool(features.check_feature("libjpeg_turbo"))
