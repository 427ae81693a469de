"""Fails each rank that ends while gloo's threads still run.

Such a thread may ask for the GIL after Python has begun to end, which aborts the process in a rare run.
This check makes it every run.
"""

import atexit
import os
from contextlib import suppress
from pathlib import Path


@atexit.register
def _refuse_running_threads():
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            if "gloo_runloop" in (thread / "comm").read_text():
                os.write(2, b"gloo still runs: drop what holds the process group, then destroy it.\n")
                os._exit(1)
