"""`onecopy run`: becoming the user's command, so that its PID, signals, input and exit status are its own."""

import os
import shutil
import signal
import sys
from argparse import ArgumentParser
from typing import NoReturn

from onecopy.hooks.options import Options
from onecopy.text import printable

SUMMARY = "Run a training script, unchanged, with cached files and fused transforms."

_WITH_VALUE = ("--max-bytes", "--directory")
_USAGE, _CANNOT_RUN, _NOT_FOUND = 2, 126, 127  # as in Python and the shell


def run(words: list[str]) -> NoReturn:
    ours, command = _split(words)
    parser = _parser()
    options = Options.of(**vars(parser.parse_args(ours)))
    if command in ([], ["-m"]):
        parser.error("give a script, -m and a module, or a command, as in `onecopy run train.py`")
    command = _with_python(command)
    options.export()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit.
        signal.signal(number, signal.SIG_DFL)
    name = command[0]
    try:
        os.execvp(name, command)
    except (FileNotFoundError, ValueError):
        is_here = os.path.isfile(name)
        hint = "Check its name and PATH."
        if is_here:
            hint = (
                "Its first line names a missing program."
                if "/" in name
                else f"Write ./{name} for this folder's."
            )
        _fail(_NOT_FOUND, f"cannot find the command {name!r}. {hint}")
    except OSError as error:
        _fail(_CANNOT_RUN, f"cannot run {name!r}: {error.strerror}. Put `python` or `bash` before a script.")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="onecopy run",
        usage="onecopy run [OPTIONS] (train.py | -m package.module | COMMAND) [ARGUMENTS]",
        description=SUMMARY,
        epilog="All that follows the script, module or command is its own.",
        allow_abbrev=False,
    )
    parser.add_argument("--max-bytes", metavar="SIZE", help="such as 80GB; default: what can be spared")
    parser.add_argument("--keep", action="store_true", default=None, help="keep the cache for later jobs")
    parser.add_argument("--directory", metavar="FOLDER", help="hold it there; default: $ONECOPY_DIR, or RAM")
    parser.add_argument("--quiet", action="store_true", default=None, help="print no report at the end")
    return parser


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Part our options from the command, in which no parser may drop a `--` or find a `--help`."""
    at = 0
    while at < len(words) and words[at].startswith("-") and not words[at].startswith("-m"):
        if words[at] == "--":
            return words[:at], words[at + 1 :]
        at += 2 if words[at] in _WITH_VALUE else 1
    return words[:at], words[at:]


def _with_python(command: list[str]) -> list[str]:
    """Scripts and modules go to the Python that runs this, since that one has onecopy."""
    first = command[0]
    if first.startswith("-m") or (first.endswith(".py") and os.path.isfile(first)):
        return [sys.executable, *command]
    if first.endswith(".py") and not shutil.which(first):
        _fail(_USAGE, f"cannot find the script {first!r}. Check its path.")
    return command


def _fail(status: int, message: str) -> NoReturn:
    print(f"onecopy: {printable(message)}", file=sys.stderr)
    sys.exit(status)
