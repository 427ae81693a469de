"""Ranks from torchrun get one list of rows, and the RAM of them all is reported.

    python benchmarks/huge_list.py [--rows 200000000] [--ranks 8] [--npy FOLDER]

The rows come from a generator under `once` or, with `--npy`, from two files of 64 bytes a row, which are
written in FOLDER first and removed afterwards.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack

from common import in_own_process, status_bytes
from metadata import imagenet_rows, size_and_lookup, write_npy

import onecopy
from onecopy.cli.diagnostics.top.processes import measure as measure_ram
from onecopy.memory.sizes import format_size

LOOKUPS = 200_000


def run_rank(count, files):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    idle = measure_ram(pids).total_bytes
    dist.barrier()
    started = time.perf_counter()
    rows = onecopy.read_file_list(*files) if files else onecopy.once(imagenet_rows)(0, count)
    seconds = time.perf_counter() - started
    draw = random.Random(dist.get_rank())
    assert len(rows) == count
    for index in draw.choices(range(count), k=LOOKUPS):
        assert rows[index] == next(imagenet_rows(index, index + 1))
    dist.barrier()
    if dist.get_rank() == 0:
        total, indices = measure_ram(pids).total_bytes, draw.choices(range(count), k=LOOKUPS)
        started = time.perf_counter()
        for index in indices:
            rows[index]
        micros = (time.perf_counter() - started) / LOOKUPS * 1e6
        print(
            f"{count:,} rows, {len(pids)} ranks, ready after {seconds:.1f} s\n"
            f"the list: {format_size(rows.nbytes)}, {rows.nbytes / count:.1f} bytes a row, "
            f"{micros:.2f} µs a random lookup\n"
            f"total RAM of all ranks: {format_size(total)}, of which {format_size(idle)} before the list\n"
            f"page tables of one rank, not in that total: {format_size(status_bytes('VmPTE'))}",
            flush=True,
        )
    dist.barrier()
    dist.destroy_process_group()


def launch(options):
    with ExitStack() as stack:
        files = ()
        if options.npy:
            files = write_npy(stack.enter_context(tempfile.TemporaryDirectory(dir=options.npy)), options.rows)
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"]
        subprocess.run([sys.executable, *torchrun, __file__, f"--rows={options.rows}", *files], check=True)
    row_bytes, _ = in_own_process(size_and_lookup, "Python list", 1_000_000, False, "wall")
    print(
        f"a Python list in each rank, scaled from a million rows of {row_bytes:.0f} bytes: "
        f"{format_size(row_bytes * options.rows * options.ranks)}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=200_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--npy", metavar="FOLDER")
    parser.add_argument("files", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    run_rank(options.rows, options.files) if "LOCAL_RANK" in os.environ else launch(options)
