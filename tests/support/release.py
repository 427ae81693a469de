"""The latest release, unpacked from git, for tests in which it writes and today's code reads."""

import io
import subprocess
import sys
import tarfile
import textwrap

import pytest

from support import ROOT, environment

COMMIT = "45a4b52"
# The release needs these constants of Linux, which some conda Pythons lack. Today's code must do without.
CONSTANTS = """
import fcntl as _fcntl, os as _os
_fcntl.F_OFD_GETLK, _fcntl.F_OFD_SETLK, _fcntl.F_OFD_SETLKW, _os.O_PATH = 36, 37, 38, 0o10000000
del _fcntl, _os
"""


def unpack(folder):
    if sys.version_info[:3] == (3, 13, 0):
        pytest.skip(f"release {COMMIT} cannot run on Python 3.13.0, whose Pickler takes no persistent_id")
    archive = subprocess.run(["git", "archive", COMMIT, "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the history with release {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def runner(source, prelude=""):
    """Return a function that runs a program with the onecopy under `source`, and gives what it prints."""

    def run(code, *arguments, cwd=None):
        check = f"import onecopy as _used; assert _used.__file__.startswith({str(source)!r}); del _used\n"
        result = subprocess.run(
            [sys.executable, "-c", prelude + check + textwrap.dedent(code), *map(str, arguments)],
            env=environment(PYTHONPATH=f"{source}:{ROOT / 'tests'}"),
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run
