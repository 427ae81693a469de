"""Giving the memory of an original back to the system, once it has been dropped.

Arrow's allocator and `malloc` keep what is freed for later use. A rank would hold its private copy for good.
"""

import ctypes
import gc
import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress

from onecopy.attributes import attributes

LEAST_FREED_BYTES = 1 << 20  # Trimming takes milliseconds.
_LAST_ATTRIBUTES = 4  # They are dropped in order.

_due: set[int] = set()  # the PID that has more to trim


def trim() -> None:
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def trim_after(originals: Iterable[object]) -> None:
    """Trim when each is dropped. An object is reported before its contents go, so watch those as well."""
    for original in originals:
        for value in (original, *list(attributes(original).values())[-_LAST_ATTRIBUTES:]):
            with suppress(TypeError):  # It takes no weak reference.
                weakref.finalize(value, _on_drop, os.getpid()).atexit = False


def _on_drop(pid: int) -> None:
    if pid == os.getpid() and not sys.is_finalizing():  # A forked worker would copy the pages that it trims.
        trim()
        _due.add(pid)
        if _trim_if_due not in gc.callbacks:
            gc.callbacks.append(_trim_if_due)


def _trim_if_due(phase: str = "stop", details: object = None) -> None:
    """Catch what went just after the last report, at the next collection or fork."""
    if _due and phase == "stop" and not sys.is_finalizing():
        with suppress(KeyError):  # It is due in the parent, or another thread has come first.
            _due.remove(os.getpid())
            trim()


os.register_at_fork(before=_trim_if_due)
