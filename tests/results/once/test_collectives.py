"""`once` around code that talks to other ranks."""

import subprocess

from support import run, start

_RANKS = """
import sys, time, warnings
import torch, torch.distributed as dist
from accelerate import PartialState
import onecopy

def note(name):
    with open(f"{sys.argv[1]}.{name}", "a") as file:
        file.write("x")

def barrier():
    note("barrier")
    dist.barrier()
    return list(range(5000))

def main_first():
    with PartialState(cpu=True).main_process_first():
        return [1]

def gathered():
    work = dist.all_reduce(total := torch.tensor(dist.get_rank() + 1), async_op=True)
    work.wait()
    return [int(total), dist.get_rank()]

def new_group():
    dist.barrier(dist.new_group([0, 1, 2]))
    return [2]

def lazy():
    yield 3
    dist.barrier()
    yield dist.get_rank()

def nested():
    return [len(onecopy.once(barrier_too)())]

def barrier_too():
    dist.barrier()
    return [4, 5]

def slow():
    note("slow")
    time.sleep(2)
    return [6]

def plain():
    note("plain")
    return [7]

dist.init_process_group("gloo")
rank = dist.get_rank()
PartialState(cpu=True)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    rows = onecopy.once(barrier)
    first = rows()
    assert len(first) == 5000 and type(first) is onecopy.SharedList
    if rank == 1:
        assert rows()[7] == 7
    inodes = [None] * 3
    dist.all_gather_object(inodes, first._blob.segment.inode())
    assert len(set(inodes)) == 1
    assert ["every rank runs it" in str(each.message) for each in caught] == [True]
    assert list(onecopy.once(main_first)()) == [1]
    assert list(onecopy.once(gathered)()) == [6, rank]
    assert list(onecopy.once(new_group)()) == [2]
    assert list(onecopy.once(lazy)()) == [3, rank]
    assert list(onecopy.once(nested)()) == [2]
    dist.barrier() if rank == 0 else onecopy.once(barrier_too, version=sys.argv[1])()
    assert list(onecopy.once(slow)()) == [6]
    with PartialState().main_process_first():
        assert list(onecopy.once(plain)()) == [7]
dist.barrier()
dist.destroy_process_group()
"""


def test_each_rank_makes_a_call_that_has_a_collective_and_no_other(tmp_path):
    (tmp_path / "ranks.py").write_text(_RANKS)
    run(tmp_path / "ranks.py", tmp_path / "log", ranks=3)
    assert [len((tmp_path / f"log.{name}").read_text()) for name in ("barrier", "slow", "plain")] == [3, 1, 1]


_POLLS = """
    import os, sys, time, onecopy.system.waiting
    onecopy.system.waiting._IDLE_SECONDS = 0.5
    def wait_for_file():
        print("inside", flush=True)
        while not os.path.exists(sys.argv[1] + ".done"):
            time.sleep(0.1)
        return [1]
    onecopy.once(wait_for_file, version=sys.argv[1])()
"""


def test_a_builder_that_waits_in_another_way_is_named(tmp_path):
    with start(_POLLS, tmp_path / "a") as builder:
        try:
            assert builder.stdout.readline() == "inside\n"
            waiter = start(_POLLS, tmp_path / "a", stderr=subprocess.PIPE)
            warning = waiter.stderr.readline()
        finally:
            (tmp_path / "a.done").touch()
    assert waiter.communicate()[0] == "" and f"still waiting for PID {builder.pid}" in warning
