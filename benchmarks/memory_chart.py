"""Draw the chart in docs/memory.md: one epoch of a real DataLoader, without `share` and with it.

python benchmarks/memory_chart.py [FILE]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

import onecopy
from onecopy.cli.diagnostics.top.readings import Watch
from onecopy.memory.sizes import format_size

ROWS, WORKERS, BATCH_SIZE = 2_000_000, 4, 2000
RUNS = {"plain": ("A list of tuples", "#d55e00"), "shared": ("After onecopy.share(dataset)", "#0072b2")}


class Files:
    def __init__(self):
        self.rows = [(f"train/n{index % 1000:08d}/image_{index}.JPEG", index % 1000) for index in range(ROWS)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        path, label = self.rows[index]
        return len(path) + label


def train(run):
    """Print the share of the epoch that is done, and wait there for a reading."""
    from torch.utils.data import DataLoader

    dataset = onecopy.share(Files()) if run == "shared" else Files()
    sampler = np.random.default_rng(0).permutation(ROWS)  # shuffle=True would build a list of its own.
    loader = DataLoader(
        dataset, BATCH_SIZE, sampler=sampler, num_workers=WORKERS, multiprocessing_context="fork"
    )
    for step, _ in enumerate(loader):
        if step % 50 == 0 or step in (2, 5, 10, 20, 30, len(loader) - 1):
            print(step / (len(loader) - 1), flush=True)
            input()


def record(run):
    """Return (percent of the epoch, true total) at each stop."""
    points = []
    command = [sys.executable, "-W", "ignore", __file__, "train", run]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        watch = Watch(job.pid)
        for line in job.stdout:
            points.append((100 * float(line), watch.read().total_bytes))
            print(file=job.stdin, flush=True)
    return points


def draw(path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for run, (label, colour) in RUNS.items():
        percents, totals = zip(*record(run))
        axes.plot(percents, [total / 1e9 for total in totals], color=colour, linewidth=2.5)
        text, end = f"{label}: {format_size(totals[-1])}", (percents[-1], totals[-1] / 1e9)
        axes.annotate(text, end, (0, 7), textcoords="offset points", ha="right", color=colour, weight="bold")
        print(text)
    axes.set(xlabel="Share of one epoch (%)", ylabel="True total (GB)", xlim=(0, 100))
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set_title(
        f"{ROWS:,} (path, label) rows, read in shuffled order by {WORKERS} forked workers", loc="left"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(sys.argv[2])
    else:
        draw(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parents[1] / "docs" / "memory.png")
