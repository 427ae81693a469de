"""What rows have in common, and the batch that `default_collate` would make of their columns."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate

from onecopy.attributes import package_of
from onecopy.samples import items_of
from onecopy.system.torch_internals import default_collate_fn_map

MOST_ROW_BYTES = 16 << 10  # Copying a larger row takes longer than the Python for it.
_MOST_PARTS = 256  # of a container. Each takes its own calls of NumPy, and a longer list is mostly ragged.
_TEXT_BYTES = 100

Column = torch.Tensor | NDArray[np.object_]  # The second holds text.


class Unfit(Exception):
    """Some rows differ in form, or have one that cannot be gathered."""


class Form(NamedTuple):
    """The type of a sample, or of a part of one."""

    kind: Any
    parts: tuple[Form, ...] | None = None  # of a container
    keys: tuple[Any, ...] = ()  # of those
    dtype: torch.dtype | None = None  # of a value in a batch, unless it is text
    shape: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        """About how much a row takes in its columns."""
        if self.parts is not None:
            return max(1, sum(part.nbytes for part in self.parts))
        return _TEXT_BYTES if self.dtype is None else self.dtype.itemsize * math.prod(self.shape)

    def batch(self, columns: Iterator[Column], texts: type = list) -> Any:
        """Put one column in the place of each value."""
        kind = self.kind
        if self.parts is None:
            return texts(next(columns)) if kind is str else next(columns)
        if kind is dict or kind is OrderedDict:
            return kind(zip(self.keys, [part.batch(columns) for part in self.parts]))
        items = [next(columns) if part.dtype else part.batch(columns, tuple) for part in self.parts]
        return items if kind is tuple or kind is list else kind(*items)


class Columns(NamedTuple):
    """Some rows, as one column for each value. Each column has memory of its own."""

    form: Form
    columns: list[Column]

    def batch(self) -> Any:
        return self.form.batch(iter(self.columns))

    def batch_of(self, start: int, count: int) -> Any:
        """Return a copy of some of the rows, so that keeping or saving one batch holds no other."""
        copies: list[Column] = [
            each[start : start + count] if isinstance(each, np.ndarray) else each.narrow_copy(0, start, count)
            for each in self.columns
        ]
        return self.form.batch(iter(copies))


def form_of(value: Any) -> Form:
    """Raise `Unfit` unless collating such values only puts their bytes end to end."""
    kind = type(value)
    for kinds, function in default_collate_fn_map.items():
        if issubclass(kind, kinds) and package_of(function) not in ("torch", "onecopy"):
            raise Unfit
    if kind in (tuple, list, dict, OrderedDict) or _is_named_tuple(kind):
        if len(value) > _MOST_PARTS:
            raise Unfit
        items = dict(items_of(value) or ())
        return Form(kind, tuple(map(form_of, items.values())), tuple(items))
    if kind is str:
        return Form(kind)
    if kind not in (torch.Tensor, np.ndarray, bool, int, float) and not issubclass(
        kind, np.number | np.bool_
    ):
        raise Unfit
    try:
        pair = default_collate([value, value])
        is_fit = pair.is_cpu and not (pair.requires_grad or pair.is_quantized) and pair.is_contiguous()
    except Exception:  # Reading one by one reports it, in its batch's place.
        raise Unfit from None
    if not (is_fit and pair.nbytes) or pair.nbytes != 2 * getattr(value, "nbytes", pair.element_size()):
        raise Unfit
    return Form(kind, dtype=pair.dtype, shape=tuple(pair.shape[1:]))


def _is_named_tuple(kind: type) -> bool:
    """A subclass of one may build or pickle itself in its own way."""
    return tuple in kind.__bases__ and hasattr(kind, "_make")
