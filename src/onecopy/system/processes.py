"""The user's other processes, as /proc shows them."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from onecopy.system.cgroups import is_frozen

WORKER_NAME = "pt_data_worker"  # of the processes of DataLoader and of ours, in `ps` and `onecopy top`
_PF_EXITING = 0x4


@cache
def boot_id() -> str:
    """Return what tells this machine from others, and this boot from earlier ones."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:  # Some sandboxes hide it.
        return os.uname().nodename


def own_pids() -> Iterator[int]:
    uid = os.geteuid()
    for name in os.listdir("/proc"):
        with suppress(OSError):
            if name.isdigit() and os.stat(f"/proc/{name}").st_uid == uid:
                yield int(name)


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Yield each descriptor's link and its target. A process that has gone or is hidden has none."""
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{number}"
            try:
                target = os.readlink(link)
            except FileNotFoundError:
                continue
            yield link, target


def files_open_for_writing(suffix: str) -> Iterator[str]:
    """Yield the real paths with a suffix that any of the user's processes may write to."""
    for pid in own_pids():
        for link, target in open_files(pid):
            with suppress(OSError):
                if target.endswith(suffix) and os.lstat(link).st_mode & stat.S_IWUSR:
                    yield target


def is_stopped(pid: int) -> bool:
    """Tell whether Ctrl-Z, a scheduler, a debugger or `docker pause` has suspended a process."""
    try:
        return stat_fields(f"/proc/{pid}")[0] in (b"T", b"t") or is_frozen(pid)
    except OSError:
        return False


def anyone_is_exiting() -> bool:
    """Tell whether a process is still giving back its memory, which for a large cache takes a while.

    It holds its locks meanwhile, but shows no descriptors. It need not be the process that a lock names,
    since children inherit the lock, and the thread at work need not be its first.
    """
    for pid in own_pids():
        with suppress(OSError):
            for task in os.listdir(f"/proc/{pid}/task"):
                fields = stat_fields(f"/proc/{pid}/task/{task}")
                if fields[0] != b"Z" and int(fields[6]) & _PF_EXITING:
                    return True
    return False


def stat_fields(folder: str) -> list[bytes]:
    """Return the fields of a process's or thread's `stat` file that follow the command's name."""
    return Path(folder, "stat").read_bytes().rpartition(b")")[2].split()


def is_worker() -> bool:
    """Tell whether this process is a loader's worker, without importing torch."""
    data = sys.modules.get("torch.utils.data")
    return hasattr(data, "get_worker_info") and data.get_worker_info() is not None  # type: ignore[union-attr]
