"""Filling from cold, slow storage, beside a stock DataLoader's epoch and the storage's own limit.

    python benchmarks/fill.py PHOTOS --disk 'COMMAND {} --' --network 'COMMAND {} --'

Each COMMAND takes a folder for `{}`, and runs what follows it with $SLOWFS naming a cold view of that
folder on that kind of storage. Without either, the temporary folder's own storage is measured, after
dropping the files from the page cache. Every figure has a run of its own, and so a cold view.
"""

import argparse
import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import check, copy_photos, finish, read_all

IMAGES = 3000


def recipe():
    from torchvision import transforms as t

    return t.Compose([t.RandomResizedCrop(224), t.RandomHorizontalFlip(), t.PILToTensor()])


def timed(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def sequential(root):
    with open(root / "all.bin", "rb", buffering=0) as file:
        return {"seconds": timed(lambda: deque(iter(lambda: file.read(1 << 20), b""), 0))}


def decoding(root):
    """The rate of all cores at Pillow's decode and resize, with the files in RAM."""
    import io

    from PIL import Image
    from torchvision.transforms import Resize

    files = [path.read_bytes() for path in (root / "images").rglob("*.jpg")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        work = lambda data: Resize(256)(Image.open(io.BytesIO(data)).convert("RGB"))  # noqa: E731
        return {"seconds": timed(lambda: deque(pool.map(work, files), 0))}


def stock(root):
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder

    loader = DataLoader(ImageFolder(root / "images", recipe()), 64, True, num_workers=2)
    return {"seconds": timed(lambda: deque(loader, 0))}


def first_epoch(root):
    from onecopy import ImageFolder, Loader

    loader = Loader(ImageFolder(root / "images", recipe()), 64, True, num_workers=2)
    return {"seconds": timed(lambda: deque(loader, 0))}


def warm(root, ranks, size):
    import onecopy

    ImageFolder, fill = onecopy.ImageFolder, onecopy.warm
    context = multiprocessing.get_context("fork")
    together, results = context.Barrier(int(ranks)), context.SimpleQueue()

    def rank():
        together.wait()
        started = time.perf_counter()
        dataset = ImageFolder(root / "images", size=int(size) or None)
        together.wait()
        listed = time.perf_counter()
        cached = fill(dataset, progress=False).cached
        results.put({"listing": listed - started, "seconds": time.perf_counter() - listed, "cached": cached})
        together.wait()

    for _ in range(int(ranks)):
        context.Process(target=rank).start()
    slowest = max((results.get() for _ in range(int(ranks))), key=lambda result: result["seconds"])
    assert slowest["cached"] == IMAGES
    return slowest


def wrappers_in(args):
    """Return the command for each kind of slow storage that the command line names."""
    return {kind: wrapper for kind in ("disk", "network") if (wrapper := getattr(args, kind))}


def cold(wrapper, folder, *job, script=__file__):
    for path in () if wrapper else filter(Path.is_file, folder.rglob("*")):
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    prefix = [word.replace("{}", str(folder)) for word in shlex.split(wrapper)]
    command = [*prefix, sys.executable, script, "--job", *map(str, job)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, check=True, env={**os.environ, "SLOWFS": str(folder)}
    )
    return json.loads(done.stdout.splitlines()[-1])


def measure(kind, wrapper, files, whole, nbytes):
    limit, stock_seconds = (
        cold(wrapper, whole, "sequential")["seconds"],
        cold(wrapper, files, "stock")["seconds"],
    )
    speed, stock_share = nbytes / limit / 1e6, limit / stock_seconds
    print(f"       {kind}: one file reads at {speed:.0f} MB/s; a stock epoch gets {stock_share:.0%} of that")
    for ranks in (1, 4):
        result = cold(wrapper, files, "warm", ranks, 0)
        share, listing = limit / result["seconds"], result["listing"] / result["seconds"]
        figure = f"{share:.0%} of the bandwidth, {stock_seconds / result['seconds']:.1f} times stock"
        check(f"{kind}: warm by {ranks} ranks", figure, share >= 0.8, "80%")
        check(f"{kind}: listing by {ranks} ranks", f"{listing:.0%} of the fill", listing < 0.5, "under 50%")
    read_all(files)
    decode_seconds = decoding(files)["seconds"]
    print(f"       the cores decode and resize {IMAGES / decode_seconds:.0f} images/s")
    share = max(limit, decode_seconds) / cold(wrapper, files, "warm", 1, 256)["seconds"]
    slower = "storage" if limit > decode_seconds else "cores"
    check(f"{kind}: warm with size=256", f"{share:.0%} of the {slower}' rate", share >= 0.85, "85%")
    times = stock_seconds / cold(wrapper, files, "first_epoch")["seconds"]
    if kind == "network":
        check("network: first epoch with no warm", f"{times:.1f} times stock", times >= 3, 3)
    else:
        print(f"       {kind}: first epoch with no warm: {times:.1f} times stock")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("--disk")
    parser.add_argument("--network")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files, whole = Path(scratch, "files"), Path(scratch, "whole")
        copy_photos(args.photos, files / "images", IMAGES, classes=30)
        whole.mkdir()
        nbytes = (whole / "all.bin").write_bytes(b"".join(path.read_bytes() for path in files.rglob("*.jpg")))
        os.sync()
        for kind, wrapper in (wrappers_in(args) or {"local": ""}).items():
            measure(kind, wrapper, files, whole, nbytes)
    finish()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(json.dumps(globals()[sys.argv[2]](Path(os.environ["SLOWFS"]), *sys.argv[3:])))
    else:
        main()
