"""One reading, laid out for the room that the terminal has."""

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from onecopy.cli.diagnostics.top.advice import advise
from onecopy.cli.diagnostics.top.readings import Reading, Row
from onecopy.cli.output import format_fill, make_table
from onecopy.memory.inventory import CacheEntry
from onecopy.memory.sizes import format_size
from onecopy.text import printable

_MOST_CACHES_ON_SCREEN = 6
_DEEPEST_INDENT = 8
_LEAST_COMMAND_COLUMNS = 10
_ORDER_OF_DROPPING = ("Proportional", "Shared", "Growth/min", "Process")


def render(reading: Reading, console: Console, *, fit_height: bool = False) -> Group:
    most_caches = _MOST_CACHES_ON_SCREEN if fit_height else len(reading.caches)
    summary: list[RenderableType] = ["", _total(reading), *map(_cache, reading.caches[:most_caches])]
    if rest := reading.caches[most_caches:]:
        summary.append(f"and {len(rest)} more, {format_size(sum(cache.nbytes for cache in rest))} together")
    for note in advise(reading):
        summary += ["", Text(note, "yellow")]
    rows = reading.rows
    # The total and the advice matter most, so it is the list of processes that gives way.
    room = console.height - len(console.render_lines(Group(*summary))) - 1 if fit_height else len(rows)
    if len(rows) > max(room, 2):
        rows = _most_telling(rows, max(room - 1, 1))
        summary.insert(0, Text(f"and {len(reading.rows) - len(rows)} more processes", "dim"))
    return Group(_tree(rows, console.width), *summary)


def _most_telling(rows: list[Row], count: int) -> list[Row]:
    ranked = sorted(rows, key=lambda row: (row.process.depth, -row.usage.private_bytes))
    shown = {row.process.pid for row in ranked[:count]}
    return [row for row in rows if row.process.pid in shown]


def _tree(rows: list[Row], width: int) -> Table:
    columns = {
        "PID": [str(row.process.pid) for row in rows],
        "Process": [branch + _role(row) for branch, row in zip(_branches(rows), rows)],
        "Private": [format_size(row.usage.private_bytes) for row in rows],
        "Shared": [format_size(row.usage.shared_bytes) for row in rows],
        "Proportional": [format_size(row.usage.proportional_bytes) for row in rows],
        "Growth/min": [_signed(row.growth_bytes_per_minute) for row in rows],
    }

    def spare_columns() -> int:
        return width - sum(max(map(len, [title, *cells])) + 2 for title, cells in columns.items())

    for title in _ORDER_OF_DROPPING:
        if spare_columns() < -2:
            del columns[title]
    table = make_table()
    for title in columns:
        table.add_column(title, justify="left" if title == "Process" else "right", no_wrap=True)
    if (spare := spare_columns()) >= _LEAST_COMMAND_COLUMNS:
        table.add_column("Command", no_wrap=True, max_width=spare, style="dim")
        columns["Command"] = [printable(row.process.command[:width]) for row in rows]
    for cells in zip(*columns.values()):
        table.add_row(*map(Text, cells))
    return table


def _branches(rows: list[Row]) -> list[str]:
    """Draw from the bottom up, since a line goes on only where a sibling follows."""
    branches, continuing = [], set[int]()
    for row in reversed(rows):
        depth = min(row.process.depth, _DEEPEST_INDENT)
        stems = "".join("│ " if level in continuing else "  " for level in range(1, depth))
        branches.append(stems + ("├ " if depth in continuing else "└ ") if depth else "")
        continuing = {level for level in continuing if level < depth} | {depth}
    return branches[::-1]


def _role(row: Row) -> str:
    process = row.process
    if process.role == "rank" and process.rank is not None:
        return f"rank {printable(process.rank[:6])}"
    return process.role


def _total(reading: Reading) -> Text:
    machine = f"the machine's {format_size(reading.machine_bytes)}"
    if reading.limit_bytes is None:
        limit = f"{machine} (no cgroup limit)"
    elif reading.limit_bytes > reading.machine_bytes:
        limit = f"{machine} (the cgroup's limit is {format_size(reading.limit_bytes)})"
    else:
        limit = f"the cgroup's limit of {format_size(reading.limit_bytes)}"
    growth = reading.growth_bytes_per_minute
    trend = "" if growth is None else f", {_signed(growth)} a minute"
    return Text.assemble((f"True total {format_size(reading.total_bytes)}", "bold"), f" of {limit}{trend}")


def _cache(cache: CacheEntry) -> Text:
    size = f"{format_size(cache.nbytes)}{'' if cache.in_ram else ' on disk'}"
    name = printable(f"{cache.name} ({cache.job})" if cache.job else cache.name)
    if cache.cached is None:
        return Text(f"Shared {name}: {size}")
    given = f", {format_size(cache.given_back_bytes)} given back" if cache.given_back_bytes else ""
    return Text(f"Cache {name}: {size}, samples {format_fill(cache)}{given}")


def _signed(nbytes: float | None) -> str:
    return "-" if nbytes is None else "+" * (nbytes > 0) + format_size(nbytes)
