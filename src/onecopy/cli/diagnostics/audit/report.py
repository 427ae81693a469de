"""What an audit found, for a terminal and for a notebook."""

import shutil
import textwrap
from dataclasses import dataclass
from html import escape

from onecopy.memory.sizes import format_size
from onecopy.stored_names import pickled_by_stored_name
from onecopy.text import printable

_TITLES = ("Attribute", "Holds", "Per rank", "Per forked worker", "Per spawned worker")
_TEXT_COLUMNS = 2


@pickled_by_stored_name
@dataclass(frozen=True)
class Finding:
    """One attribute that ranks or workers will copy.

    Attributes:
        attribute: Its path from the dataset, such as `datasets[0].samples`.
        description: What it holds, in words.
        rank_bytes: What each rank that builds the dataset holds.
        fork_bytes: What each forked worker copies, once it has read every row.
        spawn_bytes: What each worker copies under spawn or forkserver.
        fix: The line of Python that keeps one copy.
    """

    attribute: str
    description: str
    rank_bytes: int
    fork_bytes: int
    spawn_bytes: int
    fix: str

    @property
    def nbytes(self) -> int:
        """The size of one copy."""
        return self.rank_bytes or self.spawn_bytes


@pickled_by_stored_name
@dataclass(frozen=True, repr=False)
class Report:
    """What `audit` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        dataset: The name of the dataset's class.
        findings: Everything of 1 MiB or more, largest first.
    """

    dataset: str
    findings: list[Finding]

    def __repr__(self) -> str:
        width = max(shutil.get_terminal_size((110, 24)).columns, 20)
        lines = textwrap.wrap(self._headline(), width)
        if self.findings:
            lines += ["", *_lay_out(self._rows(), width), "", "To keep one copy:"]
            lines += [f"  {fix}" for fix in self._fixes()]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p>{escape(self._headline())}</p>"]
        if self.findings:
            rows = [_html_row("th", _TITLES), *(_html_row("td", row) for row in self._rows())]
            fixes = escape("\n".join(self._fixes()))
            parts += ["<table>", *rows, "</table>", f"<p>To keep one copy:</p><pre>{fixes}</pre>"]
        return "\n".join(parts)

    def _headline(self) -> str:
        if not self.findings:
            return f"{printable(self.dataset)}: nothing large is copied per rank or per worker."
        rank, fork, spawn = (format_size(sum(sizes)) for sizes in zip(*map(_sizes, self.findings)))
        return (
            f"{printable(self.dataset)}: each rank holds {rank}, and each worker copies up to {fork} "
            f"under fork, or {spawn} under spawn."
        )

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (printable(finding.attribute), printable(finding.description), *map(_cell, _sizes(finding)))
            for finding in self.findings
        ]

    def _fixes(self) -> list[str]:
        return list(dict.fromkeys(printable(finding.fix) for finding in self.findings))


def _sizes(finding: Finding) -> tuple[int, int, int]:
    return finding.rank_bytes, finding.fork_bytes, finding.spawn_bytes


def _cell(nbytes: int) -> str:
    return format_size(nbytes) if nbytes else "-"


def _lay_out(rows: list[tuple[str, ...]], width: int) -> list[str]:
    widths = [max(map(len, column)) for column in zip(_TITLES, *rows)]
    if sum(widths) + 2 * (len(widths) - 1) <= width:
        aligned = [f"{'<' if column < _TEXT_COLUMNS else '>'}{size}" for column, size in enumerate(widths)]
        return ["  ".join(map(format, row, aligned)) for row in (_TITLES, *rows)]
    lines = []
    for attribute, description, *sizes in rows:
        lines += textwrap.wrap(f"{attribute}: {description}", width)
        costs = [
            f"{size} {title.lower()}" for title, size in zip(_TITLES[_TEXT_COLUMNS:], sizes) if size != "-"
        ]
        lines += textwrap.wrap(", ".join(costs), width, initial_indent="  ", subsequent_indent="  ")
    return lines


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    sides = ["left"] * _TEXT_COLUMNS + ["right"] * (len(cells) - _TEXT_COLUMNS)
    tags = (f'<{tag} style="text-align: {side}">{escape(cell)}</{tag}>' for side, cell in zip(sides, cells))
    return f"<tr>{''.join(tags)}</tr>"
