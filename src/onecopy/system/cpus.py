"""How many CPUs this rank may really use."""

import math
import os
import re
import sys
from contextlib import suppress

import psutil

from onecopy.system.cgroups import cpu_quota

_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"
_SHELLS = ("sh", "bash", "dash", "zsh")


def cpus_for_process() -> int:
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota() or math.inf)))


def cpus_for_rank() -> int:
    """Return this rank's share of the job's CPUs. A rank that is pinned to its own has them all."""
    tasks, each = _number(_SLURM_TASKS), _number("SLURM_CPUS_PER_TASK")
    job = len(_cpus_up_to_launcher())
    if tasks > 1:  # Slurm's launcher runs outside the job, so its own CPUs say little.
        job = tasks * each or min(job, _number("SLURM_CPUS_ON_NODE") or job)
    return max(1, min(cpus_for_process(), int(min(job, cpu_quota() or math.inf) / ranks_on_machine())))


def ranks_on_machine() -> int:
    for variable in _LOCAL_RANK_COUNTS:
        if count := _number(variable):
            return count
    torch, world = sys.modules.get("torch"), _number("WORLD_SIZE")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        world = torch.distributed.get_world_size()
    if tasks := _number(_SLURM_TASKS):  # A task may have spawned ranks of its own.
        machines = _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1
        return max(tasks, world // machines)
    gpus: int = torch.cuda.device_count() if torch and world > 1 else 0
    return max(1, min(world, gpus or world))


def _cpus_up_to_launcher() -> set[int]:
    """Return the CPUs of the process that started the ranks, which are those of them all."""
    cpus = os.sched_getaffinity(0)
    mark = next(
        (name for name in (*_LOCAL_RANK_COUNTS, "LOCAL_RANK", _SLURM_TASKS) if name in os.environ), ""
    )
    with suppress(OSError, psutil.Error):
        ancestor = psutil.Process().parent()
        while ancestor is not None:
            cpus = cpus | os.sched_getaffinity(ancestor.pid)
            # A wrapper of one rank has the launcher's variables too, or is a shell with no other child.
            wraps_rank = mark in ancestor.environ() or (
                ancestor.name() in _SHELLS and len(ancestor.children()) == 1
            )
            ancestor = ancestor.parent() if wraps_rank else None
    return cpus


def _number(variable: str) -> int:
    """Return the number that a variable starts with, or 0. Slurm writes "4(x2)" for two machines of 4."""
    number = re.match(r"[0-9]{1,9}", os.environ.get(variable, ""))
    return int(number[0]) if number else 0
