"""Whether cost follows the job: many folds, files, rows and leaves.

    python benchmarks/many_files.py [folds] [one_new_file] [long_list] [edited] [leaves]

Without a name, all of them run, each in a process of its own.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from common import check, finish, in_own_process
from PIL import Image

FILES = int(os.environ.get("FILES", 1_000_000))
ROWS, LEAVES = 20_000_000, 3000


def make_files(root, count, side):
    """Return the rows of so many images. They are hard links to a few, so that they are quick to make."""
    rows = []
    for number in range(count):
        path = f"{number // 1000}/{number}.png"
        if number % 1000:
            os.link(f"{root}/{rows[-1][0]}", f"{root}/{path}")
        else:
            (root / path).parent.mkdir(parents=True)
            Image.new("RGB", (side, side), number // 1000).save(root / path)
        rows.append((path, number // 1000))
    return rows


def watch_opens():
    """Return a list that gains the path of each image that is opened to be read, from now on."""
    from onecopy.storage.folder import LocalFolder

    paths, read = [], LocalFolder.read
    LocalFolder.read = lambda self, path, *more, **named: (
        paths.append(path) or read(self, path, *more, **named)
    )
    return paths


def folds(scratch):
    import onecopy
    from onecopy.memory.inventory import inventory

    rows, opened = make_files(scratch, 5000, 64), watch_opens()
    lists = [[row for number, row in enumerate(rows) if number % 10 != fold] for fold in range(10)]
    datasets = [onecopy.ImageList(fold, scratch, store="pixels") for fold in lists]
    for dataset in datasets:
        onecopy.warm(dataset, progress=False)
    copies = sum(entry.nbytes for entry in inventory() if os.getpid() in entry.pids) / (
        len(rows) * 64 * 64 * 3
    )
    return [
        ("ten folds: reads of each file", len(opened) / len(rows), len(opened) == len(rows), 1),
        ("ten folds: copies of the pixels, with rows and indexes", f"{copies:.3f}", copies <= 1.05, 1.05),
    ]


def one_new_file(scratch):
    import onecopy

    root, options = scratch / "images", {"keep": True, "directory": scratch / "kept"}
    make_files(root, FILES, 1)
    first = onecopy.ImageFolder(root, **options)
    # Through the store, since a fill of a million files would take most of the time here.
    payload = (root / "0/0.png").read_bytes()
    for slot in range(FILES):
        first.loader.store.put(slot, [payload])
    first.close()
    del first
    Image.new("RGB", (1, 1)).save(root / "0/new.png")
    opened, started = watch_opens(), time.perf_counter()
    later = onecopy.ImageFolder(root, **options)
    listed = time.perf_counter()
    assert onecopy.warm(later, progress=False).cached == FILES + 1
    figure = (
        f"{len(opened)} read; {listed - started:.1f} s to list, {time.perf_counter() - listed:.1f} s to warm"
    )
    return [(f"a kept cache of {FILES:,} files, and a new one", figure, len(opened) == 1, "1 read")]


class Numbers:
    def __init__(self, length, start=0):
        self.length, self.start = length, start

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(64, self.start + index), self.start


def seconds_to_first_sample(dataset):
    import onecopy

    warm, store, fills = onecopy.warm, onecopy.datasets.tree.leaves(dataset)[0]._machine_cache.store, []
    started = time.perf_counter()
    caller = threading.Thread(target=lambda: fills.append(warm(dataset, background=True, progress=False)))
    caller.start()
    while not store.nbytes:
        time.sleep(0.01)
    seconds = time.perf_counter() - started
    caller.join()
    fills[0].stop()
    return seconds


def long_list(scratch):
    import onecopy

    names = "".join(f"{path} {label}\n" for path, label in make_files(scratch, 1000, 8))
    with open(scratch / "list.txt", "w") as file:
        file.writelines([names] * (ROWS // 1000))
    results = []
    for what, dataset in (
        ("ImageList", onecopy.ImageList(scratch / "list.txt", scratch)),
        ("cache", onecopy.cache(Numbers(ROWS), "long list")),
    ):
        seconds = seconds_to_first_sample(dataset)
        results.append(
            (f"{what} of {ROWS:,} rows: warm's first sample", f"{seconds:.2f} s", seconds <= 3, "3 s")
        )
    return results


def edited(scratch):
    from torchvision.transforms import PILToTensor

    import onecopy

    dataset = onecopy.ImageList(make_files(scratch, 1000, 8) * 3000, scratch, PILToTensor())
    dataset.samples = [row for number, row in enumerate(dataset.samples) if number % 10]
    loader = onecopy.Loader(dataset, 32, shuffle=True, num_workers=2)
    for _ in range(2):
        started = time.perf_counter()
        next(iter(loader))
    seconds = time.perf_counter() - started
    return [
        (f"{len(dataset):,} edited samples: a later first batch", f"{seconds:.3f} s", seconds <= 0.2, "0.2 s")
    ]


def leaves(_):
    from torch.utils.data import ConcatDataset

    from onecopy import cache, warm

    def seconds_for(count):
        started = time.perf_counter()
        dataset = cache(ConcatDataset([Numbers(32, 100 * leaf) for leaf in range(count)]), f"{count} leaves")
        cached = time.perf_counter()
        assert warm(dataset, progress=False).cached == 32 * count
        dataset.close()
        return time.perf_counter() - started, time.perf_counter() - cached

    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    (third, _), (whole, warming) = seconds_for(LEAVES // 3), seconds_for(LEAVES)
    return [
        (
            f"{LEAVES:,} leaves, cached and warmed",
            f"{whole:.1f} s ({warming:.1f} to warm)",
            whole <= 60,
            "60 s",
        ),
        ("three times the leaves", f"{whole / third:.1f} times the time", whole / third <= 4, "linear"),
    ]


def with_forked_workers(job, scratch):
    """A spawned process would spawn its own workers too, and each takes seconds to import torch."""
    multiprocessing.set_start_method("fork", force=True)
    return job(scratch)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (folds, one_new_file, long_list, edited, leaves)}
    for name in sys.argv[1:] or jobs:
        with tempfile.TemporaryDirectory() as folder:
            for result in in_own_process(with_forked_workers, jobs[name], Path(folder)):
                check(*result)
    finish()
