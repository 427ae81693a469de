"""What the commands share in writing to a terminal or a pipe."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

if TYPE_CHECKING:
    from onecopy.memory.inventory import CacheEntry

JsonList = Annotated[bool, typer.Option("--json", help="Print a list of objects.")]
JsonObject = Annotated[bool, typer.Option("--json", help="Print the figures as one object.")]

_PIPE_COLUMNS = 120


def make_console(*, pipe_columns: int = _PIPE_COLUMNS) -> Console:
    """Return a console that reads no markup, so that a user's text is shown as it is."""
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else pipe_columns
    return Console(markup=False, emoji=False, highlight=False, width=width)


def make_progress() -> Progress:
    """Return a bar that shows on a terminal only, and leaves nothing behind."""
    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())


def make_table() -> Table:
    return Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def format_fill(entry: "CacheEntry") -> str:
    if entry.cached is None:
        return "-"
    if entry.total is None:
        return f"{entry.cached:,}"
    return f"{entry.cached:,} of {entry.total:,} ({entry.cached * 100 // max(entry.total, 1)}%)"
