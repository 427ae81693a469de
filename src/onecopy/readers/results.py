"""Serving a reader whose result is a value, such as an array.

A file keeps one form: the result of one call, or else its bytes, from which any call can be answered. It
keeps the bytes where the results would not fit, and once a call with other arguments has come.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128_digest

from onecopy.memory import codec
from onecopy.memory.libc import Buffer
from onecopy.readers.file_cache import Entry
from onecopy.readers.reading import Reading
from onecopy.readers.stored_file import Opener, find_file, open_plain, store_file

_RECIPE_BYTES = 32  # a digest of the arguments, padded so that arrays stay aligned


@dataclass(slots=True)
class Call:
    """One call of a reader."""

    reader: str
    entry: Entry
    arguments: object  # all but the input. Its `repr` tells it from others.
    load: Callable[[], Any]  # makes the call
    load_from: Callable[[BinaryIO], Any] | None = None  # gives the same from the bytes, if it can
    name: object = None  # of the file, as it was given
    opener: Opener = open_plain


def serve(reading: Reading, call: Call, *, is_whole: Callable[[Any], bool] = lambda _: True) -> Any:
    """Return a call's result. One that `is_whole` holds all of its file, and needs nothing else."""
    recipe, files = xxh3_128_digest(repr(call.arguments).encode()) * 2, reading.files
    entry = call.entry if call.load_from else call.entry.variant(recipe)
    payload = files.get(entry)
    if payload is not None and payload[:_RECIPE_BYTES].tobytes() == recipe:
        reading.count("hit", call.reader)
        return _unpacked(codec.decode(payload[_RECIPE_BYTES:]))
    as_file = entry.variant(b"file")
    if call.load_from and (file := find_file(reading, as_file, call.name, call.opener)):
        reading.count("hit", call.reader)
        return call.load_from(file)
    result, is_stored = call.load(), False
    if result is not None and reading.admits(entry):
        has_other_result = payload is not None and len(payload) > 0
        parts = _parts(result) if is_whole(result) and not has_other_result else None
        is_small = parts and (size := sum(map(len, parts))) and (size <= entry.nbytes or reading.fits(size))
        if parts and (is_small or not call.load_from):
            is_stored = files.put(entry, [recipe, *parts])
        elif call.load_from:
            files.discard(entry)
            is_stored = store_file(reading, as_file, call.opener)
    reading.count("stored" if is_stored else "unstored", call.reader)
    return result


def _parts(result: Any) -> list[Buffer] | None:
    """Return a result's payload, with the order of its axes in memory, on which `view` and speed depend."""
    axes = None
    if type(result) is np.ndarray or codec.is_plain_tensor(result):
        strides = result.strides if type(result) is np.ndarray else result.stride()
        order = sorted(range(result.ndim), key=lambda axis: -strides[axis])
        if order != sorted(order):
            result, axes = _permuted(result, order), np.argsort(order).tolist()
    with suppress(Exception):  # What does not come back from its bytes is not stored.
        parts = codec.encode((result, axes))
        codec.decode(codec.join(parts))
        return parts
    return None


def _unpacked(stored: tuple[Any, list[int] | None]) -> Any:
    result, axes = stored
    return result if axes is None else _permuted(result, axes)


def _permuted(values: Any, axes: list[int]) -> Any:
    return values.transpose(axes) if type(values) is np.ndarray else values.permute(axes)
