"""The command line. Commands import what they need when they run, so `--help` never loads torch."""

import sys

import typer

from onecopy.errors import OnecopyError, require_linux
from onecopy.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _overview() -> None:
    """One copy of a PyTorch dataset in RAM per machine."""
    require_linux()


def main() -> None:
    try:
        app()
    except OnecopyError as error:
        print(f"onecopy: {printable(error)}", file=sys.stderr)
        sys.exit(1)
