"""The kinds of value that can move to shared memory, and which of them are worth it."""

from __future__ import annotations

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from onecopy.attributes import frame_types, is_a
from onecopy.memory.codec import is_image, is_plain_tensor
from onecopy.memory.stores.blob import Shared, is_shared
from onecopy.sharing.containers.aliases import cells_of
from onecopy.sharing.containers.buffer_pickles import Pickled, is_buffered, take_apart
from onecopy.sharing.containers.key_hashes import is_key_type
from onecopy.sharing.containers.shared_array import SharedArray, compact
from onecopy.sharing.containers.shared_dict import SharedDefaults, SharedDict
from onecopy.sharing.containers.shared_list import SharedList
from onecopy.sharing.containers.shared_objects import SharedObjects

LARGE_ITEMS = 512
_LARGE_BYTES = 16 << 10
_HEAVY_BYTES = 1 << 20
_ROW_BYTES = 100  # A guess, good enough to rank parts by size.
_KINDS: dict[type, str] = {
    **dict.fromkeys((list, tuple, SharedList), "list"),
    **dict.fromkeys((dict, defaultdict, OrderedDict, SharedDict, SharedDefaults), "dict"),
    **dict.fromkeys((np.ndarray, np.memmap, SharedArray, SharedObjects), "array"),
}


def kind_of(value: Any) -> str | None:
    """Name the kind of part that a value can be. A subclass is none, since it would lose its methods."""
    kind = _KINDS.get(type(value))
    if kind == "array" and value.dtype.hasobject:
        return "objects" if value.ndim and not value.dtype.names else None
    if kind:
        return kind
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        movable = type(value) is torch.Tensor and is_plain_tensor(value) and not value.requires_grad
        return "tensor" if movable or is_shared(value) else None
    if is_a(value, frames := frame_types()):
        return "frame" if type(value) in frames or is_a(value, Shared) else None
    return "buffers" if is_buffered(value) else None


def pickled_form(value: Any, kind: str) -> Pickled:
    """Take apart a frame, or a value of the kind "buffers"."""
    if kind == "frame":
        from onecopy.sharing.containers.shared_frame import take_frame_apart

        return take_frame_apart(value)
    with suppress(Exception):
        return take_apart(value)
    return Pickled(b"", [])  # It lies on a GPU, say. With no buffers, it stays as it is.


def stored_form(value: Any, kind: str) -> tuple[Any, ...]:
    """Return the elements that are stored for an array or tensor, then how it lies in them."""
    if kind == "array":
        return compact(value)
    from onecopy.sharing.containers import shared_tensor

    return shared_tensor.compact(value)


def is_settled(value: Any) -> bool:
    """Tell a value that lies in shared memory, and has no edited rows in private."""
    return is_shared(value) and not (hasattr(type(value), "_edits_") and value._edits_())


def estimate_bytes(value: Any, kind: str) -> int:
    if kind in ("array", "tensor"):
        return int(stored_form(value, kind)[0].nbytes)
    return len(value) * _ROW_BYTES if isinstance(value, Collection) else sys.maxsize


def is_large(value: Any, kind: str) -> bool:
    """Tell whether a value inside an object is worth moving."""
    if kind in ("array", "tensor"):
        return bool(value.nbytes >= _LARGE_BYTES)
    if kind == "buffers":
        return sum(buffer.nbytes for buffer in pickled_form(value, kind).buffers) >= _LARGE_BYTES
    if len(value) < LARGE_ITEMS and not _is_heavy(value, kind):
        return False
    if kind == "dict" and not all(map(is_key_type, set(map(type, value)))):
        return False
    # Not a long list of datasets, as in a ConcatDataset: every read would rebuild a whole one.
    # Nor one of callables, which may be bound to the object.
    if kind not in ("list", "dict"):
        return True
    first = next(iter(rows_of(value, kind)))
    return not (
        is_dataset(first) or holds_buffers(first) or (callable(first) and not isinstance(first, type))
    )


def holds_buffers(row: Any) -> bool:
    """Tell a row with a large Arrow table or the like. As a row it would be copied at each read."""
    return any(kind_of(item) == "buffers" and is_large(item, "buffers") for item in cells_of(row))


def _is_heavy(value: Any, kind: str) -> bool:
    if kind == "frame":
        return bool(np.sum(value.memory_usage(deep=True)) >= _HEAVY_BYTES)
    return _has_heavy_rows(value.flat if kind == "objects" else rows_of(value, kind))


def holds_overlapping_views(value: Any, kind: str) -> bool:
    """Tell a list such as `[x[i : i + 512] for i in ...]`, whose rows far outweigh the memory under them."""
    if type(value) not in (list, tuple, dict) or len(value) < 2:
        return False
    rows = rows_of(value, kind)
    first, last = (dict(_arrays_in(next(ends))) for ends in (iter(rows), reversed(rows)))  # type: ignore[call-overload]
    return any(len(value) * first[base] > 2 * base[1] + _HEAVY_BYTES for base in first.keys() & last.keys())


def _arrays_in(row: Any) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield the address and size of the memory under each view in a row, with the view's own size."""
    for item in cells_of(row):
        if type(item) is np.ndarray and item.base is not None:
            base: Any = item
            while hasattr(base.base, "base") and hasattr(base.base, "__array_interface__"):
                base = base.base
            if isinstance(base, np.ndarray):
                yield (base.ctypes.data, base.nbytes), item.nbytes
        elif kind_of(item) == "tensor" and (storage := item.untyped_storage()).nbytes() > item.nbytes:
            yield (storage.data_ptr(), storage.nbytes()), item.nbytes


def _has_heavy_rows(rows: Iterable[Any]) -> bool:
    """Tell whether a few rows are much together, although none would be shared by itself."""
    nbytes = 0
    for row in rows:
        if type(row) in (str, bytes):
            nbytes += len(row)
        elif type(row) in (list, tuple, dict) and len(row) < LARGE_ITEMS:
            nbytes += len(row) * _ROW_BYTES
        elif is_image(row):
            nbytes += row.width * row.height * len(row.getbands())
        elif kind_of(row) in ("array", "tensor") and row.nbytes < _LARGE_BYTES:
            nbytes += row.nbytes
        else:
            return False
    return nbytes >= _HEAVY_BYTES


def is_dataset(row: object) -> bool:
    is_value = kind_of(row) or isinstance(row, tuple | list | dict | str)
    return is_shared(row) or (not is_value and hasattr(row, "__dict__") and hasattr(row, "__getitem__"))


def rows_of(value: Any, kind: str) -> Iterable[Any]:
    rows: Iterable[Any] = value.values() if kind == "dict" else value
    return rows
