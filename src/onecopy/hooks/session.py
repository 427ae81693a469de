"""What a process holds while the hooks are in: the cache, and the loops that it will report on.

1. The cache is opened for the first pass, before its workers start, and held until the session ends.
2. A forked child keeps the cache, and reports only on loops of its own.
3. Nothing here raises. What goes wrong is said once, and the program goes on as it would alone.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from onecopy import errors
from onecopy.hooks.options import Options
from onecopy.readers import reading
from onecopy.text import printable

if TYPE_CHECKING:
    from onecopy.hooks.loops import Loop
    from onecopy.readers.file_cache import FileCache

current: Session | None = None

_said: set[str] = set()


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.has_failed = False
        self.loops: dict[object, Loop] = {}
        self.is_reporter = True  # Of a job's ranks, only the first is.
        self._files: FileCache | None = None
        self._placement: object = None

    def files(self) -> FileCache:
        from onecopy.memory.segments.placement import Placement
        from onecopy.readers.file_cache import FileCache

        placement = Placement(self.options.max_bytes, self.options.keep, self.options.directory)
        if self._files is None or placement != self._placement:
            self._files = None  # An equal cache that is still open would keep its old limit.
            self._files, self._placement = FileCache("run", placement), placement
        return self._files

    def add(self, key: object, loop: Loop) -> None:
        if not self.loops:
            from multiprocessing.util import Finalize

            # Unlike atexit, this also runs in the ranks of `mp.spawn`, and never in a forked worker.
            Finalize(None, self.report, exitpriority=1)
        self.loops[key] = loop

    def report(self) -> None:
        loops, self.loops = list(self.loops.values()), {}
        if loops and self._files is not None and self.is_reporter and not self.options.quiet:
            with suppress(Exception):  # stderr may be closed by now.
                from onecopy.hooks.report import report

                sys.stderr.write(report(loops, self._files))
                sys.stderr.flush()

    def close(self) -> None:
        self.report()
        if self._files is not None:
            self._files.close()
            self._files = None


def begin(options: Options) -> None:
    global current
    current, errors.may_warnings_raise = current or Session(options), False
    if options != current.options:
        current.options, current.has_failed = options, False
    reading.placement_of_run = {name: value for name, value in vars(options).items() if name != "quiet"}


def end() -> None:
    global current
    ended, current = current, None
    if ended is not None:
        ended.close()
    reading.placement_of_run = {}
    errors.may_warnings_raise = True


def say(message: str) -> None:
    """Warn once. A worker's news may still arrive after the session, and must not raise then either."""
    if message not in _said:
        _said.add(message)
        with suppress(Exception):
            errors.warn(message)


def fault_message(what: str, error: Exception) -> str:
    cause = printable(f"{type(error).__name__}: {error}").removesuffix(".")
    return f"onecopy {what}, so data is loaded as it would be without it. {cause}."


def fault(what: str, error: Exception) -> None:
    """Leave all later passes alone."""
    if current is not None:
        current.has_failed = True
    say(fault_message(what, error))


def _after_fork() -> None:
    if current is not None:
        current.loops = {}


os.register_at_fork(after_in_child=_after_fork)
