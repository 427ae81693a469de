"""`onecopy.open`: how many copies of a file 4 ranks hold, and how fast it reads beside Python's `open`.

python benchmarks/files.py [FOLDER_ON_A_DISK]
"""

import mmap
import multiprocessing
import os
import random
import sys
import tempfile
import time
from ctypes import CDLL, c_size_t, c_void_p

import numpy as np
import psutil
from common import check, finish

import onecopy

FILE_BYTES, RANKS = 1 << 30, 4


def write(path, nbytes):
    block = np.random.default_rng(0).bytes(min(nbytes, 1 << 24))
    with open(path, "wb") as file:
        for _ in range(nbytes // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def page_cache_bytes(path):
    with open(path, "rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    pages = np.zeros(len(mapped) // mmap.PAGESIZE, np.uint8)
    assert not CDLL(None).mincore(c_void_p(mapped.ctypes.data), c_size_t(len(mapped)), pages.ctypes)
    return int((pages & 1).sum()) * mmap.PAGESIZE


def shared_bytes(pids):
    """Add up the memfds that some processes have open."""
    sizes = {}
    for link in (f"/proc/{pid}/fd/{fd}" for pid in pids for fd in os.listdir(f"/proc/{pid}/fd")):
        if os.readlink(link).startswith("/memfd:"):
            sizes[os.stat(link).st_ino] = os.stat(link).st_blocks * 512
    return sum(sizes.values())


def rank(number, path, barrier):
    """Two ranks stream the file, and two read it in a shuffled order. All keep it open."""
    opener = onecopy.open  # Importing is not counted.
    barrier.wait()
    barrier.wait()
    with opener(path) as file:
        offsets = list(range(0, FILE_BYTES, 300_000))
        if number % 2:
            random.Random(number).shuffle(offsets)
        for offset in offsets:
            file.seek(offset)
            file.read(300_000)
        barrier.wait()
        barrier.wait()


def copies(path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(RANKS + 1, timeout=300)
    ranks = [context.Process(target=rank, args=(number, path, barrier)) for number in range(RANKS)]
    for process in ranks:
        process.start()
    pids, private = [process.pid for process in ranks], []
    for _ in range(2):
        barrier.wait()
        private.append(sum(psutil.Process(pid).memory_full_info().uss for pid in pids))
        shared, pages = shared_bytes(pids), page_cache_bytes(path)
        barrier.wait()
    for process in ranks:
        process.join()
    parts = {"shared": shared, "page cache": pages, "private": private[1] - private[0]}
    total = sum(parts.values()) / FILE_BYTES
    shown = ", ".join(f"{name} {nbytes / FILE_BYTES:.3f}" for name, nbytes in parts.items())
    check(f"copies under {RANKS} ranks", f"{total:.3f} ({shown})", total <= 1.03, "at most 1.03")


def in_order(opener, path, count):
    with opener(path, "rb") as file:
        while file.read(count):
            pass
    return os.path.getsize(path) // count


def at_random(opener, path, count):
    offsets = np.random.default_rng(0).integers(FILE_BYTES - count, size=min(20_000, FILE_BYTES // count))
    with opener(path, "rb") as file:
        for offset in offsets.tolist():
            file.seek(offset)
            file.read(count)
    return len(offsets)


def whole(opener, path, count):
    for _ in range(5000):
        with opener(path, "rb") as file:
            file.read()
    return 5000


def speeds(large, small):
    """Both read from RAM: Python's `open` from the page cache, and ours from its blocks."""
    for what, read, path, count in [
        ("1 MiB in order", in_order, large, 1 << 20),
        ("8 KiB in order", in_order, large, 8 << 10),
        ("1 MiB at random", at_random, large, 1 << 20),
        ("4 KiB at random", at_random, large, 4 << 10),
        ("opening and reading 128 KiB", whole, small, 128 << 10),
    ]:
        seconds = []
        for opener in onecopy.open, open:
            times = []
            for _ in range(4):  # The first fills its cache.
                started = time.process_time()
                reads = read(opener, path, count)
                times.append((time.process_time() - started) / reads)
            seconds.append(min(times))
        ours, theirs = seconds
        print(
            f"       {what}: {ours * 1e6:.1f} µs, {count / ours / 1e9:.2f} GB/s, "
            f"{theirs / ours:.2f} times the speed of open",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        write(large := f"{folder}/large", FILE_BYTES)
        write(small := f"{folder}/small", 128 << 10)
        copies(large)
        speeds(large, small)
    finish()
