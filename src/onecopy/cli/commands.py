"""The commands. They import NumPy and torch only when they run, so `--help` is quick."""

import typer

from onecopy.cli import caches, compare, doctor, plan, run, top, warm
from onecopy.errors import require_linux

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command("run", help=run.SUMMARY, context_settings={"ignore_unknown_options": True})
def _run(words: list[str]) -> None:
    run.run(words)


for command in (compare.compare, plan.plan, warm.warm, caches.ls, caches.rm, top.top, doctor.doctor):
    app.command()(command)


@app.callback()
def _overview() -> None:
    """One copy of a PyTorch dataset in RAM per machine."""
    require_linux()
