"""Whenever and wherever a sampler was made, a rank gets its own share or an error."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from itertools import islice

import pytest
import support
import torch.distributed as dist
from support.ranks import error_of, succeed
from torch.utils.data import DataLoader

from onecopy import DistributedSampler, Loader, MachineSampler, OnecopyError, OnecopyWarning, cache
from onecopy.identity.hashing import fingerprint

ROWS = range(80)
SBATCH = {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 8, "SLURM_PROCID": 0}
SRUN = SBATCH | {"SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 3}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}
both = pytest.mark.parametrize("kind", [DistributedSampler, MachineSampler])


@pytest.fixture(autouse=True)
def launched(monkeypatch):
    def launched(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    forget_launcher(monkeypatch.delenv)
    return launched


def forget_launcher(delete=os.environ.pop):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "RANK", "WORLD_SIZE", "LOCAL_", "NODE_RANK")):
            delete(name)


def start_group(rank, size=2):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    dist.barrier()  # Or one rank may end while the other still connects to it.


def are_shares(parts):
    return sorted(index for part in parts for index in part) == list(ROWS)


LAUNCHES = {
    "alone": ({}, 1, 0),
    "a batch script": (SBATCH, 1, 0),
    "the shell of salloc": (SBATCH | {"SLURM_STEP_ID": 4294967290}, 1, 0),
    "srun --pty": (SRUN | {"SLURM_PROCID": 0, "SLURM_PTY_PORT": 1}, 1, 0),
    "srun -n 1": (SRUN | {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, 1, 0),
    "a sweep that says so": (SRUN | {"WORLD_SIZE": 1}, 1, 0),
    "a setting called RANK": ({"RANK": 16}, 1, 0),
    "torchrun": ({"RANK": 1, "WORLD_SIZE": 2}, 2, 1),
    "torchrun in srun": (SRUN | {"RANK": 13, "WORLD_SIZE": 16}, 16, 13),
    "srun with WORLD_SIZE": (SRUN | {"WORLD_SIZE": 8}, 8, 3),
    "Lightning": ({"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 2}, 2, 1),
    "Open MPI": (OPEN_MPI, 4, 1),
    "mpirun in srun": (SRUN | OPEN_MPI, 4, 1),
    "MPICH": (SBATCH | {"PMI_RANK": 2, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 4}, 4, 2),
    "MVAPICH": ({"MV2_COMM_WORLD_RANK": 2, "MV2_COMM_WORLD_SIZE": 4}, 4, 2),
}


@both
@pytest.mark.parametrize(("variables", "size", "rank"), LAUNCHES.values(), ids=LAUNCHES)
def test_without_a_group_the_launcher_decides(kind, variables, size, rank, launched):
    expected = list(kind(ROWS, size, rank))
    launched(variables)
    sampler = kind(ROWS)
    assert (sampler.num_replicas, sampler.rank, len(sampler)) == (size, rank, 80 // size)
    assert list(sampler) == expected


@both
@pytest.mark.parametrize(
    "variables",
    [
        SRUN,
        SRUN | {"SLURM_PROCID": 0},
        SRUN | {"PMI_RANK": 3, "PMI_SIZE": 8},
        SBATCH | {"SLURM_PROCID": 3},
        {"LOCAL_RANK": 1, "NODE_RANK": 1, "WORLD_SIZE": 8},
    ],
)
def test_a_guess_gives_a_length_but_no_samples(kind, variables, launched):
    launched(variables)
    sampler = kind(ROWS)
    assert len(sampler) == 10
    for samples in sampler, Loader(ROWS, sampler=sampler, num_workers=0):
        with pytest.raises(OnecopyError, match="is 8, but there is no process group.*num_replicas=1"):
            list(samples)
    assert are_shares([kind(ROWS, num_replicas=1)]) and len(list(kind(ROWS, 4, 1))) == 20


def test_a_rank_that_nothing_names_is_refused(launched):
    with pytest.raises(OnecopyError, match="num_replicas is 2.*init_process_group"):
        DistributedSampler(ROWS, 2)
    launched({"WORLD_SIZE": 2})
    with pytest.raises(OnecopyError, match="WORLD_SIZE is 2.*init_process_group"):
        DistributedSampler(ROWS)
    assert len(DistributedSampler(ROWS, rank=1)) == 40


@both
@pytest.mark.parametrize("variables", [{}, SRUN, OPEN_MPI], ids=["no variables", "srun", "mpirun"])
def test_a_group_that_comes_later_decides_and_its_share_outlasts_it(kind, variables):
    def main(rank):
        forget_launcher()
        os.environ.update({name: str(value) for name, value in variables.items()})
        samplers = [kind(ROWS) for _ in range(3)]
        loaders = DataLoader(ROWS, None, sampler=samplers[1]), Loader(ROWS, None, sampler=samplers[2])
        start_group(rank)
        parts = [list(each) for each in (samplers[0], *loaders)]
        expected = list(kind(ROWS))
        dist.destroy_process_group()
        assert parts == [expected] * 3 and list(samplers[0]) == expected
        return expected

    assert are_shares(succeed(2, main, init=False))


@both
def test_a_copy_takes_the_share_of_its_process_unless_ranks_were_given(kind):
    found, given = pickle.dumps(kind(ROWS)), pickle.dumps(kind(ROWS, 4, 1))

    def main(rank, saved=found):
        sampler = pickle.loads(saved)
        start_group(rank)
        assert list(pickle.loads(given)) == expected
        return list(sampler), pickle.dumps(sampler), fingerprint(sampler)

    expected = list(kind(ROWS, 4, 1))
    parts, saved, digests = zip(*succeed(2, main, init=False))
    assert are_shares(parts) and digests[0] != digests[1]
    assert next(zip(*succeed(2, lambda rank: main(rank, saved[0]), init=False))) == parts
    assert are_shares([pickle.loads(saved[1])])


def test_machines_are_found_once_the_group_exists(tmp_path, name):
    def main(rank):
        (directory := tmp_path / str(rank)).mkdir()
        sampler = MachineSampler(cache(support.Values(list(ROWS)), name, directory=directory))
        start_group(rank)
        return sampler.machine_indices().tolist()

    assert are_shares(succeed(2, main, init=False))


def test_a_state_that_is_loaded_before_the_group_resumes_exactly():
    def main(rank):
        forget_launcher()
        first, resumed = DistributedSampler(range(81), 2, rank), DistributedSampler(range(81))
        indices = iter(first)
        list(islice(indices, 7))
        resumed.load_state_dict(first.state_dict())
        start_group(rank)
        assert resumed.state_dict() == first.state_dict() and list(resumed) == list(indices)

    succeed(2, main, init=False)


def test_a_machines_position_is_not_carried_to_other_ranks(launched):
    sampler = MachineSampler(ROWS)
    next(iter(sampler))
    sampler.load_state_dict(sampler.state_dict())
    launched(OPEN_MPI)
    with pytest.raises(OnecopyError, match="mid-epoch by 1 ranks"):
        list(sampler)


def test_a_length_or_a_pass_from_before_the_group_does_not_go_stale_in_silence():
    def main(rank):
        forget_launcher()
        measured, running = DistributedSampler(ROWS), iter(DistributedSampler(range(20_000)))
        assert len(measured) == 80 and next(running) >= 0
        start_group(rank)
        with pytest.warns(OnecopyWarning, match="read as 80, and is 40"):
            assert len(measured) == 40
        assert "began as rank 0 of 1" in error_of(list, running)

    succeed(2, main, init=False)


def test_ranks_that_are_assigned_hold(launched):
    sampler = DistributedSampler(ROWS)
    sampler.num_replicas, sampler.rank = 8, 5
    launched(OPEN_MPI)
    assert list(sampler) == list(copy.copy(sampler)) == list(DistributedSampler(ROWS, 8, 5))


RANK = """
import json, os, sys
import onecopy
from support.ranks import error_of

sampler = onecopy.DistributedSampler(range(80))
if os.fork() == 0:  # A rank's helper has its variables, but is no rank.
    os._exit("inherited" not in error_of(list, sampler))
os.write(1, json.dumps([os.wait()[1], list(sampler)]).encode() + b"\\n")
"""


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_the_ranks_of_a_real_mpirun_get_their_shares():
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2", sys.executable, "-c", RANK]
    output = subprocess.check_output(command, env=support.environment(), stdin=subprocess.DEVNULL)
    statuses, parts = zip(*map(json.loads, output.splitlines()))
    assert statuses == (0, 0) and are_shares(parts)
