"""What `memoize` and a miss of `cache` cost, beside diskcache and a Manager dict.

    python benchmarks/memoize.py [hits] [misses] [copies] [many_keys] [--keys 10000000]
    python benchmarks/memoize.py warm --photos PHOTOS --disk 'COMMAND {} --' --network 'COMMAND {} --'

Without names it runs the first four. The COMMANDs are as for fill.py.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
from common import check, copy_photos, finish, status_bytes
from fill import IMAGES, cold, timed, wrappers_in

import onecopy

SAMPLES, RANKS = 2000, 4


class Arrays:
    def __init__(self, folder):
        self.paths, self.dtype = sorted(map(str, Path(folder).glob("*.npy"))), "uint8"

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])

    def load(self, path):
        return np.load(path).astype(self.dtype)

    def load_row(self, index):
        return self.load(self.paths[index])


def write_arrays(folder, count, nbytes):
    for number in range(count):
        np.save(f"{folder}/{number:05}.npy", np.full(nbytes, number % 256, np.uint8))
    return Arrays(folder)


def microseconds(function, items):
    started = time.perf_counter()
    deque(map(function, items), 0)
    return (time.perf_counter() - started) / len(items) * 1e6


def hits(_):
    import diskcache

    for nbytes in (3072, 150_528):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.Manager() as manager:
            source = write_arrays(folder, SAMPLES, nbytes)
            paths, indices = source.paths, range(SAMPLES)
            with tempfile.TemporaryDirectory(dir="/dev/shm") as in_ram:
                reads = {
                    "cache": (onecopy.cache(source, "arrays").__getitem__, indices),
                    "memoize, a function of a path": (onecopy.memoize(np.load), paths),
                    "memoize, a method of a path": (onecopy.memoize(source.load), paths),
                    "memoize, a method of an index": (onecopy.memoize(source.load_row), indices),
                    "diskcache in /dev/shm": (diskcache.Cache(in_ram).memoize()(np.load), paths),
                    "Manager dict": (manager.dict(dict(zip(paths, source))).__getitem__, paths),
                }
                rounds = [{name: microseconds(*read) for name, read in reads.items()} for _ in range(6)]
            best = {name: min(each[name] for each in rounds[1:]) for name in reads}
        for name, cost in best.items():
            what, more = f"a hit of {nbytes:,} bytes, {name}", cost - best["cache"]
            if name.startswith("memoize"):
                check(what, f"{cost:.1f} µs, {more:.1f} more than cache", more <= 15, "15 more")
            else:
                print(f"       {what}: {cost:.1f} µs")


class Framed:
    def __init__(self, rows):
        import pandas

        columns = {f"feature {number}": np.arange(rows) / 2 for number in range(10)}
        self.frame = pandas.DataFrame({"path": [f"{row}.jpg" for row in range(rows)], "label": 1, **columns})

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        return np.full(1000, index), index


def misses(_):
    source, added = Framed(200_000), []
    dataset = onecopy.cache(source, "framed")
    for start in range(1, 25_000, 5000):
        indices = range(start, start + 5000)
        added.append(microseconds(dataset.__getitem__, indices) - microseconds(source.__getitem__, indices))
    check("a miss of cache, with a large frame", f"{min(added):.0f} µs added", min(added) <= 100, 100)


def rank(folder):
    from torch.utils.data import DataLoader

    source = Arrays(folder)
    source.load = onecopy.memoize(source.load)
    for _ in range(2):
        deque(DataLoader(source, 16, shuffle=True, num_workers=2, multiprocessing_context="fork"), 0)
    print("done", flush=True)
    sys.stdin.read()


def shared_bytes(pids):
    """Add up the distinct memfds of onecopy's that some processes hold."""
    links = [link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()]
    files = [link.stat() for link in links if link.exists() and "memfd:onecopy" in os.readlink(link)]
    return sum({file.st_ino: file.st_blocks * 512 for file in files}.values())


def copies(_, nbytes=100_000):
    with tempfile.TemporaryDirectory() as folder:
        write_arrays(folder, SAMPLES, nbytes)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, __file__, "--rank", folder]
        environment = os.environ | {"ONECOPY_JOB": folder}
        ranks = [subprocess.Popen(command, env=environment, **pipes) for _ in range(RANKS)]
        assert all(process.stdout.readline() == b"done\n" for process in ranks)
        ratio = shared_bytes(process.pid for process in ranks) / (SAMPLES * nbytes)
        for process in ranks:
            process.communicate()
    check(f"{RANKS} ranks with 2 workers each", f"{ratio:.3f} copies", ratio <= 1.03, 1.03)


def many_keys(args):
    square, first = onecopy.memoize(lambda number: number * number), args.keys // 100
    microseconds(square, range(first))
    before = status_bytes("RssAnon")
    cost = microseconds(square, range(first, args.keys))
    growth, size = status_bytes("RssAnon") - before, shared_bytes([os.getpid()]) / args.keys
    figure = f"{growth / 1e6:.1f} MB more private memory; {cost:.0f} µs a miss, {size:.0f} shared bytes a key"
    check(f"from {first:,} to {args.keys:,} keys", figure, growth < 20e6, "flat")


def warm_files(root):
    import torch  # noqa: F401 (so that importing it is not timed)

    paths, read = sorted((root / "images").glob("*/*")), onecopy.memoize(Path.read_bytes)
    seconds = timed(lambda: read.warm(paths, progress=False))
    assert onecopy.stats(read).cached == IMAGES
    return {"seconds": seconds}


def warm(args):
    with tempfile.TemporaryDirectory() as scratch:
        files, whole = Path(scratch, "files"), Path(scratch, "whole")
        copy_photos(args.photos, files / "images", IMAGES, classes=30)
        whole.mkdir()
        (whole / "all.bin").write_bytes(b"".join(path.read_bytes() for path in files.rglob("*.jpg")))
        os.sync()
        for kind, wrapper in (wrappers_in(args) or {"local": ""}).items():
            limit = cold(wrapper, whole, "sequential")["seconds"]
            share = limit / cold(wrapper, files, script=__file__)["seconds"]
            check(f"{kind}: read.warm(paths)", f"{share:.0%} of the bandwidth", share >= 0.8, "80%")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["hits", "misses", "copies", "many_keys"])
    parser.add_argument("--keys", type=int, default=10_000_000)
    for name in ("--photos", "--disk", "--network"):
        parser.add_argument(name)
    args = parser.parse_args()
    for part in args.parts:
        {each.__name__: each for each in (hits, misses, copies, many_keys, warm)}[part](args)
    finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(sys.argv[2])
    elif sys.argv[1:2] == ["--job"]:
        print(json.dumps(warm_files(Path(os.environ["SLOWFS"]))))
    else:
        main()
