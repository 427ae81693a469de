"""Shared lists beside their peers. Exits with 1 if a target is missed.

    python benchmarks/metadata.py [--rows 2000000] [--build-rows 20000000] [size] [workers] [build]

Each figure comes from a process of its own. `--clock cpu` leaves out the time spent waiting for a core,
and so also the Manager's own work.
"""

import argparse
import multiprocessing
import os
import pickle
import random
import sys
import tempfile
import time

import numpy as np
from common import check, in_own_process, status_bytes

import onecopy
from onecopy.cli.diagnostics.top.processes import measure

MB = 10**6
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
FOLDER_ROWS = 1300


def imagenet_rows(start, stop):
    for row in range(start, stop):
        label = row // FOLDER_ROWS
        folder = f"n{1440764 + label * 7919 % 12_000_000:08}"
        yield f"/data/imagenet/train/{folder}/{folder}_{row * 7919 % 100_000}.JPEG", label


def write_npy(folder, count, dtype="S56"):
    """Write a file of names and one of labels, in a stream."""
    files = os.path.join(folder, "names.npy"), os.path.join(folder, "labels.npy")
    with open(files[0], "wb") as names, open(files[1], "wb") as labels:
        streams = (names, np.dtype(dtype)), (labels, np.dtype("i8"))
        for stream, kind in streams:
            header = {"descr": kind.str, "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, count, 100_000):
            columns = zip(*imagenet_rows(start, min(start + 100_000, count)))
            for (stream, kind), column in zip(streams, columns):
                stream.write(np.array(column, kind))
    return files


def write_text(folder, count, separator):
    with open(file := os.path.join(folder, "list.txt"), "w") as stream:
        stream.writelines(f"{path}{separator}{label}\n" for path, label in imagenet_rows(0, count))
    return (file,)


class StringArray:
    def __init__(self, rows):
        self.paths, self.labels = map(np.array, zip(*rows))
        self.nbytes = self.paths.nbytes + self.labels.nbytes

    def __getitem__(self, index):
        return str(self.paths[index]), int(self.labels[index])


class PicklesInATensor:
    def __init__(self, rows):
        import torch

        pickles = [pickle.dumps(row, -1) for row in rows]
        self.bounds = torch.from_numpy(np.cumsum([0, *map(len, pickles)]))
        self.data = torch.frombuffer(bytearray().join(pickles), dtype=torch.uint8)
        self.nbytes = self.bounds.nbytes + self.data.nbytes

    def __getitem__(self, index):
        return pickle.loads(self.data[self.bounds[index].item() : self.bounds[index + 1].item()].numpy())


def size_and_lookup(kind, count, shuffled, clock):
    before = status_bytes("RssAnon")
    rows = list(imagenet_rows(0, count))
    as_objects = status_bytes("RssAnon") - before
    if shuffled:
        random.Random(0).shuffle(rows)
    with multiprocessing.get_context("spawn").Manager() as manager:
        makers = {"NumPy strings": StringArray, "pickles in a tensor": PicklesInATensor}
        table = {"onecopy": onecopy.share, "Python list": list, "Manager list": manager.list, **makers}[kind](
            rows
        )
        indices = random.Random(1).choices(range(count), k=2_000 if kind == "Manager list" else 100_000)
        assert all(table[index] == rows[index] for index in indices[:1000])
        passes = []
        for _ in range(5):
            started = CLOCKS[clock]()
            for index in indices:
                table[index]
            passes.append((CLOCKS[clock]() - started) / len(indices))
            indices = random.Random(len(passes) + 1).choices(range(count), k=len(indices))
        return getattr(table, "nbytes", as_objects) / count, sorted(passes)[2] * 1e6


def size(options):
    for shuffled, most_bytes in ((False, 20), (True, 48)):
        order = "in any order" if shuffled else "folder by folder"
        print(f"\n{options.rows:,} rows {order}\n{'':22}{'bytes a row':>20}{'µs a lookup':>22}")
        kinds = "onecopy", "Python list", "NumPy strings", "pickles in a tensor", "Manager list"
        results = [
            in_own_process(size_and_lookup, kind, options.rows, shuffled, options.clock) for kind in kinds
        ]
        our_bytes, our_time = results[0]
        for kind, (nbytes, micros) in zip(kinds, results):
            ratios = nbytes / our_bytes, micros / our_time
            print(f"{kind:22}{nbytes:11.1f} ({ratios[0]:5.1f}x){micros:12.2f} ({ratios[1]:6.2f}x)")
        yield check(f"a row, {order}", f"{our_bytes:.1f} bytes", our_bytes <= most_bytes, most_bytes)
        yield check(f"a random lookup, {order}", f"{our_time:.2f} µs", our_time <= 2, 2)


def read_all(table, count, by_key, answer):
    for index, (path, label) in enumerate(imagenet_rows(0, count)):
        row = table[path if by_key else index]
        assert (row == label) if by_key else (row[0] == path)
    assert not by_key or sum(map(bool, table)) == count
    answer.value = measure([os.getpid()]).usage[os.getpid()].own_bytes


def worker_bytes(count, method, by_key, shared):
    table = (dict if by_key else list)(imagenet_rows(0, count))
    table = onecopy.share(table) if shared else table
    context, sizes = multiprocessing.get_context(method), []
    # Less a worker that reads one row of a table of one, and so has imported the same modules.
    single = (dict if by_key else list)(imagenet_rows(0, 1))
    for arguments in ((onecopy.share(single) if shared else single, 1), (table, count)):
        answer = context.Value("q")
        worker = context.Process(target=read_all, args=(*arguments, by_key, answer))
        worker.start()
        worker.join()
        assert worker.exitcode == 0
        sizes.append(answer.value)
    return sizes[1] - sizes[0]


def workers(options):
    print(f"\nWhat a worker's own memory grows by as it reads each of {options.rows:,} rows")
    for method in ("fork", "spawn"):
        for by_key, name in enumerate(("list", "dict")):
            plain, shared = (
                in_own_process(worker_bytes, options.rows, method, by_key, shared) for shared in (False, True)
            )
            figure = f"{shared / MB:.1f} MB, where a Python {name} takes {plain / MB:.0f} MB"
            yield check(f"{name}, {method}", figure, shared < 2 * MB, "flat, under 2 MB")


def build_once(files, clock):
    started = CLOCKS[clock]()
    rows = onecopy.read_file_list(*files)
    seconds = CLOCKS[clock]() - started
    # The peak of all that is resident, libraries included, so an upper bound of what is private.
    return len(rows) / seconds, status_bytes("VmHWM"), status_bytes("RssAnon")


def build_by_hand(files, separator, clock):
    started = CLOCKS[clock]()
    if separator is None:
        rows = list(zip(np.load(files[0]).astype(str).tolist(), np.load(files[1]).tolist()))
    else:
        with open(files[0]) as lines:
            rows = [(path, int(label)) for path, label in (line.rsplit(separator, 1) for line in lines)]
    return len(rows) / (CLOCKS[clock]() - started)


def build(options):
    print(f"\nread_file_list of {options.build_rows:,} rows, beside a Python list of {options.rows:,}")
    formats = {".npy, bytes": "S56", ".npy, text": "U56", "text with spaces": " ", "CSV": ","}
    for name, detail in formats.items():
        write, separator = (write_npy, None) if name.startswith(".npy") else (write_text, detail)
        with tempfile.TemporaryDirectory() as folder:
            plain = in_own_process(
                build_by_hand, write(folder, options.rows, detail), separator, options.clock
            )
            rate, peak, left = in_own_process(
                build_once, write(folder, options.build_rows, detail), options.clock
            )
        yield check(name, f"{rate / 1e6:.2f} million rows/s, {rate / plain:.1f}x a list", rate >= 2e6, 2)
        figure = f"{peak / MB:.0f} MB at the peak, {left / MB:.0f} MB after"
        yield check(f"{name}, private memory", figure, peak < 1000 * MB and left < 96 * MB, "1000 and 96")


if __name__ == "__main__":
    sections = {"size": size, "workers": workers, "build": build}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help="size, workers or build; all by default")
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--build-rows", type=int, default=20_000_000)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    options = parser.parse_args()
    results = [met for name in options.sections or sections for met in sections[name](options)]
    sys.exit(not all(results))
