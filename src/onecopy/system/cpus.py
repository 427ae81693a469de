"""How many CPUs this rank may really use."""

import math
import os
import sys
from contextlib import suppress

import psutil

from onecopy.system.cgroups import cpu_quota
from onecopy.system.launchers import LOCAL_SIZES, number

_SLURM_TASKS = "SLURM_STEP_TASKS_PER_NODE"
_SHELLS = ("sh", "bash", "dash", "zsh")


def cpus_for_process() -> int:
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota() or math.inf)))


def cpus_for_rank() -> int:
    """Return this rank's share of the job's CPUs. A rank that is pinned to its own has them all."""
    tasks, each = number(_SLURM_TASKS) or 0, number("SLURM_CPUS_PER_TASK") or 0
    job = len(_cpus_up_to_launcher())
    if tasks > 1:  # Slurm's launcher runs outside the job, so its own CPUs say little.
        job = tasks * each or min(job, number("SLURM_CPUS_ON_NODE") or job)
    return max(1, min(cpus_for_process(), int(min(job, cpu_quota() or math.inf) / ranks_on_machine())))


def ranks_on_machine() -> int:
    for variable in LOCAL_SIZES:
        if count := number(variable):
            return count
    torch, world = sys.modules.get("torch"), number("WORLD_SIZE") or 0
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        world = torch.distributed.get_world_size()
    if tasks := number(_SLURM_TASKS):  # A task may have spawned ranks of its own.
        machines = number("SLURM_STEP_NUM_NODES") or number("SLURM_NNODES") or 1
        return max(tasks, world // machines)
    gpus: int = torch.cuda.device_count() if torch and world > 1 else 0
    return max(1, min(world, gpus or world))


def _cpus_up_to_launcher() -> set[int]:
    """Return the CPUs of the process that started the ranks, which are those of them all."""
    cpus = os.sched_getaffinity(0)
    mark = next((name for name in (*LOCAL_SIZES, "LOCAL_RANK", _SLURM_TASKS) if name in os.environ), "")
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
