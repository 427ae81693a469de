"""Rows of 20 floats and a label: `Loader` against the stock `DataLoader` with no workers.

    python benchmarks/rows.py [ROWS ...]

Each figure is the CPU time of all threads, in the best of several shuffled epochs.
"""

import sys
import time

import torch
from common import check, finish
from torch.utils import data

import onecopy

BATCH_SIZES, CHECKED_BATCH_SIZE = (32, 128, 512, 4096), 512
WORKERS = 0, 2
TIMES_STOCK = 10


def microseconds_a_row(loader, seconds):
    best, deadline, epochs = float("inf"), time.monotonic() + seconds, 0
    while epochs < 2 or time.monotonic() < deadline:
        started, epochs = time.process_time(), epochs + 1
        for _ in loader:
            pass
        best = min(best, time.process_time() - started)
    return best / len(loader.dataset) * 1e6


def sources(plain):
    cached = onecopy.cache(plain, f"rows-{len(plain)}")
    onecopy.warm(cached, progress=False)
    return {
        "cached": cached,
        "plain": plain,
        "shared": data.TensorDataset(*map(onecopy.share, plain.tensors)),
        "split": data.random_split(plain, [0.9, 0.1])[0],
    }


def measure(rows):
    plain = data.TensorDataset(torch.randn(rows, 20), torch.randint(2, (rows,)))
    datasets = sources(plain)
    for batch_size in BATCH_SIZES:
        stock = microseconds_a_row(data.DataLoader(plain, batch_size, shuffle=True), 0.5)
        print(f"{rows:,} rows in batches of {batch_size}: DataLoader takes {stock:.2f} µs a row")
        for title, dataset in datasets.items():
            loaders = [onecopy.Loader(dataset, batch_size, True, num_workers=count) for count in WORKERS]
            ours = [microseconds_a_row(loader, 0.2) for loader in loaders]
            figure = "; ".join(
                f"{stock / each:.1f} times stock ({each:.2f} µs) with {count} workers"
                for each, count in zip(ours, WORKERS)
            )
            if batch_size == CHECKED_BATCH_SIZE:
                check(title, figure, stock >= TIMES_STOCK * max(ours), f"{TIMES_STOCK} times")
            else:
                print(f"       {title}: {figure}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for count in map(int, sys.argv[1:] or [6000, 100_000]):
        measure(count)
    finish()
