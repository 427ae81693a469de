"""The processes of a training job, and the part that each plays."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from onecopy.errors import ArgumentError
from onecopy.system.processes import WORKER_NAME, own_pids, stat_fields

_PF_FORKNOEXEC = 0x40
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK")
_HELPERS = ("multiprocessing.resource_tracker", "torch_shm_manager", "compile_worker", "wandb-core")
_FORKSERVER, _SPAWNED = "multiprocessing.forkserver", "multiprocessing.spawn"


@dataclass
class Process:
    pid: int
    parent_pid: int
    started: float
    name: str
    command: str
    forked: bool  # a Python forked without exec, which began with its parent's pages
    rank_variables: dict[str, str]  # from its environment, the most telling first
    role: str = "main"  # or launcher, rank, worker, helper, child
    depth: int = 0
    children: list["Process"] = field(default_factory=list)

    @property
    def rank(self) -> str | None:
        return next(iter(self.rank_variables.values()), None)

    def walk(self) -> Iterator["Process"]:
        stack = [self]
        while stack:
            yield (process := stack.pop())
            stack.extend(reversed(process.children))


def check_readable(pid: int) -> None:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            has_memory = bool(maps.read(1))
    except PermissionError:
        raise ArgumentError(
            f"permission to read the memory of process {pid} is denied: it belongs to {_owner(pid)}.",
            remedy="Run `onecopy top` as that user, and in the same container.",
        ) from None
    except OSError:
        raise ArgumentError(
            f"there is no process {pid}.", remedy="Run `onecopy top` without a PID to find your PyTorch jobs."
        ) from None
    if not has_memory:
        raise ArgumentError(
            f"process {pid} has ended, or is a thread of the kernel.", remedy="Give another PID."
        )


def pytorch_pids() -> list[int]:
    return [pid for pid in own_pids() if pid != os.getpid() and uses_pytorch(pid)]


def uses_pytorch(pid: int) -> bool:
    try:
        return b"/libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
    except OSError:
        return False


def trees(pids: list[int]) -> list[Process]:
    """Return the topmost of `pids`, each with its descendants. This process is left out."""
    children: dict[int, list[int]] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            children.setdefault(psutil.Process(pid).ppid(), []).append(pid)
    found: dict[int, Process] = {}
    queue = list(pids)
    for pid in queue:
        if pid not in found and pid != os.getpid() and (process := _inspect(pid)):
            found[pid] = process
            queue.extend(children.get(pid, ()))
    roots: list[Process] = []
    for _, process in sorted(found.items()):
        (found[process.parent_pid].children if process.parent_pid in found else roots).append(process)
    for root in roots:
        _assign_roles(root)
    return roots


def _inspect(pid: int) -> Process | None:
    try:
        process = psutil.Process(pid)
        flags = int(stat_fields(f"/proc/{pid}")[6])
        facts = process.as_dict(["ppid", "create_time", "name", "exe", "cmdline", "environ"])
    except (psutil.Error, OSError, IndexError):
        return None
    words, environment = facts["cmdline"] or [facts["name"] or ""], facts["environ"] or {}
    return Process(
        pid=pid,
        parent_pid=facts["ppid"],
        started=facts["create_time"],
        name=facts["name"] or "",
        command=" ".join([os.path.basename(words[0]), *words[1:]]),
        forked=bool(flags & _PF_FORKNOEXEC) and "python" in (facts["exe"] or ""),
        rank_variables={name: environment[name] for name in _RANK_VARIABLES if name in environment},
    )


def _assign_roles(root: Process) -> None:
    root.role = "worker" if root.name == WORKER_NAME else "main" if root.rank is None else "rank"
    for parent in root.walk():
        for child in parent.children:
            child.depth, child.role = parent.depth + 1, _role(child, parent)
    for parent in reversed(list(root.walk())):
        leads = any(child.role in ("rank", "launcher") for child in parent.children)
        # Lightning's rank 0 starts the others with its own command line, and trains as well.
        twins = any(child.role == "rank" and _is_twin(child, parent) for child in parent.children)
        if leads:
            parent.role = "rank" if twins else "launcher"


def _role(process: Process, parent: Process) -> str:
    if process.name == WORKER_NAME:
        return "worker"
    if any(word in process.command for word in _HELPERS):
        return "helper"
    if _FORKSERVER in process.command and not process.forked:
        return "helper"
    # Not the numbers alone: under srun, torchrun itself is number 0, as is the first rank that it starts.
    if process.rank_variables and process.rank_variables != parent.rank_variables:
        return "rank"
    if process.forked:
        return "rank" if any(child.name == WORKER_NAME for child in process.children) else "worker"
    if _SPAWNED in process.command:
        return "worker" if parent.role in ("rank", "worker") and parent.depth else "rank"
    return "child"


def _is_twin(child: Process, parent: Process) -> bool:
    def words(process: Process) -> list[str]:
        return [os.path.basename(word) for word in process.command.split()[1:]]

    return not child.forked and child.rank is not None and words(child) == words(parent)


def _owner(pid: int) -> str:
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).uids().real != os.getuid():
            return f"another user ({process.username()})"
    return "another user or container"
