"""`onecopy doctor`: what this machine and container allow."""

from typing import Annotated

import typer

from onecopy.cli.caches import Directory
from onecopy.cli.diagnostics.doctor.results import REPORT_IT, CheckResult
from onecopy.memory.segments.placement import Placement
from onecopy.text import printable

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red"}
_TABLE_COLUMNS = 60


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
    directory: Directory = None,
) -> None:
    """Try what onecopy needs from this machine, and give a remedy for each problem."""
    from rich.text import Text

    from onecopy.cli.output import make_console, make_table, print_json

    results = _results(Placement.of(directory=directory).directory)
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        console, table = make_console(), make_table()
        table.show_header = False
        for wraps in (False, False, True):
            table.add_column(no_wrap=not wraps, overflow="fold")
        for result in results:
            status, text = Text(result.status, _STYLES[result.status]), Text(printable(result.detail))
            if result.remedy:
                text.append(f"\nRemedy: {printable(result.remedy)}", "bold")
            table.add_row(status, result.name, text)
            if console.width < _TABLE_COLUMNS:
                console.print(Text.assemble(status, f" {result.name}: ", text))
        if console.width >= _TABLE_COLUMNS:
            console.print(table)
    if any(result.status == "failed" for result in results):
        raise typer.Exit(1)


def _results(directory: str | None) -> list[CheckResult]:
    try:
        from onecopy.cli.diagnostics.doctor.checks import run_checks
    except Exception as error:
        return [CheckResult("libraries", "failed", f"{type(error).__name__}: {error}", REPORT_IT)]
    return run_checks(directory)
