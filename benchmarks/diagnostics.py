"""How right and how fast `onecopy top` and `audit` are. Exits with 1 if a target is missed.

    python benchmarks/diagnostics.py [total] [audit] [audit-time] [reading]

`total` compares with the whole machine's /proc/meminfo, so run it while nothing else starts or grows.
"""

import gc
import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

from common import check, kernel_bytes

import onecopy
from onecopy.memory.sizes import format_size

ROWS = 1_000_000


def top(pid, *flags):
    command = [sys.executable, *flags, "-m", "onecopy", "top", str(pid), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(done.stdout), done.stderr


class Samples:
    def __init__(self, count):
        self.names = [f"train/{index:09d}.jpg" for index in range(ROWS)]
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        import numpy as np

        return np.full(100_000, len(self.names[index]) + index % 200, np.uint8)


def train(processes, samples):
    """Hold a filled cache and a real DataLoader's workers, with their batches in flight."""
    from torch.utils.data import DataLoader

    dataset = onecopy.cache(Samples(samples), f"benchmark-{os.getpid()}")
    loader = DataLoader(dataset, batch_size=8, num_workers=processes - 1, persistent_workers=True)
    for _ in loader:
        pass
    next(iter(loader))
    print(flush=True)
    sys.stdin.read()


@contextmanager
def job(processes, samples):
    command = [sys.executable, "-W", "ignore", __file__, "train", str(processes), str(samples)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        if not process.stdout.readline():
            sys.exit("The job did not start.")
        yield process.pid


def total():
    before = kernel_bytes()
    with job(8, 8000) as pid:
        expected = kernel_bytes() - before
        reading, _ = top(pid)
    error = reading["total_bytes"] / expected - 1
    what = f"top's total, {len(reading['processes'])} processes and {len(reading['caches'])} cache"
    figure = f"{format_size(reading['total_bytes'])} against {format_size(expected)}, {error:+.1%}"
    return check(what, figure, abs(error) <= 0.05, "within 5%")


def reading():
    with job(64, 1000) as pid:
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            count = len(top(pid)[0]["processes"])
            seconds.append(time.perf_counter() - start)
        imported = {line.split("|")[-1].strip() for line in top(pid, "-X", "importtime")[1].splitlines()}
    middle = sorted(seconds)[1]
    fast = check(
        f"`top --json`, {count} processes, start to exit", f"{middle:.2f} s", middle < 1, "under 1 s"
    )
    return check("top imports torch", "torch" in imported, "torch" not in imported, "False") and fast


def path(index):
    return f"train/n{index % 1000:08d}/image_{index}.JPEG"


def frame(dtype):
    import pandas as pd

    columns = {"path": [path(index) for index in range(ROWS)], "id": [hex(index) for index in range(ROWS)]}
    return pd.DataFrame(columns, dtype=dtype)


TABLES = {
    "list of tuples": lambda: [(path(index), index % 1000) for index in range(ROWS)],
    "list of dicts": lambda: [
        {"path": path(index), "label": index % 1000, "box": [index / 3, index / 7, 8.0, 8.0]}
        for index in range(ROWS)
    ],
    "dict": lambda: {path(index): index for index in range(ROWS)},
    "frame of Python strings": lambda: frame(object),
    "frame of Arrow strings": lambda: frame("string[pyarrow]"),
}


def heap_bytes():
    import ctypes

    import pyarrow

    gc.collect()
    pyarrow.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def weigh(kind):
    import pandas as pd

    pd.DataFrame({"warm": pd.Series(["up"], dtype="string[pyarrow]")})
    before = heap_bytes()
    dataset = SimpleNamespace(table=TABLES[kind]())
    measured = heap_bytes() - before
    return onecopy.audit(dataset).findings[0].nbytes, measured


def audit():
    results = []
    for kind in TABLES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            estimate, measured = pool.submit(weigh, kind).result()
        error = estimate / measured - 1
        figure = f"{format_size(estimate)} against {format_size(measured)}, {error:+.1%}"
        results.append(check(f"audit of a {kind}", figure, abs(error) <= 0.25, "within 25%"))
    return all(results)


def audit_time():
    rows = [(path(index), index % 1000) for index in range(10 * ROWS)]
    dataset = SimpleNamespace(rows=rows, labels=dict(rows))
    start = time.perf_counter()
    onecopy.audit(dataset)
    seconds = time.perf_counter() - start
    return check(
        "audit of a list and a dict of 10 million rows", f"{seconds:.2f} s", seconds < 5, "under 5 s"
    )


BENCHMARKS = {"total": total, "audit": audit, "audit-time": audit_time, "reading": reading}

if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(*map(int, sys.argv[2:]))
    elif set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(__doc__)
    else:
        results = [BENCHMARKS[name]() for name in sys.argv[1:] or BENCHMARKS]
        sys.exit(not all(results))
