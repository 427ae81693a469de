"""Gathering the rows of one pass, for as long as they fit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onecopy.loader.batching.rows.forms import Columns, Unfit
from onecopy.loader.batching.rows.indices import as_indices
from onecopy.loader.batching.rows.sources import RowTree
from onecopy.loader.batching.task import BatchTask
from onecopy.memory.stores.views import Dropped, Views

_MOST_BYTES = 1 << 20  # that are taken for several batches at once, so that they stay in the core's cache
_ROWS_TRIED = 8
_TRIES = 8  # Rows that have not fitted this often in a row are left alone for the pass.


class Gatherer:
    """Takes the rows of one or more batches. Any thread may use it."""

    def __init__(self, dataset: object) -> None:
        try:
            tree = RowTree(dataset)
        except (Unfit, RecursionError):
            tree = None
        self._root = tree.root if tree else None
        self._arrays = tree.arrays if tree else []
        self._tries = _TRIES if tree else 0
        self._row_bytes = tree.row_bytes if tree else 0  # 0 unless the last rows were gathered
        self.is_plain = bool(self._arrays)  # whether the rows lie in tensors and arrays, and not in caches
        self.is_live = self.is_plain  # whether an edit of those has to show in the next batch

    @property
    def may_serve(self) -> bool:
        return self._tries > 0

    @property
    def private_bytes(self) -> int:
        """How much `freeze` would copy."""
        return sum(rows.private_bytes for rows in self._arrays)

    def freeze(self) -> None:
        """Keep later edits of the tensors and arrays out of this pass, as forking its workers would."""
        for rows in self._arrays:
            rows.freeze()
        self.is_live = False

    def has_enough(self, most_rows: int, rows: int) -> bool:
        """Tell whether so many rows are to be taken without waiting for another batch's."""
        return self.is_live or rows >= most_rows or not 0 < rows * self._row_bytes < _MOST_BYTES

    def is_large(self, rows: int) -> bool:
        return rows * self._row_bytes >= _MOST_BYTES

    def seems_to_serve(self, length: int) -> bool:
        """Try a few of the dataset's rows."""
        if not (self.may_serve and length):
            return False
        chosen = np.linspace(0, length - 1, _ROWS_TRIED).astype(np.int64)
        return self.take([BatchTask(chosen.repeat(_ROWS_TRIED).tolist(), 0)], Views()) is not None

    def take(self, tasks: Sequence[BatchTask], views: Views) -> Columns | None:
        """Return the rows of some tasks, or None if they must be read one by one."""
        if self._root is None or self._tries <= 0 or not tasks[-1].indices:
            return None
        try:
            arrays = [as_indices(task.indices) for task in tasks]
            indices = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
            take = self._root.take
            taken = take(indices, views) if self.is_plain else views.run(take, indices, views)
        except (Unfit, LookupError, Dropped) as error:
            self._tries -= type(error) is Unfit
            self._row_bytes = 0
            return None
        self._tries = _TRIES
        self._row_bytes = self._row_bytes or taken.form.nbytes
        return taken
