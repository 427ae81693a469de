"""`Image.open`, and torchvision's loader that calls it."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

import PIL
from PIL import Image, ImageFile

from onecopy.readers.file_cache import PATH_TYPES, Entry
from onecopy.readers.pillow.lazy import opened_at_once, opened_lazily
from onecopy.readers.pillow.methods import CLASSES
from onecopy.readers.pillow.opened_file import READER, OpenedFile, joined
from onecopy.readers.pillow.records import Header, Record
from onecopy.readers.reading import Reading, current
from onecopy.system.patches import unhooked

MAX_IMAGE_FILE_BYTES = 256 << 20  # Of a larger one, a dataset mostly wants a page or the header.

Opener = Callable[..., Image.Image]


def open_image(reading: Reading, opener: Opener, fp: Any, mode: str = "r", formats: object = None) -> Any:
    if mode != "r" or formats is not None:
        return NotImplemented
    library = b"PIL %s %d" % (PIL.__version__.encode(), bool(ImageFile.LOAD_TRUNCATED_IMAGES))
    stream, data = None if isinstance(fp, PATH_TYPES) else fp, None
    if type(stream) is io.BytesIO:
        entry = reading.of_bytes(library, data := stream.getvalue())
    else:
        entry = _of_stream(reading, library, stream) if stream else reading.files.of_paths(library, [fp])
    if entry is None or entry.nbytes > MAX_IMAGE_FILE_BYTES:
        return NotImplemented
    payload, record = reading.files.get(entry), None
    if payload is not None and len(payload):
        record = Record.parse(payload) if data is None else joined(Record.parse(payload), data)
        reading.count("hit", READER)
    elif not reading.admits(entry):
        reading.count("unstored", READER)
        return NotImplemented
    filename = os.fspath(fp) if stream is None else ""
    file = OpenedFile(reading, entry, record, data, filename, opener)
    if not file.header.format or not _is_within_limit(file.header.size):
        image = file.open(stream)
        if record is None:
            file.begin(Header.of(image) if _may_be_lazy(image) else Header(""))
        if not file.header.format or not _is_within_limit(image.size):
            file.keep_file()
            return opened_at_once(file, image)
    return opened_lazily(file, filename, stream)


def load_rgb(reading: Reading, load: Opener, path: Any) -> Any:
    """Do as torchvision's `pil_loader`, which opens the file before Pillow sees it."""
    if isinstance(path, int) or unhooked(Image.open).__globals__ is not vars(Image):
        return _through_pillow(reading, load, path)
    image = open_image(reading, unhooked(Image.open), path)
    return NotImplemented if image is NotImplemented else image.convert("RGB")


def _through_pillow(reading: Reading, load: Opener, path: Any) -> Any:
    token = current.set(reading)
    try:
        return load(path)
    finally:
        current.reset(token)


def _of_stream(reading: Reading, library: bytes, stream: Any) -> Entry | None:
    """A plain file counts by its path, while that still names it."""
    if type(stream) is not io.BufferedReader or type(stream.raw) is not io.FileIO:
        return None
    if (entry := reading.files.of_paths(library, [stream.name])) is None:
        return None
    status, ((_, found),) = os.fstat(stream.fileno()), entry.files
    return entry if (status.st_size, status.st_ctime_ns) == (found.size, found.changed) else None


def _may_be_lazy(image: Image.Image) -> bool:
    is_known = CLASSES.get(str(image.format)) == (type(image).__module__, type(image).__name__)
    return is_known and not getattr(image, "is_animated", False) and _is_within_limit(image.size)


def _is_within_limit(size: tuple[int, int]) -> bool:
    """Above it, Pillow has a warning or an error to give."""
    return Image.MAX_IMAGE_PIXELS is None or size[0] * size[1] <= Image.MAX_IMAGE_PIXELS
