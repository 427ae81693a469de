"""How many CPUs this rank may really use."""

import math
import os
import re
from contextlib import suppress

import torch
import torch.distributed as dist

from onecopy.memory.cgroups import cpu_quota

_LOCAL_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def cpus_for_process() -> int:
    return max(1, math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota() or math.inf)))


def cpus_for_rank() -> int:
    """Return this rank's share of the job's CPUs. A rank that is pinned to its own has them all."""
    job = os.sched_getaffinity(0)
    with suppress(OSError):
        job = job | os.sched_getaffinity(os.getppid())
    share = min(len(job), cpu_quota() or math.inf) / _ranks_on_machine()
    return max(1, min(cpus_for_process(), int(share)))


def _ranks_on_machine() -> int:
    for variable in _LOCAL_RANK_COUNTS:
        if count := re.match(r"[1-9][0-9]*", os.environ.get(variable, "")):  # Slurm writes "4(x2)".
            return int(count[0])
    if dist.is_available() and dist.is_initialized():
        return min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
    return 1
