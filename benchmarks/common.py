"""What the benchmarks share."""

import multiprocessing
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_missed = []


def check(what, figure, met, target):
    print(f"{'ok    ' if met else 'MISSED'} {what}: {figure} (target: {target})", flush=True)
    if not met:
        _missed.append(what)
    return met


def finish():
    sys.exit(1 if _missed else 0)


def own_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_own_process(function, *arguments):
    with own_process() as pool:
        return pool.submit(function, *arguments).result()


def status_bytes(field):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def kernel_bytes():
    time.sleep(2)  # Each CPU holds back its part of these counters for up to a second.
    with open("/proc/meminfo") as lines:
        fields = {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}
    return fields["AnonPages"] + fields["Shmem"]


def copy_photos(source, target, count, classes=32):
    """Make a folder of `count` files, by copying the photos under `source` as often as it takes."""
    photos = sorted(path for path in Path(source).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not photos:
        sys.exit(f"no JPEG under {source}")
    for number in range(count):
        folder = Path(target, f"class{number % classes:02}")
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(photos[number % len(photos)], folder / f"{number:06}.jpg")
    return str(target)


def read_all(folder):
    """Bring a folder into the page cache, from which filling a cache drops it."""
    for path in Path(folder).rglob("*.jpg"):
        path.read_bytes()
