"""Which columns of a table hold the paths and the labels: those that the user names, or the evident ones."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.storage.file_lists.names import (
    bare_word,
    holds_files,
    is_number,
    names_index,
    names_label,
    names_path,
    redacted,
)

Column = str | int
LabelColumns = Column | Iterable[Column] | slice

_MOST_SHOWN = 12
_MOST_LABELS = 100_000


class Wanted(NamedTuple):
    """What one file is read for. A column that the user has not named is None."""

    role: Literal["paths", "labels", "rows"]  # "rows" is both paths and labels.
    path: Column | None = None
    labels: Column | tuple[Column, ...] | slice | None = None

    @classmethod
    def of(cls, path_column: Column | None, label_column: LabelColumns | None) -> Wanted:
        """Check a user's arguments."""
        path = None if path_column is None else _column("path_column", path_column)
        if isinstance(label_column, slice):
            ends = label_column.start, label_column.stop, label_column.step
            if label_column.step == 0 or not all(end is None or type(end) is int for end in ends):
                raise ArgumentError(f"label_column is {label_column}.", remedy="A slice takes positions.")
        if label_column is None or isinstance(label_column, slice):
            return cls("rows", path, label_column)
        if isinstance(label_column, str | bytes | set) or not isinstance(label_column, Iterable):
            return cls("rows", path, _column("label_column", label_column))
        several = islice(label_column, _MOST_LABELS)  # No table is wider, so the rest cannot matter.
        return cls("rows", path, tuple(_column("label_column", each) for each in several))

    @property
    def is_named(self) -> bool:
        return self.path is not None or self.labels is not None

    @property
    def has_several_labels(self) -> bool:
        return isinstance(self.labels, tuple | slice)

    def is_named_in(self, row: Iterable[str]) -> bool:
        """Tell whether a row holds the name of a wanted column, which makes it the header."""
        labels = self.labels if isinstance(self.labels, tuple) else (self.labels,)
        names = {column.casefold() for column in (self.path, *labels) if isinstance(column, str)}
        return not names.isdisjoint(map(str.casefold, row))


def _column(argument: str, value: object) -> Column:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        several = ", or a list of them" if argument == "label_column" else ""
        raise UnsupportedError(
            f"{argument} holds {value!r:.80}.",
            remedy=f"Pass a column's name or its position from 0{several}.",
        )
    return operator.index(value)


class ColumnSample(NamedTuple):
    """The first rows of a table, from which the columns of every format, frames included, are chosen."""

    title: str  # what a message calls it
    names: Sequence[str]  # all empty without a header
    cells: Sequence[Sequence[str]]  # by column
    ignored: Collection[int] = ()  # columns that are taken only if the user names them

    def choose(self, wanted: Wanted) -> list[int]:
        """Return the position of the paths and then those of the labels, as far as they are wanted."""
        paths = None if wanted.path is None else [self._position("path_column", wanted.path)]
        labels = [] if wanted.role == "paths" else self._label_positions(wanted)
        if paths and paths[0] in (labels or ()):
            problem = f"has its paths in column {paths[0]}, which label_column names too."
            raise self._fault(problem, "Leave it out.")
        if paths is None:
            paths = [] if wanted.role == "labels" else [self._default_path(wanted, labels or [])]
        return paths + (self._default_labels(paths) if labels is None else labels)

    def _default_path(self, wanted: Wanted, labels: list[int]) -> int:
        names, columns = self.names, self._data_columns()
        others = [column for column in columns if column not in labels and not names_label(names[column])]
        named = [column for column in others if names_path(names[column])]
        exact = [column for column in named if bare_word(names[column]) == "path"]
        likely = [column for column in others if holds_files(self.cells[column])]
        paths = [column for column in named if column in likely] or exact or likely or named or others
        # With nothing to name it, a column before the paths may hold ids, labels, or the paths' first word.
        is_displaced = not any(names) and wanted.labels is None and paths[:1] != columns[:1]
        if not any(names) and wanted.labels is not None and not any(map(holds_files, self.cells)):
            paths = [column for column in others if not all(map(is_number, self.cells[column]))] or others
        if not paths or is_displaced or (len(paths) > 1 and len(columns) > 2):
            lacks_labels = wanted.role == "rows" and wanted.labels is None
            raise self._unclear(["path", "label"] if lacks_labels else ["path"])
        return paths[0]

    def _default_labels(self, paths: list[int]) -> list[int]:
        columns = self._data_columns()
        others = [column for column in columns if column not in paths]
        labels = [column for column in others if names_label(self.names[column])]
        # A file of labels may begin with names or ids. Without a header, only the names of files show that.
        is_evident = paths or len(others) < 2 or any(self.names) or holds_files(self.cells[columns[0]])
        if len(paths + others) <= 2 and is_evident and not labels:
            return others[-1:]
        if len(labels) != 1:
            raise self._unclear(["label"])
        return labels

    def _data_columns(self) -> list[int]:
        """Leave out the index that pandas writes, unless that holds the paths."""
        indexes = [column for column, name in enumerate(self.names) if names_index(name) and any(self.names)]
        left_out = {*self.ignored, *(column for column in indexes if not holds_files(self.cells[column]))}
        return [column for column in range(len(self.names)) if column not in left_out]

    def _unclear(self, kinds: list[str]) -> ArgumentError:
        several = " A list of columns gives each row several labels, and [] none." if "label" in kinds else ""
        return self._fault(
            f"has several columns, and it is not clear which hold the {'s and the '.join(kinds)}s.",
            f"Pass {' and '.join(f'{kind}_column=' for kind in kinds)}, with a name from the header or a "
            f"position.{several} If one cell was taken for several, quote it.",
        )

    def _fault(self, problem: str, remedy: str) -> ArgumentError:
        """Return an error that shows the columns."""
        first_row = [redacted("".join(cells[:1])) for cells in self.cells]
        shown = [
            " ".join(filter(None, [f"{position}:", name and f"{name!r:.60}", cell and f"({cell!r:.60})"]))
            for position, (name, cell) in enumerate(zip(map(redacted, self.names), first_row))
        ]
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN - 1 : -1] = ["..."]
        return ArgumentError(f"{self.title} {problem} Its columns are {', '.join(shown)}.", remedy=remedy)

    def _label_positions(self, wanted: Wanted) -> list[int] | None:
        if isinstance(wanted.labels, slice):
            if not (positions := list(range(len(self.names))[wanted.labels])):
                raise self._fault(f"has no column in {wanted.labels}.", "Correct label_column.")
            return positions
        if wanted.labels is None:
            return None
        given = wanted.labels if isinstance(wanted.labels, tuple) else [wanted.labels]
        return [self._position("label_column", column) for column in given]

    def _position(self, argument: str, column: Column) -> int:
        if isinstance(column, int):
            if not -len(self.names) <= column < len(self.names):
                raise self._fault(f"has no column {column}.", f"Correct {argument}. Positions count from 0.")
            return column % len(self.names)
        alike = [at for at, name in enumerate(self.names) if name.casefold() == column.casefold()]
        if len(found := [at for at in alike if self.names[at] == column] or alike) == 1:
            return found[0]
        if found or not any(self.names):
            what = "several columns" if found else "no header with a column"
            raise self._fault(f"has {what} named {column!r}.", f"Give {argument} a position.")
        by_word = {bare_word(name): name for name in self.names}
        close = "".join(
            f", such as {by_word[word]!r}"
            for word in difflib.get_close_matches(bare_word(column), by_word, 1)
        )
        raise self._fault(f"has no column {column!r}.", f"Give {argument} one of them{close}.")
