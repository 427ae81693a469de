"""Which columns of a table hold the paths and the labels: those that the user names, or the evident ones."""

from __future__ import annotations

import difflib
import operator
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Literal, NamedTuple

from onecopy.errors import ArgumentError, UnsupportedError
from onecopy.file_lists.names import bare_word, names_index, names_label, names_path, redacted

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

    def names_in(self, row: Iterable[str]) -> set[str]:
        """Return the names of columns that a row holds, which make it the header."""
        labels = self.labels if isinstance(self.labels, tuple) else (self.labels,)
        names = {column.casefold() for column in (self.path, *labels) if isinstance(column, str)}
        return names and names & {cell.casefold() for cell in row}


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
    """What the first rows of a table show of its columns."""

    title: str  # what a message calls it
    names: Sequence[str]  # all empty without a header
    first_row: Sequence[str]  # empty where a cell has not been looked at
    with_files: Sequence[int]  # the columns whose cells look like the names of files

    def choose(self, wanted: Wanted) -> list[int]:
        """Return the position of the paths and then those of the labels, as far as they are wanted."""
        path = None if wanted.path is None else self._position("path_column", wanted.path)
        labels = self._label_positions(wanted)
        if path is not None and path in (labels or ()):
            raise self.fault(
                f"has its paths in column {path}, which label_column names too.", "Leave it out."
            )
        paths, evident_labels = self._candidates(wanted, path, labels)
        if wanted.role != "labels" and len(paths) != 1:
            raise self.unclear(wanted)
        if labels is None:
            is_bare = wanted.role == "paths" or (wanted.role == "rows" and len(self._data_columns()) < 2)
            if not is_bare and len(evident_labels) != 1:
                raise self.unclear(wanted._replace(path=paths[0]) if wanted.role == "rows" else wanted)
            labels = [] if is_bare else evident_labels
        return labels if wanted.role == "labels" else [*paths, *labels]

    def unclear(self, wanted: Wanted, where: str = "", otherwise: str = "") -> ArgumentError:
        """Return the error that asks for the columns that `wanted` leaves open."""
        lacks = {
            "path": wanted.role != "labels" and wanted.path is None,
            "label": wanted.role != "paths" and wanted.labels is None,
        }
        kinds = [kind for kind in lacks if lacks[kind]]
        several = " A list of columns gives each row several labels, and [] none." if lacks["label"] else ""
        return self.fault(
            f"has several columns{where}, and it is not clear which hold the {'s and the '.join(kinds)}s.",
            f"Pass {' and '.join(f'{kind}_column=' for kind in kinds)}, with a name from the header or a "
            f"position.{several}{otherwise}",
        )

    def fault(self, problem: str, remedy: str) -> ArgumentError:
        """Return an error that shows the columns."""
        shown = [
            " ".join(filter(None, [f"{position}:", name and f"{name!r:.60}", cell and f"({cell!r:.60})"]))
            for position, (name, cell) in enumerate(
                zip(map(redacted, self.names), map(redacted, self.first_row))
            )
        ]
        if len(shown) > _MOST_SHOWN:
            shown[_MOST_SHOWN - 1 : -1] = ["..."]
        return ArgumentError(f"{self.title} {problem} Its columns are {', '.join(shown)}.", remedy=remedy)

    def _label_positions(self, wanted: Wanted) -> list[int] | None:
        if isinstance(wanted.labels, slice):
            if not (positions := list(range(len(self.names))[wanted.labels])):
                raise self.fault(f"has no column in {wanted.labels}.", "Correct label_column.")
            return positions
        if wanted.labels is None:
            return None
        given = wanted.labels if isinstance(wanted.labels, tuple) else [wanted.labels]
        return [self._position("label_column", column) for column in given]

    def _position(self, argument: str, column: Column) -> int:
        if isinstance(column, int):
            if not -len(self.names) <= column < len(self.names):
                raise self.fault(f"has no column {column}.", f"Correct {argument}. Positions count from 0.")
            return column % len(self.names)
        alike = [at for at, name in enumerate(self.names) if name.casefold() == column.casefold()]
        if len(found := [at for at in alike if self.names[at] == column] or alike) == 1:
            return found[0]
        if found or not any(self.names):
            what = "several columns" if found else "no header with a column"
            raise self.fault(f"has {what} named {column!r}.", f"Give {argument} a position.")
        by_word = {bare_word(name): name for name in self.names}
        close = "".join(
            f", such as {by_word[word]!r}"
            for word in difflib.get_close_matches(bare_word(column), by_word, 1)
        )
        raise self.fault(f"has no column {column!r}.", f"Give {argument} one of them{close}.")

    def _data_columns(self) -> list[int]:
        """Return all but the index that pandas writes."""
        return [
            column
            for column, name in enumerate(self.names)
            if not (names_index(name) and any(self.names)) or column in self.with_files
        ]

    def _candidates(
        self, wanted: Wanted, path: int | None, given_labels: list[int] | None
    ) -> tuple[list[int], list[int]]:
        """Return the columns that may hold the paths, and those that may hold the labels."""
        names, columns = self.names, self._data_columns()
        labels = [column for column in columns if names_label(names[column]) and column != path]
        others = [column for column in columns if column not in (*labels, *(given_labels or ()))]
        named = [column for column in others if names_path(names[column])]
        likely = [column for column in others if column in self.with_files]
        exact = [column for column in named if bare_word(names[column]) == "path"]
        paths = [column for column in named if column in likely] or exact or likely or named or others
        if path is not None:
            paths = [path]
        if len(columns) <= 2:
            paths = paths[:1]
            rest = columns[-1:] if wanted.role == "labels" else [c for c in columns if c not in paths]
            labels = labels or rest
        return paths, labels
