"""The command line's entry. `run` is started before anything is imported that it does not need."""

import io
import sys
import warnings

from onecopy.errors import OnecopyError
from onecopy.text import printable


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    warnings.formatwarning = lambda message, *_, **__: f"onecopy: {printable(message)}\n"
    try:
        if sys.argv[1:2] == ["run"]:
            from onecopy.cli.run import run

            run(sys.argv[2:])
        else:
            from onecopy.cli.commands import app

            app()
    except OnecopyError as error:
        print(f"onecopy: {printable(error)}", file=sys.stderr)
        sys.exit(1)
