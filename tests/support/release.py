"""The releases, unpacked from git, for tests in which one of them writes and today's code reads."""

import io
import pickle
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
from contextlib import contextmanager

import pytest

from support import ROOT, environment

FIRST, SECOND = "45a4b52", "3a4e187"  # They write formats 1 and 2.
# The first release needs these constants of Linux, which some conda Pythons lack. Later code does without.
CONSTANTS = """
import fcntl as _fcntl, os as _os
_fcntl.F_OFD_GETLK, _fcntl.F_OFD_SETLK, _fcntl.F_OFD_SETLKW, _os.O_PATH = 36, 37, 38, 0o10000000
del _fcntl, _os
"""


def unpack(commit, folder):
    """Return the folder from which to import that release."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the history with release {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def has_extension(source):
    return any(source.rglob("_kernels*.so"))


def build_extension(source):
    """Compile a release's own C code. It is not optimized, which builds sooner and gives the same pixels."""
    options = ["-shared", "-fPIC", "-std=gnu11", "-ffp-contract=off", f"-I{sysconfig.get_path('include')}"]
    output = source / "onecopy/imaging/_kernels.so"
    subprocess.run(["cc", *options, *source.parent.glob("csrc/*.c"), "-lm", "-o", output], check=True)


def can_match_todays_extension():
    return has_extension(ROOT / "src") and shutil.which("cc") is not None


def _python(source, code, prelude=""):
    check = f"import onecopy as _used; assert _used.__file__.startswith({str(source)!r}); del _used\n"
    return [sys.executable, "-c", prelude + check + textwrap.dedent(code)]


def runner(source, prelude=""):
    """Return a function that runs a program with the onecopy under `source`, and gives what it prints."""

    def run(code, *arguments, cwd=None):
        result = subprocess.run(
            [*_python(source, code, prelude), *map(str, arguments)],
            env=environment(PYTHONPATH=f"{source}:{ROOT / 'tests'}"),
            cwd=cwd,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


@contextmanager
def fork_server(source):
    """Give `call(cwd, function, *arguments)`, which returns what the function did in a process of its own.

    That process uses the onecopy under `source`. It is forked from one that has only imported it and torch,
    which saves seconds a call. The function is pickled by name, and its result must hold nothing of onecopy.
    """
    with subprocess.Popen(
        _python(source, "from support.fork_server import serve; serve()"),
        env=environment(PYTHONPATH=f"{source}:{ROOT / 'tests'}:{ROOT}", HF_HUB_OFFLINE="1"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def call(cwd, function, *arguments):
            job = cwd.with_name(f"{cwd.name}.job")
            job.mkdir()
            (job / "call").write_bytes(pickle.dumps((function, arguments)))
            print(cwd, job, sep="\0", file=server.stdin, flush=True)
            # The answer to an earlier call comes first, if its test ran out of time.
            status = next(line.split()[-1] for line in server.stdout if line.startswith(f"{job} "))
            assert status == "0", (job / "output").read_text()
            result = pickle.loads((job / "result").read_bytes())
            shutil.rmtree(job)
            return result

        yield call
        server.terminate()  # A worker that some test has forked may hold its input open.
