"""`onecopy doctor`: what this machine and container allow."""

import typer
from rich.text import Text

from onecopy.cli.caches import Directory
from onecopy.cli.diagnostics.doctor.results import REPORT_IT, Verdict
from onecopy.cli.output import JsonList, make_console, make_table, print_json
from onecopy.memory.segments.placement import Placement
from onecopy.text import printable

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_TABLE_COLUMNS = 60


def doctor(
    as_json: JsonList = False,
    directory: Directory = None,
) -> None:
    """Try what onecopy needs from this machine, and give a remedy for each problem."""

    results = _results(Placement.of(directory=directory).directory)
    if as_json:
        print_json([{"name": name, **result._asdict()} for name, result in results.items()])
    else:
        console, table = make_console(), make_table()
        table.show_header = False
        for wraps in (False, False, True):
            table.add_column(no_wrap=not wraps, overflow="fold")
        for name, result in results.items():
            status, text = Text(result.status, _STYLES[result.status]), Text(printable(result.detail))
            if result.remedy:
                text.append(f"\nRemedy: {printable(result.remedy)}", "bold")
            table.add_row(status, name, text)
            if console.width < _TABLE_COLUMNS:
                console.print(Text.assemble(status, f" {name}: ", text))
        if console.width >= _TABLE_COLUMNS:
            console.print(table)
    if any(result.status == "failed" for result in results.values()):
        raise typer.Exit(1)


def _results(directory: str | None) -> dict[str, Verdict]:
    try:
        from onecopy.cli.diagnostics.doctor.checks import run_checks
    except Exception as error:
        return {"libraries": Verdict("failed", f"{type(error).__name__}: {error}", REPORT_IT)}
    return run_checks(directory)
