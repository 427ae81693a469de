"""Serving a reader whose result is a value, such as an array.

A file keeps one form: the result of one call, or else its bytes, from which any call can be answered. It
keeps the bytes where the results would not fit, and once a call with other arguments has come.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from xxhash import xxh3_128_digest

from onecopy.memory import codec
from onecopy.memory.libc import Buffer
from onecopy.memory.segments.pins import LEAST_MAPPED_BYTES
from onecopy.readers.file_cache import Entry, FileCache
from onecopy.readers.reading import Reading
from onecopy.readers.stored_file import Opener, find_file, open_plain, store_file

_RECIPE_BYTES, _HEAD_BYTES = 16, 224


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
    may_map: bool = False  # whether its array need not own its memory


def serve(reading: Reading, call: Call, *, is_whole: Callable[[Any], bool] = lambda _: True) -> Any:
    """Return a call's result. One that `is_whole` holds all of its file, and needs nothing else."""
    recipe, files = xxh3_128_digest(repr(call.arguments).encode()), reading.files
    entry = call.entry if call.load_from else call.entry.variant(recipe)
    head = bytearray(_HEAD_BYTES)
    length = files.store.read_part(entry.key, entry.stamp, 0, memoryview(head))
    if length and head.startswith(recipe) and (result := _read(files, entry, head, length, call)) is not None:
        reading.count("hit", call.reader)
        return result
    as_file = entry.as_file
    if call.load_from and (file := find_file(reading, as_file, call.name, call.opener)):
        reading.count("hit", call.reader)
        return call.load_from(file)
    result, is_stored = call.load(), False
    if result is not None and reading.admits(entry):
        has_other_result = length and not head.startswith(recipe)
        parts = _parts(recipe, result) if is_whole(result) and not has_other_result else None
        size = sum(map(len, parts or ()))
        is_small = size <= entry.nbytes + _HEAD_BYTES or reading.fits(size)
        if parts and (is_small or not call.load_from):
            is_stored = files.put(entry, parts)
        elif call.load_from:
            files.discard(entry)
            is_stored = store_file(reading, as_file, call.opener)
    reading.count("stored" if is_stored else "unstored", call.reader)
    return result


def _parts(recipe: bytes, result: Any) -> list[Buffer] | None:
    """Return a result's payload: a head that describes it, and then its array or else all of it."""
    values, *rest = result if type(result) is tuple else (result,)
    array = values.numpy() if (is_tensor := codec.is_plain_tensor(values)) else values
    if type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype.metadata is None:
        # Of the axes in memory. One of length 1, such as a gray image's channel, lies inside its equal.
        order = sorted(range(array.ndim), key=lambda axis: (-array.strides[axis], array.shape[axis] == 1))
        head = recipe + pickle.dumps((array.dtype.str, array.shape, order, is_tensor, rest))
        if len(head) <= _HEAD_BYTES:
            return [head.ljust(_HEAD_BYTES), codec.array_bytes(array.transpose(order))]
    with suppress(Exception):  # What does not come back from its bytes is not stored.
        codec.decode(codec.join(parts := codec.encode(result)))
        return [(recipe + pickle.dumps(None)).ljust(_HEAD_BYTES), *parts]
    return None


def _read(files: FileCache, entry: Entry, head: bytearray, length: int, call: Call) -> Any:
    """Return None if the entry has gone meanwhile."""
    description = pickle.loads(head[_RECIPE_BYTES:])
    payload = None
    if description is None or (call.may_map and length >= LEAST_MAPPED_BYTES):
        payload = files.get(entry)
        if payload is None or payload[:_HEAD_BYTES].tobytes() != head:
            return None
        if description is None:
            return codec.decode(payload[_HEAD_BYTES:])
    dtype, shape, order, is_tensor, rest = description
    array: Any
    if payload is None and order in (sorted(order), sorted(order, reverse=True)):
        array = np.empty(shape, dtype, "C" if order == sorted(order) else "F")  # It can be resized.
    else:
        memory = None if payload is None else payload[_HEAD_BYTES:]
        array = np.ndarray([shape[axis] for axis in order], dtype, memory).transpose(np.argsort(order))
    if payload is None:
        again, out = bytearray(_HEAD_BYTES), codec.array_bytes(array.transpose(order)).data
        if (
            files.store.read_part(entry.key, entry.stamp, 0, memoryview(again), out) != length
            or again != head
        ):
            return None
    values = sys.modules["torch"].from_numpy(array) if is_tensor else array
    return (values, *rest) if rest else values
