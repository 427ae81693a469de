"""A job that is stopped, as by Ctrl-Z, blocks nobody, whichever lock it holds."""

import os
import signal
from contextlib import contextmanager

import pytest
from support.faults import Child, forked
from support.stores import new_identity

import onecopy
from onecopy.memory.segments.folder import open_folder
from onecopy.memory.segments.placement import Placement
from onecopy.memory.segments.segment import WRITE_BYTE
from onecopy.memory.stores.records import RecordStore


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@contextmanager
def stopped(function, *arguments):
    """Run a function in another process until it calls `stop`, and to its end after the block."""
    job = Child(function, *arguments)
    os.waitid(os.P_PID, job.pid, os.WSTOPPED)
    try:
        with pytest.warns(onecopy.OnecopyWarning, match=f"PID {job.pid} is stopped") as caught:
            yield
        assert sum("is stopped" in str(warning.message) for warning in caught) == 1
    finally:
        os.kill(job.pid, signal.SIGCONT)
        job.result()


def test_a_stopped_writer(name):
    store = RecordStore.open(new_identity(name, 3), Placement())
    store.put(0, [b"hit"])
    with stopped(lambda: store.segment.lock(WRITE_BYTE).call(stop)):
        assert store.read(0).tobytes() == b"hit"
        assert store.put(1, [b"one"]) and store.put(2, [b"two"])
    assert forked(lambda: store.read(2).tobytes()) == b"two"


def test_a_job_that_is_stopped_while_it_opens_a_cache(name, tmp_path):
    def hold_the_gate():
        with open_folder(str(tmp_path)) as home, home.gate():
            stop()

    identity, placement = new_identity(name, 3), Placement(directory=str(tmp_path))
    with stopped(hold_the_gate):
        first, second = (RecordStore.open(identity, placement) for _ in range(2))
    assert first.segment.inode() == second.segment.inode()


def build(name, test_pid):
    if os.getpid() != test_pid:
        stop()
    return [name, "rows"]


def test_a_stopped_builder(name):
    def obtain(test_pid):
        assert list(onecopy.once(build, version=1)(name, test_pid)) == [name, "rows"]

    with stopped(obtain, os.getpid()):
        obtain(os.getpid())
