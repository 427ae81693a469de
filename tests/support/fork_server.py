"""The far end of `release.fork_server`: it runs each call in a new child, as a job of its own."""

import atexit
import gc
import os
import pickle
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import pandas  # noqa: F401 (once, and not in each child)
import pytest  # noqa: F401

import onecopy


def serve():
    for name in onecopy.__all__:
        getattr(onecopy, name)
    gc.freeze()  # A child's collector would copy all these pages.
    for line in sys.stdin:
        cwd, job = line.removesuffix("\n").split("\0")
        if (pid := os.fork()) == 0:
            os._exit(_run(cwd, Path(job)))
        print(job, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def _run(cwd, job):
    output = os.open(job / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.chdir(cwd)
    sys.path.insert(0, cwd)
    shutil.rmtree("__pycache__", ignore_errors=True)  # An edit within a second would pass for none.
    warnings.simplefilter("error", onecopy.OnecopyWarning)
    try:
        function, arguments = pickle.loads((job / "call").read_bytes())
        (job / "result").write_bytes(pickle.dumps(function(*arguments)))
    except BaseException:
        traceback.print_exc()
        return 1
    atexit._run_exitfuncs()
    return 0
