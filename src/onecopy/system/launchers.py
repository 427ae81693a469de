"""What launchers tell a process through its environment: its rank, and how many ranks there are."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import psutil


class Launcher(NamedTuple):
    """A launcher's name, and the variables that it sets."""

    name: str
    rank: str
    size: str = ""
    local_size: str = ""  # the ranks on this machine
    launch: tuple[str, ...] = ()  # Together, these tell one launch from another.


# Accelerate, Lightning and Ray Train set torchrun's variables too, and so do ranks that are started by hand.
_TORCHRUN = Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_OPEN_MPI = Launcher("MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_SLURM = Launcher("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", launch=("SLURM_JOB_ID", "SLURM_STEP_ID"))
# These start any program, and a later one may have started an earlier one, as srun does mpirun.
TASK_LAUNCHERS = (
    Launcher("MPI", "PMIX_RANK", launch=("PMIX_NAMESPACE",)),
    _OPEN_MPI._replace(launch=("OMPI_MCA_ess_base_jobid",)),
    _OPEN_MPI,
    Launcher("MPI", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    Launcher("MPI", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _SLURM,
)
LOCAL_SIZES = tuple(each.local_size for each in (_TORCHRUN, *TASK_LAUNCHERS) if each.local_size)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's numbers for a batch script and for the shell of salloc start here.


class Launch(NamedTuple):
    """This process's rank among several. A process group, once there is one, may count otherwise."""

    rank: int | None
    size: int
    told_by: tuple[str, ...]  # The variables, of which the first has the size.
    doubt: str = ""  # why it may be wrong to split work by these numbers

    def why_unsure(self) -> str:
        """Return `doubt`, or the one that it takes a look at other processes to find."""
        if self.doubt or not is_child_of_rank(*self.told_by):
            return self.doubt
        return "this process has only inherited its parent's rank"


def current_launch() -> Launch | None:
    """Return what the innermost launcher says. None stands for a process that runs alone."""
    tasks, size = _of_tasks(), number(_TORCHRUN.size)
    if not size:
        return tasks if tasks and tasks.size > 1 else None
    if size == 1:
        return None
    if (rank := number(_TORCHRUN.rank)) is not None and rank < size:
        return Launch(rank, size, (_TORCHRUN.size, _TORCHRUN.rank))
    if tasks and tasks.size == size:  # A batch script has exported WORLD_SIZE, so the tasks are one job.
        return tasks._replace(doubt="")
    # Lightning gives the processes that it starts no RANK. On the first machine, it is the local one.
    local = number("LOCAL_RANK")
    rank = local if local is not None and local < size else None
    doubt = "" if rank is not None and number("NODE_RANK") == 0 else "RANK does not say which one this is"
    return Launch(rank, size, (_TORCHRUN.size, "LOCAL_RANK"), doubt)


def _of_tasks() -> Launch | None:
    step = _of_slurm_step()
    for launcher in TASK_LAUNCHERS[:-1]:
        rank, size = number(launcher.rank), number(launcher.size)
        if rank is not None and size and rank < size:
            # srun sets PMI's variables too, whatever it runs. Only mpirun adds the local size.
            is_sruns = step and step[:2] == (rank, size) and not number(launcher.local_size)
            return step if is_sruns else Launch(rank, size, (launcher.size, launcher.rank))
    return step


def _of_slurm_step() -> Launch | None:
    """A batch script or a terminal is one process, although it is called task 0 of all that were granted."""
    rank, step = number(_SLURM.rank), number("SLURM_STEP_ID")
    variable = _SLURM.size if _SLURM.size in os.environ else "SLURM_NTASKS"
    size = number(variable)
    is_step = variable == _SLURM.size if step is None else step < _FIRST_SPECIAL_STEP
    if rank is None or not size or rank >= size:
        return None
    if rank == 0 and (not is_step or "SLURM_PTY_PORT" in os.environ):
        return None
    return Launch(rank, size, (variable, _SLURM.rank), "srun's tasks may be one job or independent runs")


def is_child_of_rank(*variables: str) -> bool:
    """Tell whether some variables were meant for a Python program above this one, and not for a shell."""
    for ancestor in ancestors_with(*variables):
        with suppress(psutil.Error):
            if os.path.basename(ancestor.exe()).startswith("python"):
                return True
    return False


def ancestors_with(*variables: str) -> Iterator[psutil.Process]:
    """Yield the parent, its parent and so on, while each was started with our values of some variables."""
    with suppress(psutil.Error):
        ancestor = psutil.Process().parent()
        while ancestor and (theirs := ancestor.environ()):
            if any(theirs.get(name) != os.environ.get(name) for name in variables):
                return
            yield ancestor
            ancestor = ancestor.parent()


def number(variable: str) -> int | None:
    """Return a variable's whole number, if it holds one. Slurm writes "4(x2),3" for several machines."""
    text = os.environ.get(variable, "").partition("(")[0].partition(",")[0]
    return int(text) if text.isdecimal() else None
