"""Which launch this process is a rank of, told without a collective.

A mistake must cost a copy, never a sample. So in doubt a process is a job of its own, and a launch's name is
never trusted alone: see the seats in scope.py.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from onecopy.system.launchers import TASK_LAUNCHERS, ancestors_with, is_child_of_rank, number
from onecopy.system.processes import is_worker, stat_fields

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK")
_RUN_VARIABLES = ("WORLD_SIZE", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_RENDEZVOUS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", *_RUN_VARIABLES)
_MOST_LOCAL_RANKS = 64

_inherited_group: object = None  # Its connection to the store is the parent's.


class Job(NamedTuple):
    token: str  # the same in all of its ranks
    label: str  # for `onecopy ls`
    rank: int | None  # None where any number of processes may join


def jobs() -> list[Job]:
    """Return what this process may be a rank of, the surest first. Ranks need not all know the same yet."""
    if name := os.environ.get("ONECOPY_JOB"):
        return [Job(f"named {name}", name[:100], None)]
    if serves_parent():
        return [job_of_process(os.getppid())]
    launch = of_spawn() or _of_rendezvous() or _of_launcher()
    return [job for job in (_of_group(launch), launch) if job] or [job_of_process(os.getpid())]


def job_of_process(pid: int) -> Job:
    return Job(f"process {pid} {_start_of(pid)}", f"PID {pid}", None)


def is_importing_parent() -> bool:
    """Tell whether this is a spawned child that runs the top of its parent's modules again."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def serves_parent() -> bool:
    return is_worker() or is_importing_parent()


def is_sent_whole(definition: object) -> bool:
    """Tell a `__reduce__` whether a name will not do: Ray's ranks get the script's code by cloudpickle."""
    return definition.__module__ == "__main__" and "cloudpickle" in sys._getframe(2).f_code.co_filename


def forerunners() -> list[int]:
    """Return the processes whose calls this one repeats, and which have therefore made them already."""
    with suppress(psutil.Error):
        parent = psutil.Process(os.getppid())
        if serves_parent():
            is_server = any("multiprocessing.forkserver" in word for word in parent.cmdline())
            return [parent.pid, parent.ppid()] if is_server else [parent.pid]
        # Lightning's rank 0 starts the others as copies of itself, and gives them no RANK.
        given = psutil.Process().environ()
        is_copy = given.get("LOCAL_RANK", "0") != "0" and "RANK" not in given
        script = os.path.basename("".join(sys.argv[:1]).removesuffix("/__main__.py")).removesuffix(".py")
        if is_copy and _of_rendezvous() and any(script in word for word in parent.cmdline()):
            return [parent.pid]
    return []


def group_store() -> tuple[Any, int] | None:
    """Return the store of this process's own group, and its rank there, if there are other ranks."""
    if (group := _default_group()) is None or group is _inherited_group or group.size() < 2 or is_worker():
        return None
    from onecopy.system.torch_internals import process_group_store

    return process_group_store(group), group.rank()


def _default_group() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist and hasattr(dist, "group") and dist.is_initialized() else None


def _of_group(launch: Job | None) -> Job | None:
    with suppress(RuntimeError):  # The rank that serves the store has ended.
        if found := group_store():
            token = found[0].compare_set("onecopy/job", "", os.urandom(16).hex()).decode()
            return Job(f"group {token}", launch.label if launch else f"process group {token[:6]}", found[1])
    return None


def _of_rendezvous() -> Job | None:
    """torchrun, Accelerate, Lightning, Ray Train, and ranks that are started by hand."""
    address, port, *run = (os.environ.get(name) for name in _RENDEZVOUS_VARIABLES)
    rank, local, node = (number(name) for name in _RANK_VARIABLES)
    if local is not None and rank is None:
        rank = local + _MOST_LOCAL_RANKS * (node or 0)
    if not (address and port) or rank is None or is_child_of_rank(*_RENDEZVOUS_VARIABLES, *_RANK_VARIABLES):
        return None
    if os.environ.get("GROUP_WORLD_SIZE") == "1":  # One torchrun has started them all.
        run.append(_starter("TORCHELASTIC_RUN_ID").token)
    return Job(f"rendezvous {address} {port} {run}", f"ranks at {address}:{port}", rank)


def _of_launcher() -> Job | None:
    for launcher, variable, _, _, names in TASK_LAUNCHERS:
        launch = [os.environ.get(name, "") for name in names]
        if (rank := number(variable)) is not None and all(launch):
            if is_child_of_rank(variable, *names):
                return None
            if not launch:  # The launcher's own process then stands for it.
                starter = _starter(variable)
                return Job(f"{launcher} {starter.token}", f"{launcher}, {starter.label}", rank)
            return Job(f"{launcher} {launch}", f"{launcher} {'.'.join(launch)}", rank)
    return None


def of_spawn() -> Job | None:
    """`torch.multiprocessing.spawn` numbers its processes in a row, and gives each its rank."""
    process: Any = multiprocessing.current_process()
    target, parent = getattr(process, "_target", None), multiprocessing.parent_process()
    if getattr(target, "__module__", None) != "torch.multiprocessing.spawn" or not (parent and parent.pid):
        return None
    starter, rank = job_of_process(parent.pid), process._args[1]
    return Job(f"spawn {starter.token} {process._identity[-1] - rank}", f"ranks of {starter.label}", rank)


def _starter(variable: str) -> Job:
    """Return the process that gave this one a variable, perhaps through shells."""
    pid = os.getppid()
    with suppress(psutil.Error):
        for shell in ancestors_with(variable):
            pid = shell.ppid()
    return job_of_process(pid)


def _start_of(pid: int) -> str:
    """Return what tells a process from another with its number, before it or in another container."""
    with suppress(OSError):
        return f"{stat_fields(f'/proc/{pid}')[19].decode()} {os.readlink('/proc/self/ns/pid')}"
    return ""


def _after_fork() -> None:
    global _inherited_group
    _inherited_group = _default_group()


os.register_at_fork(after_in_child=_after_fork)
