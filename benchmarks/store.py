"""Copies in RAM, the time of a hit, the sampler, and growth with size.

    python benchmarks/store.py [copies] [hits] [sampler] [scaling]

`copies` reads the whole machine's /proc/meminfo, so run it while nothing else starts or grows.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections import deque
from contextlib import ExitStack
from functools import partial, reduce

import numpy as np
import torch
from common import check, finish, in_own_process, kernel_bytes, status_bytes
from PIL import Image
from torch.utils import data

import onecopy

SAMPLE_BYTES = 256 * 256 * 3


class Arrays:
    def __init__(self, length, nbytes=SAMPLE_BYTES, as_tensor=False):
        self.length, self.nbytes, self.as_tensor = length, nbytes, as_tensor

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        array = np.full(self.nbytes, index % 251, np.uint8)
        return torch.from_numpy(array) if self.as_tensor else array, index


def rank_main(way, length, rank):
    source = Arrays(length)
    dataset = (
        onecopy.cache(source, "benchmark-copies") if way == "onecopy" else [source[i] for i in range(length)]
    )
    sampler = onecopy.DistributedSampler(dataset, 4, rank)
    loader = data.DataLoader(dataset, 8, sampler=sampler, num_workers=2, persistent_workers=True)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        deque(loader, 0)
        print(flush=True)
        sys.stdin.readline()


def job_bytes(way, length):
    """Return the RAM after each epoch of four ranks, and what is left after killing them all."""
    before, readings = kernel_bytes(), []
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
        pipes["env"] = os.environ | {"ONECOPY_JOB": f"benchmark {os.getpid()}"}
        commands = ([sys.executable, __file__, "rank", way, str(length), str(rank)] for rank in range(4))
        ranks = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for epoch in range(3):
            for rank in ranks if epoch else ():
                os.write(rank.stdin.fileno(), b"\n")
            for rank in ranks:
                rank.stdout.readline()
            readings.append(kernel_bytes() - before)
        for rank in ranks:
            os.killpg(rank.pid, 9)
    return readings, kernel_bytes() - before


def copies(small=1000, large=13_000):
    for way in ("list", "onecopy"):
        (less, _), (more, left) = job_bytes(way, small), job_bytes(way, large)
        count = (more[-1] - less[-1]) / ((large - small) * SAMPLE_BYTES)
        if way == "list":
            print(f"       a Python list per rank: {count:.3f} copies")
            continue
        check("copies", f"{count:.3f}", count <= 1.03, 1.03)
        growth = (more[2] - more[1]) / (large * SAMPLE_BYTES)
        check("growth in the last epoch", f"{growth:+.2%} of a copy", growth < 0.01, "none, within 1%")
        check(
            "left after kill -9", f"{left / 1e6:+.1f} MB", left < 20e6, "nothing, within the counters' 20 MB"
        )


def hits():
    import lmdb

    for nbytes, as_tensor in (
        (size, kind) for size in (50_000, 200_000, 1_000_000) for kind in (False, True)
    ):
        source = Arrays(400_000_000 // nbytes, nbytes, as_tensor)
        dataset, fd = onecopy.cache(source, "benchmark-hits"), os.memfd_create("bare")
        with (
            tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
            lmdb.open(folder, map_size=2**31) as database,
        ):
            with database.begin(write=True) as writer:
                for index in range(len(source)):
                    os.write(fd, np.asarray(dataset[index][0]))
                    writer.put(b"%d" % index, pickle.dumps(source[index], 5))
                    writer.put(b"usual %d" % index, pickle.dumps(source[index]))
            with database.begin(buffers=True) as reader:
                times = best_times(
                    np.random.permutation(len(source)).tolist(),
                    onecopy=dataset.__getitem__,
                    pread=lambda index, fd=fd, nbytes=nbytes: os.pread(fd, nbytes, index * nbytes),
                    lmdb_usual=partial(usual_lmdb_read, database),
                    lmdb=lambda index, reader=reader: pickle.loads(reader.get(b"%d" % index)),
                )
        os.close(fd)
        what = f"a hit on {nbytes // 1000} kB, {'tensor' if as_tensor else 'array'}"
        figures = ", ".join(f"{name} {micros:.1f}" for name, micros in times.items()) + " µs"
        check(what, figures, times["onecopy"] <= 1.5 * times["pread"] + 10, "1.5 times pread + 10 µs")
        check(
            f"{what}, tuned LMDB's time over ours",
            f"{times['lmdb'] / times['onecopy']:.2f}",
            times["lmdb"] > times["onecopy"],
            1,
        )


def usual_lmdb_read(database, index):
    """As datasets are commonly written. The other LMDB read is tuned: one transaction, and no extra copy."""
    with database.begin() as reader:
        return pickle.loads(reader.get(b"usual %d" % index))


def best_times(indices, **reads):
    best = dict.fromkeys(reads, float("inf"))
    for _ in range(7):
        for name, read in reads.items():
            started = time.perf_counter()
            deque(map(read, indices), 0)
            best[name] = min(best[name], (time.perf_counter() - started) / len(indices) * 1e6)
    return best


def epoch_seconds(kind, length):
    started = time.perf_counter()
    deque(kind(range(length), 8, 3), 0)
    return time.perf_counter() - started


def sampler():
    kind, started = onecopy.DistributedSampler, time.perf_counter()
    next(iter(kind(range(200_000_000), 8, 3)))
    first = time.perf_counter() - started
    check("first index of 200 million", f"{first * 1e3:.1f} ms", first <= 0.01, "10 ms")
    tracemalloc.start()
    epoch_seconds(kind, 200_000_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    check("peak over an epoch of 200 million", f"{peak / 1e6:.1f} MB", peak < 16e6, "16 MB")
    ours, theirs = (
        min(epoch_seconds(each, 20_000_000) for _ in range(3)) for each in (kind, data.DistributedSampler)
    )
    check(
        "rate at 20 million, over torch's",
        f"{theirs / ours:.1f} times ({ours:.2f} s, {theirs:.2f} s)",
        theirs >= 4 * ours,
        4,
    )


def fill_and_read(length, nbytes):
    dataset = onecopy.cache(Arrays(length, nbytes), "benchmark-scaling")
    before, started = status_bytes("RssAnon"), time.perf_counter()
    for _ in range(2):
        deque(map(dataset.__getitem__, onecopy.DistributedSampler(dataset)), 0)
    return time.perf_counter() - started, onecopy.stats(dataset).nbytes + status_bytes("RssAnon") - before


def one_large_sample(nbytes):
    """Out of the same 3 GB at any size, since a machine's first free pages are cheaper than the rest."""
    count = 3 * 10**9 // nbytes
    return [total / count for total in fill_and_read(count, nbytes)]


def load_photos(pixels):
    """Memory is the growth of the peak, since an image is decoded whole before it is resized."""
    side = round(pixels**0.5)
    with tempfile.TemporaryDirectory() as root:
        in_own_process(write_photos, root, side)
        dataset = onecopy.ImageFolder(root, size=256)
        before, started = status_bytes("VmHWM"), time.perf_counter()
        deque(map(dataset.__getitem__, range(len(dataset))), 0)
        return time.perf_counter() - started, status_bytes("VmHWM") - before


def write_photos(root, side):
    os.mkdir(f"{root}/class")
    Image.effect_noise((side // 8, side // 8), 60).resize((side, side)).convert("RGB").save(f"{root}/one.jpg")
    for number in range(10):
        os.link(f"{root}/one.jpg", f"{root}/class/{number}.jpg")


def share_nested(depth):
    rows = [reduce(lambda inner, level: [inner, level], range(depth), row) for row in range(100_000)]
    share, started = onecopy.share, time.perf_counter()
    deque(shared := share(rows), 0)
    return time.perf_counter() - started, shared.nbytes


def scaling():
    """Ten times ImageNet's length, a large sample's size, a camera's pixels and a deep row's nesting."""
    for what, function, usual, tenfold in (
        ("samples", fill_and_read, (1_300_000, 64), (13_000_000, 64)),
        ("bytes a sample", one_large_sample, (10**6,), (10**7,)),
        ("pixels an image", load_photos, (8_000_000,), (80_000_000,)),
        ("nesting", share_nested, (9,), (90,)),
    ):
        (seconds, nbytes), (more_seconds, more_bytes) = (
            in_own_process(function, *size) for size in (usual, tenfold)
        )
        times, room = more_seconds / seconds, more_bytes / nbytes
        check(
            f"ten times the {what}",
            f"{times:.1f} times the time ({seconds:.3g} s), {room:.1f} the memory ({nbytes / 1e6:.1f} MB)",
            max(times, room) <= 15,
            "linear, 15",
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["rank"]:
        rank_main(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    for name in sys.argv[1:] or ["copies", "hits", "sampler", "scaling"]:
        {"copies": copies, "hits": hits, "sampler": sampler, "scaling": scaling}[name]()
    finish()
