"""The copies of a table in 4 ranks under torchrun, and their workers. Exits with 1 if a target is missed.

    python benchmarks/tables.py [--megabytes 400] [--worker-start fork] [KIND ...]

Each rank reads one Parquet file, or builds one matrix, and its worker reads every row. The figure is the
job's true total, less that of the same job with a table of 8 rows, over the size of one table.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from common import check, finish

import onecopy
from onecopy.cli.diagnostics.top.processes import measure

RANKS, ROW_BYTES, MOST_COPIES = 4, 20_000, 1.03
KINDS = "arrow", "once", "datasets", "frame", "sparse"


def write(path, rows):
    generator = np.random.default_rng(0)
    table = pa.table({"image": [generator.bytes(ROW_BYTES) for _ in range(rows)], "label": range(rows)})
    pq.write_table(table, path, row_group_size=1000, compression="none")


def load(kind, path):
    if kind == "sparse":
        import scipy.sparse

        rows, each = pq.read_metadata(path).num_rows, ROW_BYTES // 8
        columns, bounds = np.tile(np.arange(each, dtype="i4"), rows), np.arange(rows + 1, dtype="i4") * each
        return scipy.sparse.csr_array((np.ones(len(columns), "f4"), columns, bounds))
    table = pq.ParquetFile(path).read(use_threads=False)
    if kind == "datasets":
        import datasets

        return datasets.Dataset(table, fingerprint="benchmark")
    return table.to_pandas(use_threads=False) if kind == "frame" else table


def read_rows(table, pipe):
    for row in range(table.shape[0]):
        if isinstance(table, pa.Table):
            table["image"][row].as_py()
        else:
            table.iat[row, 0] if hasattr(table, "iat") else table[row : row + 1]
    pipe.send(None)
    pipe.recv()


def total_bytes(make, start):
    """Return the job's true total, once a worker of each rank has read what `make` gives."""
    import torch.distributed as dist

    table = make()
    context = multiprocessing.get_context(start)
    ours, theirs = context.Pipe()
    worker = context.Process(target=read_rows, args=(table, theirs))
    worker.start()
    theirs.close()
    ours.recv()
    dist.barrier()
    job = psutil.Process(os.getppid()).children(recursive=True)
    total = measure([process.pid for process in job]).total_bytes if dist.get_rank() == 0 else 0
    dist.barrier()
    ours.send(None)
    worker.join()
    return total


def rank(options):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for kind in [*options.kinds, "private"]:
        built_once = onecopy.once(load)

        def make(name, kind=kind, built_once=built_once):
            path = os.path.join(options.folder, name)
            if kind == "once":
                return built_once(kind, path)
            return load(kind, path) if kind == "private" else onecopy.share(load(kind, path))

        small = total_bytes(lambda: make("small"), options.worker_start)
        large = total_bytes(lambda: make("large"), options.worker_start)
        built_once.cache_clear()
        if dist.get_rank() == 0:
            print(kind, (large - small) / (options.megabytes * 10**6), flush=True)
    dist.destroy_process_group()


def main(options):
    with tempfile.TemporaryDirectory() as folder:
        write(os.path.join(folder, "small"), 8)
        write(os.path.join(folder, "large"), options.megabytes * 10**6 // ROW_BYTES)
        launcher = (
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={RANKS}",
        )
        command = [sys.executable, "-m", *launcher, __file__, *sys.argv[1:], "--folder", folder]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    copies = {kind: float(figure) for kind, figure in map(str.split, lines)}
    private = copies.pop("private")
    print(f"Copies of {options.megabytes} MB in {RANKS} ranks with a worker each ({options.worker_start})")
    print(f"       a private Arrow table: {private:.2f}")
    for kind, figure in copies.items():
        check(kind, f"{figure:.3f}, or {private / figure:.1f}x fewer", figure <= MOST_COPIES, MOST_COPIES)
    finish()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=KINDS, help=f"any of {', '.join(KINDS)}; all by default")
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--worker-start", choices=multiprocessing.get_all_start_methods(), default="fork")
    parser.add_argument("--folder", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (rank if options.folder else main)(options)
