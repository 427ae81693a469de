"""A rank's share of the CPUs and the machine's RAM, as launchers and unusual machines present them."""

import os
import re
import shlex
import subprocess
import sys

import psutil
import pytest
from support import ROOT, environment

from onecopy.system import cpus
from onecopy.system.ram import machine_ram

LAUNCHERS = ("LOCAL_", "WORLD_SIZE", "SLURM_", "OMPI_", "MPI_")


@pytest.fixture
def machine(monkeypatch):
    """Describe a machine of 64 CPUs: those of this rank, and the launcher's variables."""

    def describe(own, **variables):
        for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        job = own if "SLURM_CPUS_PER_TASK" in variables else 64
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(job if pid else own)))
        monkeypatch.setattr(cpus, "cpu_quota", lambda: None)

    return describe


@pytest.mark.parametrize(
    ("own", "variables", "share"),
    [
        (64, {}, 64),
        (64, {"LOCAL_WORLD_SIZE": 8}, 8),
        (8, {"LOCAL_WORLD_SIZE": 8}, 8),
        (4, {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 4),
        (8, {"SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_CPUS_PER_TASK": 8}, 8),
        (64, {"SLURM_STEP_TASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": 64, "WORLD_SIZE": 8}, 8),
        (64, {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NUM_NODES": 2, "WORLD_SIZE": 16}, 8),
        (64, {"LOCAL_WORLD_SIZE": 100}, 1),
        (64, {"LOCAL_WORLD_SIZE": "many"}, 64),
    ],
)
def test_a_ranks_share_of_the_cpus(machine, own, variables, share):
    machine(own, **variables)
    assert cpus.cpus_for_rank() == share


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_pinned_rank_looks_past_its_shell_to_the_launcher():
    code = "from onecopy.system.cpus import _cpus_up_to_launcher as job; print(len(job()))"
    output = subprocess.check_output(
        f"{shlex.join([sys.executable, '-c', code])}; true",
        shell=True,
        env=environment(LOCAL_WORLD_SIZE="2"),
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    )
    assert int(output) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("with_cpus", "cpuset", "policy", "left_out"),
    [
        ("0-2", "0-2", "default", 0),
        ("0", "0-2", "default", 2000 + 4000),  # as a GH200's GPUs
        ("0-2", "0,2", "interleave:0,2", 2000),
        ("0-2", "0-2", "bind:1", 1000 + 4000),
        ("0-2", "0-1", "bind=static:1-2", 1000 + 4000),
        ("0-2", "0-2", "prefer:1", 0),
        ("0-1", "0-2", "bind:2", 1000 + 2000),  # It has no other.
    ],
)
def test_only_the_nodes_that_a_process_may_use_are_ram(tmp_path, with_cpus, cpuset, policy, left_out):
    for number in range(3):
        (node := tmp_path / f"node{number}").mkdir()
        lines = f"MemTotal: {1000 << number} kB", f"MemFree: {10**12} kB", "HugePages_Free: 0"
        (node / "meminfo").write_text("".join(f"Node {number} {line}\n" for line in lines))
    (tmp_path / "has_memory").write_text("0-2\n")
    (tmp_path / "has_cpu").write_text(f"{with_cpus}\n")
    (tmp_path / "status").write_text(f"Mems_allowed:\t00000007\nMems_allowed_list:\t{cpuset}\n")
    (tmp_path / "numa_maps").write_text(f"00400000 {policy} file=/bin/python N0=3\n00500000 bind:0 anon=1\n")
    total, available = machine_ram(tmp_path, tmp_path)
    assert total == psutil.virtual_memory().total - left_out * 1024
    assert available == 0 if left_out else 0 < available < total


# What Pythons that were built against old headers lack, such as conda-forge's 3.10.13 and 3.11.9.
MISSING_IN_OLD_BUILDS = r"""
    fcntl\.F_(OFD_|SEAL_|\w+_SEALS|\wETPIPE_SZ) | mmap\.MADV_(FREE|(NO)?HUGEPAGE)
    | os\.(O_PATH|O_TMPFILE|MFD_|RWF_|GRND_|SEEK_DATA|SEEK_HOLE|copy_file_range|getrandom|memfd_create\()
    | time\.CLOCK_(BOOTTIME|TAI) | resource\.prlimit | \.pidfd_
"""


def test_the_source_needs_no_name_that_common_conda_pythons_lack():
    files = (ROOT / "src").rglob("*.py")
    assert [file for file in files if re.search(MISSING_IN_OLD_BUILDS, file.read_text(), re.VERBOSE)] == []
