"""`onecopy run`: becoming the user's command, so that its PID, signals, input and exit status are its own."""

import os
import shutil
import signal
import sys
from typing import Annotated, NoReturn

import typer

from onecopy.hooks.options import Options
from onecopy.text import printable

# All that follows the command's first word is the command's.
SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}

_USAGE, _CANNOT_RUN, _NOT_FOUND = 2, 126, 127  # as in Python and the shell


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND...", help="train.py, -m package.module, or any other command."),
    ],
    max_bytes: Annotated[str | None, typer.Option(help="Such as 80GB. Default: what can be spared.")] = None,
    keep: Annotated[bool, typer.Option("--keep", help="Keep the cache for later jobs.")] = False,
    directory: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Hold the cache here. Default: $ONECOPY_DIR, or RAM.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", help="Print no report at the end.")] = False,
) -> None:
    """Run a training script, unchanged, with cached files and fused transforms."""
    options = Options.of(max_bytes=max_bytes, keep=keep or None, directory=directory, quiet=quiet or None)
    words = _with_python(command)
    options.export()
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores these, and the command would inherit that.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(words[0], words)
    except (FileNotFoundError, ValueError):
        hint = (
            f"Write ./{words[0]} for the one in this folder." if os.path.isfile(words[0]) else "Check PATH."
        )
        _fail(_NOT_FOUND, f"there is no command {words[0]!r}. {hint}")
    except OSError as error:
        _fail(
            _CANNOT_RUN, f"cannot run {words[0]!r}: {error.strerror}. For a script, put `python` before it."
        )


def _with_python(command: list[str]) -> list[str]:
    """Scripts and modules go to the Python that runs this, since that one has onecopy."""
    first = command[0]
    if command == ["-m"]:
        _fail(_USAGE, "-m needs the name of a module.")
    if first.startswith("-m") or (first.endswith(".py") and os.path.isfile(first)):
        return [sys.executable, *command]
    if first.startswith("-"):
        _fail(_USAGE, f"run has no option {first}. It has --max-bytes, --keep, --directory and --quiet.")
    if first.endswith(".py") and not shutil.which(first):
        _fail(_USAGE, f"there is no script {first!r}. Give its path from {os.getcwd()}.")
    return command


def _fail(status: int, message: str) -> NoReturn:
    print(f"onecopy: {printable(message)}", file=sys.stderr)
    raise typer.Exit(status)
