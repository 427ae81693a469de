"""Files that the user's objects hold open: where they lie, and their positions after a fork."""

import fcntl
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter, methodcaller

from onecopy.system.locks import reopen
from onecopy.system.processes import is_worker

_FILE_NAMES: list[Callable[[object], str | bytes]] = [
    *map(attrgetter, ("file.filename", "zip.filename", "fileobj.name", "filename")),
    methodcaller("path"),
]
_done: set[int] = set()  # PIDs, since a forked child inherits it


def file_behind(handle: object) -> str | None:
    """Return the path of an open file, archive or database."""
    for read in [attrgetter("name")] if issubclass(type(handle), io.IOBase) else _FILE_NAMES:
        with suppress(Exception):
            return os.fsdecode(read(handle))
    return None


def unshare_positions() -> None:
    """Give this process a position of its own in each file that it has open for reading alone.

    Forked processes share one, so a `seek` in one worker makes another's `read` return a wrong sample.
    Only a process's first call acts. Make it while no other thread opens or closes such files.
    """
    if os.getpid() in _done:
        return
    _done.add(os.getpid())
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.fstat(fd).st_mode):
                position = os.lseek(fd, 0, os.SEEK_CUR)
                own = reopen(fd, flags & ~os.O_NOFOLLOW)
                try:
                    os.lseek(own, position, os.SEEK_SET)
                    os.dup2(own, fd, os.get_inheritable(fd))
                finally:
                    os.close(own)


def unshare_positions_in_worker() -> None:
    """Do as `unshare_positions`, if this process is a `DataLoader`'s worker."""
    if is_worker():
        unshare_positions()
