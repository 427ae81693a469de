"""Reading the values of many records of one form, without unpickling any.

Arrays lie at the same offsets in each (see `memory/codec.py`), but numbers and text lie inside the pickle,
where integers and text vary in length. So all the pickles are walked together, each with its own position.

1. Every byte of a pickle that is no value is compared with the example's. So a record that is accepted
   unpickles to a sample of the example's form, with the values that were read.
2. Nothing is read outside a payload, since the mapping may reach beyond the end of its file.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from onecopy.datasets.leaf import Indices
from onecopy.loader.batching.rows.forms import Column, Columns, Form, Unfit, form_of
from onecopy.memory import codec
from onecopy.memory.libc import Bytes
from onecopy.memory.stores.log import Located
from onecopy.samples import items_of, leaves_of

_PICKLE_HEAD_BYTES = 11  # the protocol, and the length of the only frame
_NAME_BYTES = 5  # of a marked text, before its mark
_ARRAYS = torch.Tensor, np.ndarray
_TRUE, _FALSE = pickle.NEWTRUE + pickle.NEWFALSE
_FRAME, _LONG, _TEXT = pickle.FRAME + pickle.LONG1 + pickle.SHORT_BINUNICODE

# By an integer's opcode: its bytes, and which bits are left once its sign has been extended.
_INTEGER_BYTES, _INTEGER_MASKS = np.zeros(256, np.int64), np.full(256, -1, np.int64)
_INTEGER_BYTES[list(pickle.BININT1 + pickle.BININT2 + pickle.BININT)] = 1, 2, 4
_INTEGER_MASKS[list(pickle.BININT1 + pickle.BININT2)] = 0xFF, 0xFFFF


class _Field(NamedTuple):
    """A value whose length is the same in each record."""

    number: int  # of its column
    start: int
    nbytes: int


class _Run(NamedTuple):
    """A piece of the pickle that has the same length in each record."""

    example: bytes
    fields: list[_Field]
    following: int | None  # the column of the integer or text after it


class RecordLayout:
    """Where the values lie in records like an example."""

    def __init__(self, example: object) -> None:
        self.form = form_of(example)
        self._values = list(_values_in(self.form))
        # Two records whose numbers and text differ in every byte show where those lie.
        first, second = (codec.join(codec.encode(_marked(example, count(), mark))) for mark in (0, 1))
        self._pickle_start = first[:8].view(np.int64).item()
        if len(first) != len(second) or first[self._pickle_start + 2] != _FRAME:  # A tiny pickle has none.
            raise Unfit
        self._arrays = [
            _Field(number, _address(value) - first.ctypes.data, value.nbytes)
            for number, value in enumerate(leaves_of(codec.decode(first)))
            if type(value) in _ARRAYS
        ]
        self._runs = list(self._runs_in(first, np.flatnonzero(first != second).tolist()))

    def read(self, located: Located) -> Columns:
        """Copy the values of some records. Raises `Unfit` unless all have this layout."""
        mapping, offsets, lengths = located
        walk = _Walk(mapping, offsets + (self._pickle_start + _PICKLE_HEAD_BYTES), offsets + lengths)
        columns: list[Any] = [None] * len(self._values)
        for run in self._runs:
            for field, data in zip(run.fields, walk.fields(run)):
                columns[field.number] = _column(self._values[field.number], data)
            if (number := run.following) is not None:
                columns[number] = walk.texts() if self._values[number].kind is str else walk.integers()
        starts = _aligned(mapping, offsets, 8).view(np.int64)
        if (walk.places != walk.ends).any() or (starts != self._pickle_start).any():
            raise Unfit
        for number, start, nbytes in self._arrays:
            columns[number] = _column(self._values[number], _aligned(mapping[start:], offsets, nbytes))
        return Columns(self.form, columns)

    def _runs_in(self, payload: Bytes, marks: list[int]) -> Iterator[_Run]:
        start = self._pickle_start + _PICKLE_HEAD_BYTES
        fields: list[_Field] = []
        for number, value in enumerate(self._values):
            if value.kind in _ARRAYS:
                continue
            nbytes = 1 if value.dtype is None or value.kind is int else value.dtype.itemsize
            own, marks = marks[:nbytes], marks[nbytes:]
            if not own or own != list(range(own[0], own[0] + nbytes)):
                raise Unfit
            if value.kind is int or value.kind is str:
                opcode = own[0] - (1 if value.kind is int else _NAME_BYTES + 2)
                yield _Run(payload[start:opcode].tobytes(), fields, number)
                start, fields = own[0] + 1, []
            else:
                fields.append(_Field(number, own[0] - start, nbytes))
        if marks:
            raise Unfit
        yield _Run(payload[start:].tobytes(), fields, None)


class _Walk:
    """A position in each of many pickles."""

    def __init__(self, mapping: Bytes, places: Indices, ends: Indices) -> None:
        self._mapping, self.places, self.ends = mapping, places, ends

    def fields(self, run: _Run) -> list[NDArray[np.void]]:
        if not run.example:
            return []
        block = _at(self._mapping, self._advance(len(run.example)), f"V{len(run.example)}")
        found = []
        for _, start, nbytes in run.fields:
            field = np.ndarray(len(block), f"V{nbytes}", block, start, block.strides)
            found.append(field.copy())
            field[:] = np.void(run.example[start : start + nbytes])
        if not (run.example * len(block)).startswith(block.data):  # Unlike `==`, it needs no copy.
            raise Unfit
        return found

    def integers(self) -> torch.Tensor:
        opcodes = self._byte()
        nbytes = _INTEGER_BYTES.take(opcodes)
        if (are_long := opcodes == _LONG).any():
            nbytes[are_long] = self._mapping[self._advance(are_long)[are_long]]
        if nbytes.min() < 1 or nbytes.max() > 8:
            raise Unfit
        self._advance(nbytes)
        # The eight bytes that end with the number, which are all within the payload.
        values = _at(self._mapping, self.places - 8, "<i8") >> (64 - 8 * nbytes)
        return torch.from_numpy(values & _INTEGER_MASKS.take(opcodes))

    def texts(self) -> NDArray[np.object_]:
        if (self._byte() != _TEXT).any():
            raise Unfit
        starts, memory = self._advance(self._byte()), self._mapping.data
        spans = zip(starts.tolist(), self.places.tolist())
        return np.array([str(memory[start:end], "utf-8", "surrogatepass") for start, end in spans], object)

    def _byte(self) -> Bytes:
        return self._mapping[self._advance(1)]

    def _advance(self, nbytes: int | NDArray[Any]) -> Indices:
        """Step over some bytes, and return where they start."""
        starts, self.places = self.places, self.places + nbytes
        if (self.places > self.ends).any():
            raise Unfit
        return starts


def _at(mapping: Bytes, offsets: Indices, dtype: DTypeLike) -> NDArray[Any]:
    """Copy one item from each offset."""
    return np.ndarray(len(mapping) - np.dtype(dtype).itemsize + 1, dtype, mapping, 0, (1,))[offsets]


def _aligned(mapping: Bytes, offsets: Indices, nbytes: int) -> NDArray[Any]:
    """Like `_at`, for offsets that are multiples of 8. A single number is then copied four times as fast."""
    if nbytes not in (1, 2, 4, 8):
        return _at(mapping, offsets, f"V{nbytes}")
    return np.ndarray(len(mapping) // nbytes, f"u{nbytes}", mapping).take(offsets // nbytes)


def _column(value: Form, items: NDArray[Any]) -> Column:
    data = items.view(np.uint8)
    if value.kind is bool:
        if ((data != _TRUE) & (data != _FALSE)).any():
            raise Unfit
        return torch.from_numpy(data == _TRUE)
    if value.kind is float:
        return torch.from_numpy(data.view(">f8").astype(np.float64))
    return torch.from_numpy(data).view(value.dtype).view(len(items), *value.shape)  # type: ignore[arg-type]


def _values_in(form: Form) -> Iterator[Form]:
    if form.parts is None:
        yield form
    for part in form.parts or ():
        yield from _values_in(part)


def _marked(value: Any, numbers: Iterator[int], mark: int) -> Any:
    """Return a sample with other numbers and text. No two are one object, which a pickle would hold once."""
    kind, items = type(value), items_of(value)
    if items is not None:
        marked = {key: _marked(item, numbers, mark) for key, item in items}
        if issubclass(kind, dict):
            return kind(marked)
        return getattr(kind, "_make", kind)(marked.values())
    if kind in _ARRAYS:
        return value
    if kind in (bool, int, np.bool_):
        return kind(mark)
    if kind is str:
        return f"{next(numbers):0{_NAME_BYTES}}{mark}"
    dtype = np.dtype(kind)
    return kind(np.frombuffer(bytes([2 + next(numbers) % 32 * 2 + mark]) * dtype.itemsize, dtype)[0])


def _address(array: Any) -> int:
    return int(array.ctypes.data if type(array) is np.ndarray else array.data_ptr())
