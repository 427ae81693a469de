"""A sample of a shard as a payload: its fields decoded, and its images in the form that `store=` chooses.

    where the pickle starts | where the leading image ends, or 0 | padding | images, each aligned | pickle

The pickle is our own, of the decoded values and of where each image lies. A member is never unpickled.
"""

from __future__ import annotations

import io
import json
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torchvision.datasets.folder import IMG_EXTENSIONS

from onecopy.datasets.images.image_store import ImageStore
from onecopy.errors import ArgumentError
from onecopy.memory.libc import Buffer, Bytes
from onecopy.memory.sizes import format_size
from onecopy.memory.stores.log import MAX_RECORD_BYTES, Located
from onecopy.storage.shards.grouping import RawSample
from onecopy.transforms.imaging.decode import ClippingError

Fields = tuple[str, ...] | None

_HEAD = struct.Struct("<QQ16x")
_ALIGNMENT = _HEAD.size
_IMAGES = {extension[1:] for extension in IMG_EXTENSIONS} | {"gif", "jfif", "jp2", "avif", "pbm", "pnm"}


def _read_array(data: bytes) -> object:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except MemoryError:
        raise ValueError("its header claims an array that does not fit the memory") from None


_DECODERS: dict[str, Callable[[bytes], object]] = {
    "cls": int,
    "txt": bytes.decode,
    "json": json.loads,
    "npy": _read_array,
}


def check_fields(fields: Any) -> Fields:
    if fields is None:
        return None
    names = fields.split() if isinstance(fields, str) else fields
    is_valid = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not (is_valid and names and all(choice for name in names for choice in _choices(name))):
        raise ArgumentError(
            f"fields is {fields!r:.200}.",
            remedy="Give extensions, such as ('jpg;png', 'cls'). A transform comes third, or by keyword.",
        )
    return tuple(";".join(_choices(name)) for name in names)


def _choices(field: str) -> list[str]:
    return [choice.strip().removeprefix(".").lower() for choice in field.split(";")]


def _extension(field: str) -> str:
    return field.rpartition(".")[2]


def is_image(field: str) -> bool:
    return _extension(field) in _IMAGES


@dataclass(frozen=True)
class RecordForm:
    fields: Fields  # None for a dict of all
    image_store: ImageStore

    @cached_property
    def _wanted(self) -> frozenset[str]:
        return frozenset(";".join(self.fields or ()).split(";"))

    def is_wanted(self, field: str) -> bool:
        return self.fields is None or field in self._wanted

    @property
    def leads_with_image(self) -> bool:
        return self.fields is not None and any(map(is_image, self.fields[0].split(";")))

    def encode(self, raw: RawSample, shard_name: str) -> list[Buffer]:
        """Return the parts of a payload. An error names the sample's key."""
        values: dict[Any, object] = {}
        parts: list[Buffer] = []
        images, end = [], _HEAD.size
        for place, (field, data) in self._chosen(raw, shard_name).items():
            value = values[place] = data if isinstance(data, str) else self._decoded(raw.key, field, data)
            if is_image(field):
                size = sum(map(len, value))  # type: ignore[call-overload]
                parts += [*value, bytes(-size % _ALIGNMENT)]  # type: ignore[misc]
                images.append((place, end, end + size))
                values[place], end = 0, end + size + -size % _ALIGNMENT
        rest = values if self.fields is None else tuple(values.values())
        leading_end = images[0][2] if len(images) == 1 and images[0][0] == 0 else 0
        return [_HEAD.pack(end, leading_end), *parts, pickle.dumps((rest, images), 4)]

    def decode(self, payload: Bytes, *, lazily: bool = False) -> Any:
        start, _ = _HEAD.unpack_from(payload.data)
        rest, images = pickle.loads(payload[start:].data)
        to_image = self.image_store.to_lazy_image if lazily else self.image_store.to_image
        sample = rest if self.fields is None else list(rest)
        for place, start, end in images:
            sample[place] = to_image(payload[start:end])
        return sample if self.fields is None else tuple(sample)

    def _chosen(self, raw: RawSample, shard_name: str) -> dict[Any, tuple[str, bytes | str | None]]:
        """Return each field and its data, by its key or position in the sample."""
        found: dict[str, bytes | str | None] = {"__key__": raw.key}
        for field, data in raw.members:
            if field in found:
                raise ValueError(f"the key {raw.key!r} is repeated, with the field {field!r}")
            found[field] = data
        if self.fields is None:
            return {field: (field, data) for field, data in found.items()}
        chosen, offered = {}, {**found, "__url__": shard_name}
        for position, choices in enumerate(self.fields):
            if (name := next((each for each in choices.split(";") if each in offered), None)) is None:
                others = ", ".join(map(repr, list(found)[1:20]))
                raise LookupError(f"the key {raw.key!r} has no field {choices!r}, only {others}")
            chosen[position] = name, offered[name]
        return chosen

    def _decoded(self, key: str, field: str, data: bytes | None) -> object:
        """An image gives the parts of its payload."""
        member, extension = f"{key}.{field}", _extension(field)
        if data is None:
            raise ValueError(f"{member!r} takes its sample past the limit of {format_size(MAX_RECORD_BYTES)}")
        try:
            if extension in _IMAGES:
                return self.image_store.from_file(np.frombuffer(data, np.uint8))
            return _DECODERS.get(extension, bytes)(data)
        except ClippingError:
            raise ValueError(
                f"{member!r} has values that RGB cannot hold. Leave it out of fields, or pack it as npy"
            ) from None
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"{member!r}: {error!s:.300}") from error


def leading_images(records: Located) -> tuple[Located, list[Any]] | None:
    """Return where the images lie, and the samples with 0 in their place, if each has one and it is first."""
    mapping, offsets, lengths = records
    starts, image_ends = mapping.view(np.int64)[offsets[:, None] // 8 + (0, 1)].T
    if not image_ends.all():
        return None
    memory, spans = mapping.data, zip((offsets + starts).tolist(), (offsets + lengths).tolist())
    rests = [pickle.loads(memory[start:end])[0] for start, end in spans]
    return Located(mapping, offsets + _HEAD.size, image_ends - _HEAD.size), rests
