"""How much memory a value takes, estimated from a sample, and when that memory is copied.

Nothing here runs the value's own code: no property, `__getitem__`, `__len__` or `__sizeof__` in Python.
"""

import array
import gc
import math
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from onecopy.attributes import frame_types, is_a, library_types
from onecopy.memory.stores.blob import Shared
from onecopy.sharing.backing import Backings
from onecopy.sharing.containers.buffer_pickles import take_apart

SAMPLE_ROWS = 2048
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_ROW_FIELDS = 48  # A container this short is a row, whose fields differ too much to sample.
_LEAST_SAMPLE = 16
_POOLED_REFERENCES = 4  # Fewer may well be another list of the same rows, or the caller's variable.
_PAGE_BYTES = 4096
_GC_HEAD_BYTES = 16
_TENSOR_BYTES = 300  # the C++ objects behind a tensor
_PIXEL_BYTES = {"1": 1, "L": 1, "P": 1, "I;16": 2, "I;16L": 2, "I;16B": 2}  # Pillow gives other modes four.
FLAT = (str, bytes, bytearray, int, float, complex, array.array)
_COMMON = frozenset(FLAT + CONTAINERS)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_RUNNING = (types.FrameType, types.GeneratorType, types.CodeType)
# What these hold is a cache or its bookkeeping, which the user can do nothing about.
_OUR_MODULES = ("onecopy.memory.", "onecopy.identity.", "onecopy.results.memoized.call_cache")


@dataclass
class Footprint:
    rank_bytes: float = 0  # held by each process that builds the value
    fork_bytes: float = 0  # copied by a forked worker that reads all of it
    spawn_bytes: float = 0  # copied by a worker that gets it by pickle

    def add_objects(self, nbytes: float) -> None:
        self.rank_bytes += nbytes
        self.fork_bytes += nbytes
        self.spawn_bytes += nbytes


def is_opaque(value: object) -> bool:
    """Tell whether a value is code, a network, or one of onecopy's own shared containers and stores."""
    others = library_types("torch.nn", "Module") + library_types("onecopy.results.once.once", "Once")
    is_ours = str(getattr(type(value), "__module__", "")).startswith(_OUR_MODULES)
    return is_ours or is_a(value, (*_CODE, *_RUNNING, Shared, *others))


def length(container: object) -> int:
    return int(_base(container, CONTAINERS).__len__(container))


def sample(container: Any, count: int) -> list[Any]:
    """Return rows from all over a container; of a dict, its (key, value) pairs."""
    base, positions = _base(container, CONTAINERS), _positions(length(container), count)
    if base in (list, tuple):
        return [base.__getitem__(container, position) for position in positions]
    rows: Iterator[Any] = iter(dict.items(container)) if base is dict else base.__iter__(container)
    steps = (position - before - 1 for before, position in zip([-1, *positions], positions))
    return [row for step in steps for row in islice(rows, step, step + 1)]


class Scale:
    """Weighs values one after another. What two of them have in common counts for the first."""

    def __init__(self, weighed: Iterable[object] = ()) -> None:
        self._seen = {id(value): value for value in weighed}  # Held, so that their ids stay theirs.
        self._buffers: set[int] = set()
        self._backings = Backings()
        self._tensors = library_types("torch", "Tensor")
        self._images = library_types("PIL.Image", "Image")
        self._arrow = library_types("pyarrow", "Array", "ChunkedArray", "Table", "RecordBatch", "Buffer")
        self._polars = library_types("polars", "DataFrame", "Series")
        # The shared forms of these may still hold private parts.
        self._tables = (np.ndarray, *self._tensors, *frame_types())

    def first_sight(self, value: object) -> bool:
        if id(value) in self._seen:
            return False
        self._seen[id(value)] = value
        return True

    def weigh(self, value: object, rows: int = SAMPLE_ROWS) -> Footprint:
        total = Footprint()
        # Each value stands for `weight` values like it, and may look at `quota` of its own rows.
        stack: list[tuple[Any, float, int]] = [(value, 1.0, rows)]
        while stack:
            item, weight, quota = stack.pop()
            if id(item) in self._seen or self._skips(item):
                continue
            references = sys.getrefcount(item) - 2
            self._seen[id(item)] = item
            if weight > 1 and references >= _POOLED_REFERENCES:
                # A label that many rows point to is likely to be in any sample, so it stands for fewer.
                weight = 1 / (1 - (1 - 1 / weight) ** references)
            try:
                parts, share = self._visit(item, weight, quota, total)
            except Exception:
                continue  # Changed by another thread, closed, or a tensor with no plain storage.
            quota = max(quota // max(len(parts), 1), _LEAST_SAMPLE) if len(parts) > _ROW_FIELDS else quota
            stack.extend((part, weight / share, quota) for part in parts)
            del parts  # Our references would pass for those of other rows.
        return total

    def _skips(self, item: object) -> bool:
        return type(item) not in _COMMON and is_opaque(item) and not is_a(item, self._tables)

    def _visit(self, item: Any, weight: float, quota: int, total: Footprint) -> tuple[list[Any], float]:
        """Add an object's own bytes. Return some of what it refers to, and what share of it that is."""
        if is_a(item, FLAT):
            size = _rounded(_base(item, FLAT).__sizeof__(item))
            total.rank_bytes += weight * size
            total.spawn_bytes += weight * size
            total.fork_bytes += weight * min(size, _PAGE_BYTES)  # the page with the reference count
            return [], 1
        # An empty subclass, such as SciPy's dictionary of keys, may have its data in attributes.
        if type(item) in CONTAINERS or (is_a(item, CONTAINERS) and length(item)):
            size, count = _base(item, CONTAINERS).__sizeof__(item), length(item)
            total.add_objects(weight * _rounded(size + _GC_HEAD_BYTES))
            rows = sample(item, count if count <= _ROW_FIELDS else quota)
            share = len(rows) / count if rows else 1
            return list(chain.from_iterable(rows)) if is_a(item, dict) else rows, share
        total.add_objects(weight * _rounded(type(item).__basicsize__ + _GC_HEAD_BYTES))
        if is_a(item, np.ndarray):
            return self._visit_array(item, weight, quota, total)
        if is_a(item, self._tensors):
            total.add_objects(weight * _TENSOR_BYTES)
            if parts := _sparse_parts(item):
                return parts, 1
            # Only the rank pays, since sending a tensor moves it to shared memory.
            total.rank_bytes += self._storage_bytes(item, weight)
        elif is_a(item, self._arrow):
            held = sum(self._claim(part.ctypes.data, part.nbytes) for part in take_apart(item).buffers)
            nbytes = _kept_alive(held, item.nbytes, math.inf, weight) if weight > 1 else held
            total.rank_bytes += nbytes
            total.spawn_bytes += nbytes
        elif is_a(item, self._polars):
            total.rank_bytes += weight * item.estimated_size()
            total.spawn_bytes += weight * item.estimated_size()
        elif is_a(item, self._images):
            fields = vars(item)
            pixel_bytes = _PIXEL_BYTES.get(fields.get("_mode"), 4)
            nbytes = fields["_size"][0] * fields["_size"][1] * pixel_bytes
            total.rank_bytes += weight * nbytes * (fields.get("_im", fields.get("im")) is not None)
            total.spawn_bytes += weight * nbytes
        else:
            if type(sizeof := type(item).__sizeof__) is types.MethodDescriptorType:  # in C, as BytesIO's is
                held = max(sizeof(item) - type(item).__basicsize__, 0)
                total.rank_bytes += weight * held
                total.spawn_bytes += weight * held
            parts = gc.get_referents(item)
            # Since Python 3.11, attributes lie in a block that no size includes.
            if type(item).__dictoffset__ and sys.version_info >= (3, 11):
                total.add_objects(weight * _rounded(8 * len(parts) + 24))
            return parts, 1
        return [], 1

    def _visit_array(self, item: Any, weight: float, quota: int, total: Footprint) -> tuple[list[Any], float]:
        view = whole = np.ndarray.view(item, np.ndarray)
        while is_a(whole.base, np.ndarray):
            whole = whole.base  # type: ignore[assignment]
        address = view.__array_interface__["data"][0]
        if self._backings.at(address) == "onecopy":
            return [], 1
        held = self._claim(whole.__array_interface__["data"][0], whole.nbytes)
        views = 1 if whole is item else sys.getrefcount(whole) - 3  # less `whole`, `view` and the argument
        total.rank_bytes += _kept_alive(held, view.nbytes, views, weight)
        # Pickle copies an array even where it is a view of shared memory, or of a mapped file.
        total.spawn_bytes += weight * view.nbytes
        fields = [view[name] for name in view.dtype.names] if view.dtype.names else [view]
        columns = [field for field in fields if field.dtype == object]
        rows = [column.flat[position] for column in columns for position in _positions(column.size, quota)]
        return rows, len(rows) / sum(column.size for column in columns) if rows else 1

    def _storage_bytes(self, tensor: Any, weight: float) -> float:
        import torch

        from onecopy.system.torch_internals import storage_users

        storage = torch.Tensor.untyped_storage(tensor)
        if storage.device.type != "cpu":
            return 0
        held = self._claim(storage.data_ptr(), storage.nbytes())
        views = storage_users(storage) - 2  # less `storage` and the views' base
        return _kept_alive(
            held, torch.Tensor.numel(tensor) * torch.Tensor.element_size(tensor), views, weight
        )

    def _claim(self, address: int, nbytes: int) -> int:
        """Return a buffer's size, unless it has been counted, or is a mapping that all processes share."""
        if address in self._buffers or self._backings.at(address) != "heap":
            return 0
        self._buffers.add(address)
        return nbytes


def _kept_alive(buffer_bytes: int, view_bytes: int, views: float, weight: float) -> float:
    """Return what `weight` views keep alive, where one of them is among `views` of a buffer of that size.

    A view holds its whole buffer, but the rows that were not sampled may well lie in the same one.
    """
    rows_per_buffer = max(min(views, buffer_bytes / max(view_bytes, 1)), 1)
    return buffer_bytes * max(weight / rows_per_buffer, 1)


def _sparse_parts(tensor: Any) -> list[Any]:
    """Return the dense tensors in which a sparse one holds its data."""
    if (layout := str(tensor.layout)) == "torch.sparse_coo":
        return [tensor._indices(), tensor._values()]
    if layout in ("torch.sparse_csr", "torch.sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in ("torch.sparse_csc", "torch.sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def _positions(size: int, count: int) -> list[int]:
    """Pick one position in each of `count` equal stretches, the same ones every time."""
    if size <= count:
        return list(range(size))
    draw = random.Random(size).randrange
    return [draw(size * part // count, size * (part + 1) // count) for part in range(count)]


def _base(value: object, kinds: tuple[type, ...]) -> Any:
    return type(value) if type(value) in kinds else next(kind for kind in kinds if is_a(value, kind))


def _rounded(nbytes: int) -> int:
    return -(-nbytes // 16) * 16  # as the allocator does
