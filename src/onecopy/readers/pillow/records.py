"""What is stored of an image's file: all that Pillow says of it, and one form. See docs/format.md."""

from __future__ import annotations

import io
import marshal
import pickle
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from PIL import Image

from onecopy.memory.libc import Buffer, Bytes
from onecopy.readers.pillow.pixels import Steps, StoredPixels

CORE = "_im" if hasattr(Image.Image, "im") else "im"  # the attribute that holds an image's pixels
OWN = frozenset({"_size", "_mode", "info", "filename", "_exclusive_fp"})  # what a lazy image has at once

WHOLE: Steps = ((),)

_LENGTH = struct.Struct("<I")
_MOST_ATTRIBUTE_BYTES = 200  # Larger ones are rarely asked for, and are then read from the file.


class Header(NamedTuple):
    """Pillow's image before it is loaded, and after. Only plain values are in it."""

    format: str  # "" for a file that cannot be lazy, such as one that is cut or animated
    size: tuple[int, int] = (0, 0)
    mode: str = ""
    info: bytes = b""  # a pickle
    later_info: bytes = b""  # a pickle of what loading adds to it, if anything
    names: str = ""  # of all its attributes, each between spaces
    loaded: bytes = b""  # the marshalled pickles of its small attributes after loading, by name

    @classmethod
    def of(cls, image: Image.Image) -> Header:
        """Describe an image that has just been opened."""
        return cls(str(image.format), image.size, image.mode, pickle.dumps(image.info), b"", _names(image))

    def after_load(self, image: Image.Image) -> Header | None:
        """Add what loading has done. Returns None if it has done more than a lazy image can repeat."""
        before = pickle.loads(self.info)
        if (image.size, image.mode) != (self.size, self.mode) or before.keys() - image.info.keys():
            return None
        added = {key: value for key, value in image.info.items() if key not in before or before[key] != value}
        pickles = {name: _pickled(name, value) for name, value in vars(image).items() if name not in OWN}
        return self._replace(
            later_info=pickle.dumps(added) if added else b"",
            names=" ".join(["", *dict.fromkeys((self.names + _names(image)).split()), ""]),
            loaded=marshal.dumps({name: data for name, data in pickles.items() if data}),
        )

    def loaded_attribute(self, name: str) -> tuple[Any, ...]:
        """Return the value in a tuple, which is empty if only the file can tell."""
        data = marshal.loads(self.loaded).get(name)
        if data is None or data != _CLOSED:
            return () if data is None else (pickle.loads(data),)
        with io.BytesIO() as closed:
            return (closed,)


_CLOSED = b"closed"


def _names(image: Image.Image) -> str:
    return " ".join(["", *vars(image), ""])


def _pickled(name: str, value: object) -> bytes | None:
    if isinstance(value, io.IOBase):
        return _CLOSED if value.closed else None
    with suppress(Exception):
        data = pickle.dumps(value)
        if name != CORE and (len(data) <= _MOST_ATTRIBUTE_BYTES or name == "palette"):
            return data
    return None


class Record(NamedTuple):
    header: Header
    steps: Steps | None  # that lead to the stored pixels. None where the body is the file, after any index.
    # What the last use asked for: a resize, which replaces this form if it comes again; `WHOLE`; or () for no
    # pixels at all. None where the form is a resize's result, or is settled for good.
    wish: Steps | None
    body: Bytes

    @classmethod
    def parse(cls, payload: Bytes) -> Record:
        (length,) = _LENGTH.unpack_from(payload)  # type: ignore[arg-type]
        header, steps, wish = marshal.loads(payload[_LENGTH.size : length])  # type: ignore[arg-type]
        return cls(Header(*header), steps, wish, payload[length:])

    @property
    def pixels(self) -> StoredPixels:
        size, mode = self.header.size, self.header.mode
        for step in self.steps or ():
            size, mode = (size, step[0]) if len(step) == 1 else (step[:2], mode)
        return StoredPixels(self.body, size, mode)


def parts_of(header: Header, steps: Steps | None, wish: Steps | None, body: list[Buffer]) -> list[Buffer]:
    text = marshal.dumps((tuple(header), steps, wish), 2)
    text += bytes(-(_LENGTH.size + len(text)) % 32)
    return [_LENGTH.pack(_LENGTH.size + len(text)), text, *body]
