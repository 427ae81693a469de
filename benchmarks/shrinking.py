"""Jobs that grow beside a full cache, and what watching the RAM costs. It needs root, for a control group."""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager
from importlib import import_module
from itertools import cycle, islice

import numpy as np
from common import check, finish, in_own_process, status_bytes

import onecopy
from onecopy.system.cgroups import group_folders

LIMIT_BYTES, SAMPLE_BYTES, STEP_BYTES = 4 << 30, 1 << 20, 50 * 10**6
BESIDES = ("nothing", "a Loader", "a busy Python thread", "a full page cache", "256 small caches")


class Volumes:
    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(SAMPLE_BYTES, (self.first + index) % 251, np.uint8), self.first + index


@contextmanager
def limited_group():
    group = next(group_folders("memory")) / f"onecopy-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (limit,) = [*group.glob("memory.max"), *group.glob("memory.limit_in_bytes")]
        limit.write_text(str(LIMIT_BYTES))
        yield group
    finally:
        while (group / "cgroup.procs").read_text():
            time.sleep(0.1)
        group.rmdir()


def full_cache(group, leaves=1):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    from torch.utils.data import ConcatDataset

    warnings.simplefilter("ignore", onecopy.OnecopyWarning)
    each = LIMIT_BYTES // SAMPLE_BYTES // leaves
    sources = ConcatDataset([Volumes(each, each * number) for number in range(leaves)])
    dataset = onecopy.cache(sources, "shrinking", thread_safe=True)
    assert onecopy.warm(dataset, progress=False).nbytes > LIMIT_BYTES / 2
    return dataset


def train(dataset, stop):
    while not stop.is_set():
        for volumes, labels in onecopy.Loader(dataset, 8, shuffle=True, num_workers=2):
            if not (volumes[:, ::1024] == labels[:, None] % 251).all():
                os._exit(3)
            if stop.is_set():
                break


def spin(_, stop):
    while not stop.is_set():
        pass


def grow(group, beside, bytes_per_second):
    dataset, stop = full_cache(group, 256 if beside == "256 small caches" else 1), threading.Event()
    with tempfile.TemporaryFile(dir="/var/tmp") as file:
        if beside == "a full page cache":
            for _ in range(1500):
                file.write(bytes(1 << 20))
            os.fsync(file.fileno())
        work = {"a Loader": train, "a busy Python thread": spin}.get(beside, lambda *_: None)
        thread = threading.Thread(target=work, args=(dataset, stop))
        thread.start()
        outputs, started = [], time.monotonic()
        while status_bytes("RssAnon") < 0.9 * LIMIT_BYTES:
            outputs.append(b"x" * STEP_BYTES)  # It holds the GIL meanwhile, unlike NumPy.
            time.sleep(max(0, started + len(outputs) * STEP_BYTES / bytes_per_second - time.monotonic()))
        rate = len(outputs) * STEP_BYTES / (time.monotonic() - started)
        stop.set()
        thread.join()
    print(f"       beside {beside}, at {rate / 1e6:,.0f} MB/s: {onecopy.stats(dataset)}", flush=True)


def burst(group, library):
    dataset = full_cache(group)
    ones, count = import_module(library).ones, int(0.9 * LIMIT_BYTES - status_bytes("RssAnon")) // 4
    started = time.monotonic()
    values = ones(count, dtype=import_module(library).float32)
    rate = values.nbytes / (time.monotonic() - started)
    print(f"       one {library}.ones, at {rate / 1e6:,.0f} MB/s: {onecopy.stats(dataset)}", flush=True)


def lives(work, what, *arguments):
    with limited_group() as group:
        job = multiprocessing.get_context("spawn").Process(target=work, args=(group, what, *arguments))
        job.start()
        job.join()
    if job.exitcode:
        print(f"       {what}: exit status {job.exitcode}")
    return not job.exitcode


def idle_share(group, seconds=20):
    """Return the share of a core that a process takes while it only holds a cache."""
    dataset = full_cache(group) if group else onecopy.cache(Volumes(100), "shrinking")
    onecopy.warm(dataset, progress=False)
    time.sleep(1)
    before = time.process_time()
    time.sleep(seconds)
    return (time.process_time() - before) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    share = in_own_process(idle_share, None)
    check("watching plentiful RAM", f"{share:.2%} of a core", share < 0.01, "under 1%")
    with limited_group() as group:
        share = in_own_process(idle_share, group)
    check("watching a full cache under 4 GiB", f"{share:.2%} of a core", share < 0.01, "under 1%")
    alive = sum(lives(grow, beside, 500e6) for beside in islice(cycle(BESIDES), runs))
    check("jobs that live, at 500 MB/s to 90% of 4 GiB", f"{alive} of {runs}", alive == runs, "all")
    alive = sum(lives(grow, beside, float("inf")) for beside in BESIDES)
    print(f"       jobs that live, at full speed: {alive} of {len(BESIDES)}")
    alive = sum(lives(burst, library) for library in ["numpy", "torch"] * 3)
    print(f"       jobs that live through one allocation to 90%: {alive} of 6")
    finish()


if __name__ == "__main__":
    main()
