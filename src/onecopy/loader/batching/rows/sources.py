"""Taking many rows at once from a cache or from tensors, through the datasets that select and join them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from onecopy.attributes import instance_dict, is_a
from onecopy.datasets.leaf import Indices
from onecopy.datasets.sample_cache import SampleCache
from onecopy.datasets.stage import Stage
from onecopy.datasets.tree import Wrapper, in_parts, is_plain, kind_of
from onecopy.loader.batching.rows.forms import MOST_ROW_BYTES, Column, Columns, Form, Unfit, form_of
from onecopy.loader.batching.rows.indices import as_indices, from_start
from onecopy.loader.batching.rows.layouts import RecordLayout
from onecopy.memory import codec
from onecopy.memory.stores.blob import is_shared
from onecopy.memory.stores.views import Views
from onecopy.results.cached.leaf import CachedSource

_LEAST_PART_ROWS = 8  # Reading from one more cache costs as much as this many rows do one by one.
_LOOKED_UP_SHARE = 32  # Once one in so many of a `Subset`'s indices has been looked up, an array is quicker.

_layouts: WeakKeyDictionary[SampleCache, RecordLayout] = WeakKeyDictionary()  # that has fitted each


class Rows(ABC):
    """A dataset, for one pass."""

    form: Form | None = None  # unless only a read can tell

    @abstractmethod
    def take(self, indices: Indices, views: Views) -> Columns:
        """Return some rows. Raises `Unfit`, or `LookupError` if one is not cached or does not exist."""


class RowTree:
    """The `Rows` of a dataset and of those within it. Raises `Unfit` if any runs code for its samples."""

    def __init__(self, dataset: object) -> None:
        self.arrays: list[ArrayRows] = []
        self._layout: list[RecordLayout | None] = [None]  # of all its caches, once one has fitted
        self._by_id: dict[int, Rows] = {}
        self.root = self._rows(dataset)

    @property
    def row_bytes(self) -> int:
        """The size of a row, or 0 if only a read can tell."""
        form = layout.form if (layout := self._layout[0]) else self.root.form
        return form.nbytes if form else 0

    def _rows(self, dataset: Any) -> Rows:
        if id(dataset) not in self._by_id:
            self._by_id[id(dataset)] = self._new_rows(dataset)
        return self._by_id[id(dataset)]

    def _new_rows(self, dataset: Any) -> Rows:
        kind = kind_of(dataset, plain_only=True)
        if kind is Subset:
            return SubsetRows(dataset.indices, self._rows(dataset.dataset))
        if kind is ConcatDataset:
            return ConcatRows(dataset, {id(part): self._rows(part) for part in dataset.datasets})
        if kind is Wrapper and _does_nothing(dataset._stage()):
            return self._rows(dataset._inner)
        if type(dataset) is CachedSource and dataset._reads_its_cache() and _does_nothing(dataset._stage()):
            self._layout[0] = self._layout[0] or _layouts.get(dataset._machine_cache)
            return RecordRows(dataset._machine_cache, self._layout)
        if kind is not None:
            raise Unfit
        if is_plain(dataset, StackDataset):
            return StackRows(dataset.datasets, self._rows)
        self.arrays.append(ArrayRows(dataset))
        return self.arrays[-1]


def _does_nothing(stage: Stage) -> bool:
    return type(stage) is Stage and all(step is None for step in vars(stage).values())


class RecordRows(Rows):
    def __init__(self, cache: SampleCache, layout: list[RecordLayout | None]) -> None:
        self._cache, self._store, self._layout = cache, cache.store, layout

    def take(self, indices: Indices, views: Views) -> Columns:
        located = mapping, offsets, lengths = self._store.locate(from_start(indices, len(self._store)), views)
        if lengths.min() < 0:
            raise LookupError
        if (layout := self._layout[0]) is not None:
            return layout.read(located)
        if lengths[0] > MOST_ROW_BYTES:
            raise Unfit
        try:
            layout = RecordLayout(codec.decode(mapping[offsets[0] : offsets[0] + lengths[0]].copy()))
        except Exception:  # Reading it as a sample reports what is wrong.
            raise Unfit from None
        columns = layout.read(located)
        self._layout[0] = _layouts[self._cache] = layout
        return columns


class ArrayRows(Rows):
    """A tensor, an array or a `TensorDataset`. It shows each edit of those, until it is frozen."""

    form: Form

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset if _is_tensor_dataset(dataset) else None
        self._given = [dataset] if self._dataset is None else list(dataset.tensors)
        self._tables = list(map(_plain_table, self._given))
        rows = tuple(
            _copy(table[0]) if is_shared(given) else table[0]
            for given, table in zip(self._given, self._tables)
        )
        if not 0 < sum(row.nbytes for row in rows) <= MOST_ROW_BYTES:
            raise Unfit
        self.form = form_of(rows[0] if self._dataset is None else rows)

    @property
    def private_bytes(self) -> int:
        """The size of the tables whose edits a forked worker would not see."""
        return sum(table.nbytes for table in self._given if _is_private(table))

    def freeze(self) -> None:
        """Read from now on what a worker would that is forked now."""
        self._dataset = None
        self._tables = [
            _copy(table) if _is_private(given) else table for given, table in zip(self._given, self._tables)
        ]

    def take(self, indices: Indices, views: Views) -> Columns:
        if self._dataset is not None:
            now = self._dataset.tensors
            if len(now) != len(self._given) or not all(map(is_, now, self._given)):
                raise Unfit
        if isinstance(array := self._tables[0], np.ndarray):
            # `take` would first copy all of an array that is not contiguous.
            is_quick = array.flags.c_contiguous and array.flags.aligned
            rows = array.take(indices, 0) if is_quick else array[indices].copy()
            return Columns(self.form, [torch.from_numpy(rows)])
        chosen = torch.from_numpy(indices)
        try:
            return Columns(self.form, [table.index_select(0, chosen) for table in self._tables])
        except (IndexError, RuntimeError):  # It takes no negative index, and lacks some dtypes.
            return Columns(self.form, [_indexed(table, chosen) for table in self._tables])


def _is_tensor_dataset(dataset: Any) -> bool:
    if not is_a(dataset, TensorDataset) or type(dataset).__getitem__ is not TensorDataset.__getitem__:
        return False
    tensors = instance_dict(dataset).get("tensors")
    is_listed = type(tensors) in (tuple, list) and all(is_a(each, torch.Tensor) for each in tensors)  # type: ignore[union-attr]
    return is_listed and not hasattr(dataset, "__getitems__")


def _plain_table(given: Any) -> Any:
    table = given._plain_() if is_shared(given) and is_a(given, (torch.Tensor, np.ndarray)) else given
    if type(table) is torch.Tensor:
        is_plain_data = codec.is_plain_tensor(table) and not (given.requires_grad or table.is_conj())
    else:
        is_plain_data = type(table) is np.ndarray and table.dtype.kind in "biufc" and table.dtype.isnative
    if not (is_plain_data and table.ndim and len(table)):
        raise Unfit
    return table


def _is_private(table: Any) -> bool:
    return type(table) is np.ndarray or not (is_shared(table) or table.is_shared())


def _copy(table: Any) -> Any:
    return table.clone() if type(table) is torch.Tensor else table.copy()


def _indexed(table: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    try:
        return table[chosen].clone(memory_format=torch.contiguous_format)
    except RuntimeError:
        raise Unfit from None


class SubsetRows(Rows):
    def __init__(self, chosen: Any, inner: Rows) -> None:
        if type(chosen) is torch.Tensor and not chosen.is_cpu:
            raise Unfit
        self.form, self._chosen, self._inner = inner.form, chosen, inner
        self._looked_up = 0

    def take(self, indices: Indices, views: Views) -> Columns:
        chosen = self._chosen
        if type(chosen) in (list, tuple, range, torch.Tensor):
            self._looked_up += len(indices)
            if self._looked_up * _LOOKED_UP_SHARE > len(chosen):
                chosen = self._chosen = as_indices(chosen)
        if isinstance(chosen, np.ndarray):
            inside = as_indices(chosen[indices])
        elif type(chosen) is torch.Tensor:
            inside = as_indices(chosen[torch.from_numpy(indices)])
        else:
            inside = as_indices([chosen[index] for index in indices.tolist()])
        return self._inner.take(inside, views)


class ConcatRows(Rows):
    def __init__(self, whole: ConcatDataset[Any], parts: dict[int, Rows]) -> None:
        forms = [rows.form for rows in parts.values()]
        if forms.count(forms[0]) < len(forms):
            raise Unfit
        self.form, self._whole, self._parts = forms[0], whole, parts

    def take(self, indices: Indices, views: Views) -> Columns:
        parts = list(in_parts(self._whole, from_start(indices, len(self._whole))))
        if self.form is None and len(parts) > max(1, len(indices) // _LEAST_PART_ROWS):
            raise Unfit
        first, *others = [self._parts[id(part)].take(inside, views) for part, inside, _ in parts]
        if not others:
            return first
        if any(each.form != first.form for each in others):
            raise Unfit
        order = np.empty_like(indices)
        order[np.concatenate([positions for _, _, positions in parts])] = np.arange(len(order))
        pieces = zip(first.columns, *(each.columns for each in others))
        return Columns(first.form, [_joined(each, order) for each in pieces])


def _joined(pieces: Sequence[Any], order: Indices) -> Column:
    if isinstance(pieces[0], np.ndarray):
        return np.concatenate(pieces)[order]
    try:
        return torch.cat(tuple(pieces)).index_select(0, torch.from_numpy(order))
    except RuntimeError:  # It lacks some dtypes.
        raise Unfit from None


class StackRows(Rows):
    """Only of tensors and arrays, since `Routes` would check no hit of a cache inside a `StackDataset`."""

    form: Form

    def __init__(self, datasets: Any, rows_of: Any) -> None:
        named = dict(datasets if isinstance(datasets, dict) else enumerate(datasets))
        self._parts: list[Rows] = list(map(rows_of, named.values()))
        forms = tuple(rows.form for rows in self._parts if rows.form is not None)
        if len(forms) < len(named):
            raise Unfit
        self.form = Form(dict if isinstance(datasets, dict) else tuple, forms, tuple(named))

    def take(self, indices: Indices, views: Views) -> Columns:
        return Columns(
            self.form, [each for rows in self._parts for each in rows.take(indices, views).columns]
        )
