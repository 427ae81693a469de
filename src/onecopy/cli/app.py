"""The command line. Commands import NumPy and torch only when they run, so `--help` is quick."""

import io
import sys
import warnings

import typer

from onecopy.cli import caches, compare, doctor, plan, run, top, warm
from onecopy.errors import OnecopyError, require_linux
from onecopy.text import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(context_settings=run.SETTINGS)(run.run)
for command in (compare.compare, plan.plan, warm.warm, caches.ls, caches.rm, top.top, doctor.doctor):
    app.command()(command)


@app.callback()
def _overview() -> None:
    """One copy of a PyTorch dataset in RAM per machine."""
    require_linux()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"onecopy: {printable(message)}\n"
    try:
        app()
    except OnecopyError as error:
        print(f"onecopy: {printable(error)}", file=sys.stderr)
        sys.exit(1)
