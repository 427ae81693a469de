"""How much RAM a load takes on its way.

Its result does not tell: one that computes in int64 and returns bytes takes nine times what it returns.
"""

from __future__ import annotations

import mmap
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onecopy.system.stalls import stand_aside

_SECONDS_BETWEEN_LOOKS = 0.02  # Touching enough memory to matter takes longer.


def peak_of_worker() -> int:
    """Return what this process has held since the last call, beyond what it holds now."""
    with suppress(OSError, ValueError):
        peak, now = map(int, re.findall(rb"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_bytes()))
        Path("/proc/self/clear_refs").write_text("5")
        return (peak - now) * 1024
    return 0


class Footprints:
    """Measures loads in the user's own process, where the kernel's record of the peak is not ours to reset.

    A thread looks at the process's size while any load runs, and reports each load's share of the growth.
    """

    def __init__(self, report: Callable[[int], None]) -> None:
        self._report: Callable[[int], None] | None = report
        self._sizes_before: dict[int, int] = {}  # by the thread that loads
        self._is_loading = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._statm = -1

    @contextmanager
    def measuring(self) -> Iterator[None]:
        with self._lock:
            if self._report is not None:
                if self._thread is None:
                    self._statm = os.open("/proc/self/statm", os.O_RDONLY)
                    self._thread = threading.Thread(
                        target=self._watch, name="onecopy-footprints", daemon=True
                    )
                    self._thread.start()
                self._sizes_before[threading.get_ident()] = self._private_bytes()
                self._is_loading.set()
        try:
            yield
        finally:
            self._sizes_before.pop(threading.get_ident(), None)

    def close(self) -> None:
        with self._lock:
            self._report = None
            self._is_loading.set()
            if self._statm >= 0:
                os.close(self._statm)
                self._statm = -1

    def _watch(self) -> None:
        stand_aside()
        while self._is_loading.wait():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            with self._lock:
                if self._report is None:
                    return
                if before := list(self._sizes_before.values()):
                    self._report((self._private_bytes() - min(before)) // len(before))
                else:
                    self._is_loading.clear()

    def _private_bytes(self) -> int:
        _, resident, shared, *_ = os.pread(self._statm, 256, 0).split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
