"""A sampler's or a `Subset`'s indices as an array."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import torch

from onecopy.datasets.leaf import Indices
from onecopy.loader.batching.rows.forms import Unfit

_INTEGERS = frozenset({int, np.int64, np.int32, np.int16, np.uint32, np.uint16})
_TENSOR_DTYPES = torch.int64, torch.int32


def as_indices(given: Any) -> Indices:
    """Raise `Unfit` unless each picks one row. A tensor takes neither `True` nor `tensor([1])` for 1."""
    if type(given) is memoryview:  # of a task
        return np.frombuffer(given, np.int64)
    if type(given) is range:
        return np.arange(given.start, given.stop, given.step)
    if type(given) is torch.Tensor:
        if given.dtype not in _TENSOR_DTYPES:
            raise Unfit
        given = given.clone().numpy()  # A tensor that NumPy has viewed cannot be resized any more.
    if isinstance(given, np.ndarray):
        if given.ndim != 1 or given.dtype.type not in _INTEGERS:
            raise Unfit
        return np.asarray(given, np.int64)
    if not (_INTEGERS.issuperset(map(type, given)) or all(map(_is_integer_tensor, given))):
        raise Unfit
    indices = np.empty(len(given), np.int64)
    try:
        struct.pack_into(f"{len(given)}q", indices, 0, *given)  # type: ignore[arg-type]  # Twice NumPy's speed.
    except struct.error:
        raise IndexError from None
    return indices


def from_start(indices: Indices, length: int) -> Indices:
    """Count negative indices from the end. Raises `IndexError` if any is out of range."""
    if indices.view(np.uint64).max() >= length:  # A negative number looks huge.
        indices = np.where(indices < 0, indices + length, indices)
        if indices.view(np.uint64).max() >= length:
            raise IndexError
    return indices


def _is_integer_tensor(index: object) -> bool:
    return type(index) is torch.Tensor and not index.ndim and index.dtype in _TENSOR_DTYPES
