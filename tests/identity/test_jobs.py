"""Which processes share a call's cache. A mistake here may cost a copy, but never a sample."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import ExitStack
from dataclasses import replace

import pytest
import support
import torch
from support.faults import Bell, Child, forked
from support.ranks import succeed
from support.running import onecopy
from support.stores import new_identity

from onecopy.identity.scope import Scope
from onecopy.memory.segments.placement import Placement

BY_HAND = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
LAUNCHES = {
    "by hand": lambda launch, rank: BY_HAND | {"MASTER_PORT": launch, "RANK": rank},
    "local rank": lambda launch, rank: BY_HAND | {"MASTER_PORT": launch, "LOCAL_RANK": rank},
    "Slurm": lambda launch, rank: {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": launch, "SLURM_PROCID": rank},
    "PMIx": lambda launch, rank: {"PMIX_NAMESPACE": launch, "PMIX_RANK": rank},
}
_held = []


def call(identity, scope=None, **placement):
    """Open a call's segment and hold it. Return what tells it from others, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _held.append((scope or Scope(is_shared=False)).open(identity, Placement.of(**placement)))
    return _held[-1].inode(), [str(each.message) for each in caught]


@pytest.fixture
def identity():
    yield new_identity(slots=4)
    while _held:
        _held.pop().close()


@pytest.fixture
def start(identity):
    """Makes the call in a process with some variables, which lives until the test ends."""

    def start(variables=(), work=call):
        ours, theirs = multiprocessing.Pipe()

        def run():
            os.environ.update(variables)
            theirs.send(work(identity))
            theirs.recv()

        stack.callback(Child(run).kill)
        theirs.close()
        return ours.recv()

    with ExitStack() as stack:
        yield start


@pytest.mark.parametrize("launch", LAUNCHES.values(), ids=LAUNCHES)
def test_ranks_share_with_their_own_launch_alone(launch, start):
    first, other, second, others_second, again, agains_second = (
        start(launch(number, rank))[0] for number, rank in ["10", "20", "11", "21", "10", "11"]
    )
    assert (first, other, again) == (second, others_second, agains_second)
    assert len({first, other, again}) == 3


def test_a_rank_joins_no_earlier_torchrun_on_its_port_although_its_seat_is_free(start):
    variables = BY_HAND | {"GROUP_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    left_over = start(variables | {"RANK": "0"})
    assert start(variables | {"RANK": "1"}, lambda it: forked(call, it))[0] != left_over[0]


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"RANK": "0", "WORLD_SIZE": "2"},
        BY_HAND | {"RANK": "first"},
        {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0"},
    ],
)
def test_a_job_that_cannot_be_told_gets_a_copy_and_one_message(variables, start):
    def calls(identity):
        return [call(identity), call(replace(identity, evidence="1" * 32))]

    first, second = start(variables, calls), start(variables, calls)
    assert len({inode for inode, _ in first + second}) == 4
    (message,) = [message for _, messages in first + second for message in messages]
    assert "version=" in message and "ONECOPY_JOB" in message


def test_a_name_makes_one_job_whatever_else_holds_and_ls_shows_it(start, identity):
    named = {"ONECOPY_JOB": "[b]sweep"}
    assert start(named | BY_HAND | {"RANK": "0"}) == start(named | BY_HAND | {"RANK": "0"}) == start(named)
    assert start({"ONECOPY_JOB": "another"})[0] != start(named)[0]
    assert "belongs to: [b]sweep" in onecopy("ls", env={"COLUMNS": "60"})
    assert "[b]sweep" in onecopy("ls", env={"COLUMNS": "200"})


def test_ranks_match_their_calls_in_order_and_a_second_call_starts_afresh(start):
    def twice(identity):
        return call(identity)[0], call(identity)[0]

    first, second = (start(BY_HAND | {"RANK": rank}, twice) for rank in "01")
    assert first == second and first[0] != first[1]


def test_a_new_call_does_not_join_an_earlier_one_whose_settings_have_become_its_own(identity):
    scope, changed = Scope(is_shared=False), replace(identity, evidence="1" * 32)
    call(identity, scope)
    assert call(changed, scope)[0] == call(changed, scope)[0] != call(changed)[0]


def test_a_version_shares_with_the_machine_and_any_call_finds_a_kept_cache(start, identity, tmp_path):
    assert start(work=lambda it: call(it, Scope(is_shared=True))) == call(identity, Scope(is_shared=True))
    kept = call(identity, Scope(is_shared=True), keep=True, directory=tmp_path)
    assert start(work=lambda it: call(it, directory=tmp_path)) == kept


def test_only_its_own_job_resumes_a_saved_call(start, identity):
    saved = start(work=lambda it: call(it) and _held[-1].identity)
    call(identity)
    with multiprocessing.Pool(1) as pool:
        assert pool.map(Scope(is_shared=False).resume, [saved, _held[-1].identity]) == [False, True]
    assert not Scope(is_shared=False).resume(saved)


RANK_WITH_CHILDREN = """
import os, subprocess, sys
from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement

def call():
    return Scope(is_shared=False).open(Identity("samples", "test", sys.argv[1], 4), Placement())

if len(sys.argv) == 2:
    subprocess.run([sys.executable, *sys.argv, "child"], check=True)
    if not os.fork():
        print(call().inode(), flush=True)
        os._exit(0)
    os.wait()
print(call().inode(), flush=True)
"""


@pytest.mark.parametrize("launch", ["by hand", "Slurm"])
def test_a_ranks_child_is_no_rank_but_a_shells_child_is(launch, start, identity, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK_WITH_CHILDREN)
    identity = replace(identity, kind="samples", name="test")
    first = start(LAUNCHES[launch]("1", "0"), lambda _: call(identity))[0]
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-W", "ignore", script, identity.key]
    environment = support.environment(**LAUNCHES[launch]("1", "1"))
    inodes = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert [inode == str(first) for inode in inodes] == [False, False, True]


def test_each_start_of_processes_is_a_job_of_its_own(identity):
    inodes, over = multiprocessing.SimpleQueue(), Bell()

    def main(rank, launch):
        os.environ.update(BY_HAND, RANK=str(rank), LOCAL_RANK=str(rank))
        if rank == launch or launch == 2:  # so that the seats alone would not tell the first two apart
            inodes.put((launch, call(identity)[0]))
        over.wait()

    start_processes = torch.multiprocessing.start_processes
    launches = [start_processes(main, (number,), 2, join=False, start_method="fork") for number in range(3)]
    seen = {inodes.get() for _ in range(4)}
    over.ring(6)
    for launch in launches:
        while not launch.join():
            pass
    assert len(seen) == len({inode for _, inode in seen}) == 3


@pytest.mark.parametrize(
    "fields, variable, reason",
    [
        ({}, "", None),
        ({"probes": ("a", None)}, "", None),
        ({"key": "1" * 32}, "", "arguments, length or tables"),
        ({"evidence": "1" * 32}, "", "its code"),
        ({"probes": ("a", "c")}, "", "samples differ"),
        ({}, "ONECOPY_DIR", "another directory"),
        ({}, "ONECOPY_JOB", "separate jobs"),
    ],
)
def test_ranks_with_separate_copies_are_told_why_once(fields, variable, reason, identity, tmp_path):
    def main(rank):
        own = replace(identity, probes=("a", "b"))
        if rank:
            own = replace(own, **fields)
            os.environ.update({variable: str(tmp_path)} if variable else {})
            torch.distributed.barrier()
        calls = [call(own), call(replace(own, slots=5, key=own.key[::-1]))]
        if not rank:
            torch.distributed.barrier()
        torch.distributed.barrier()
        return calls[0][0], calls[0][1] + calls[1][1]

    (first, silence), (second, messages) = succeed(2, main)
    assert (first == second) == (reason is None) and not silence
    assert [reason in message and "rank 1" in message for message in messages] == [True] * bool(reason)


def test_a_rank_that_calls_before_its_group_exists_shares_with_one_that_calls_after(identity):
    def main(rank):
        early = rank == 0 and call(identity)
        torch.distributed.init_process_group("gloo")
        result = early or call(identity)
        torch.distributed.barrier()
        return result

    first, second = succeed(2, main, init=False)
    assert first == second


WAITING_RANK = """
import os, sys, time
from onecopy.identity.scope import Scope
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement

segment = Scope(is_shared=False).open(Identity("samples", "test", sys.argv[1], 4), Placement())
os.write(1, b"%d\\n" % segment.inode()[1])
while os.path.exists(sys.argv[0]):
    time.sleep(0.05)
"""


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_two_real_launches_at_once_share_nothing(launcher, identity, tmp_path):
    if launcher == "torchrun":
        words = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        words += ["--nproc-per-node=2"]
    elif shutil.which("mpirun"):
        words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable]
    else:
        pytest.skip("needs mpirun")
    (script := tmp_path / "rank.py").write_text(WAITING_RANK)
    options = {"env": support.environment(), "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        seen = []
        for _ in range(2):
            launch = stack.enter_context(subprocess.Popen([*words, script, identity.key], **options))
            stack.callback(script.unlink, missing_ok=True)
            seen.append({int(launch.stdout.readline()) for _ in range(2)})
    assert len(seen[0]) == len(seen[1]) == 1 and seen[0] != seen[1]
