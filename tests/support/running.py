"""Real processes for the tests of the commands: jobs that wait for a word, and the command line itself."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

_PRELUDE = """
import os, signal, sys
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore

def store(name, *, cached=3, total=10, size=1000, **placement):
    identity = Identity("samples", name, os.urandom(16).hex(), total)
    made = RecordStore.open(identity, Placement.of(**placement))
    for index in range(cached):
        made.put(index, [bytes(size)])
    return made

def pause():
    os.write(1, b"\\n")
    if not os.read(0, 1):
        os._exit(0)
"""


class Job:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def wait_for(self, pauses=1):
        assert self.process.stdout.read(pauses) == b"\n" * pauses

    def resume(self, pauses=1):
        self.process.stdin.write(b"." * pauses)
        self.process.stdin.flush()


@contextmanager
def job(code, *arguments, pauses=1):
    """Run code until it has called `pause()` that many times. Every paused process ends with the block."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        started = Job(process)
        started.wait_for(pauses)
        yield started


def command_line(*arguments):
    return [sys.executable, "-m", "onecopy", *map(str, arguments)]


def onecopy(*arguments, status=0, env=None, **options):
    """Run a command, and return all that it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"} | (env or {})
    done = subprocess.run(
        command_line(*arguments), capture_output=True, text=True, env=environment, **options
    )
    output = done.stdout + done.stderr
    assert done.returncode == status and "Traceback" not in output, output
    return output
