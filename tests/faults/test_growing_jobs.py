"""Jobs whose own memory grows beside a full cache."""

import gc
import mmap
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from support.faults import LIMIT_BYTES, Bell, Child, Numbered, forked, held, private_tmpfs, wait_until
from support.stores import store_of
from typer.testing import CliRunner
from xxhash import xxh3_64

import onecopy
from onecopy.cli.commands import app
from onecopy.memory import budget, pressure
from onecopy.memory.segments.placement import Placement
from onecopy.readers.files.blocks import block_store
from onecopy.system.cgroups import MemoryLimit, read_memory_limit
from onecopy.system.mounts import mount_of

STEP_BYTES = 2 << 20


class Flat(Numbered):
    def expected(self, index):
        return np.full(self.nbytes, index % 256, np.uint8)


def read_flat(index):
    return np.full(1 << 20, index % 256, np.uint8)


def enter(group):
    (group / "cgroup.procs").write_text(str(os.getpid()))
    gc.freeze()  # A collection would copy the parent's heap into the group.
    warnings.simplefilter("ignore", onecopy.OnecopyWarning)


def grow(group, nbytes):
    """Take RAM in steps, each once there is room for it, so that a slow machine fails no test."""
    ballast = []
    for _ in range(nbytes // STEP_BYTES):
        wait_until(lambda: read_memory_limit(group.parent).free_bytes > 8 * STEP_BYTES)
        ballast.append(mmap.mmap(-1, STEP_BYTES, mmap.MAP_PRIVATE))  # malloc might keep it afterwards.
        ballast[-1][:: mmap.PAGESIZE] = b"x" * (STEP_BYTES // mmap.PAGESIZE)
    return ballast


def grow_and_let_go(group, name, kind):
    enter(group)
    source = Flat(300, nbytes=1 << 20)
    if kind == "memoize":
        cached = read = onecopy.memoize(read_flat)
    else:
        if kind == "kept":
            private_tmpfs("/dev/shm", "1g")
        cached = onecopy.cache(
            source, name, keep=kind == "kept", max_bytes="1GB" if kind == "max_bytes" else None
        )
        read = lambda index: cached[index][0]  # noqa: E731

    def one_pass():
        assert all((read(index)[::4096] == index % 256).all() for index in range(len(source)))
        return onecopy.stats(cached)

    full = one_pass()
    assert full.nbytes > LIMIT_BYTES / 2
    ballast = grow(group, LIMIT_BYTES * 5 // 8)
    small = one_pass()
    assert small.nbytes < LIMIT_BYTES / 3 and small.cached < full.cached / 2
    assert small.given_back_bytes > LIMIT_BYTES / 4 and "given back" in str(small)
    del ballast
    wait_until(lambda: one_pass().nbytes > 0.8 * full.nbytes)


@pytest.mark.parametrize("kind", ["cache", "memoize", "kept", "max_bytes"])
def test_a_cache_makes_room_for_its_job_and_grows_again(limited_group, name, kind):
    assert onecopy.cache and onecopy.memoize and onecopy.stats  # Imported outside the group.
    forked(grow_and_let_go, limited_group, name, kind)


def share_beside_a_full_cache(group, name, table):
    enter(group)
    dataset = onecopy.cache(source := Flat(300, nbytes=1 << 20), name)
    source.check(dataset)
    assert onecopy.share(table)[-1] == table[-1]
    source.check(dataset)


def test_a_cache_makes_room_for_a_shared_value(limited_group, name):
    assert onecopy.cache and onecopy.share
    forked(share_beside_a_full_cache, limited_group, name, np.arange(LIMIT_BYTES // 16))


def run_short(group, dataset):
    enter(group)
    own = onecopy.cache(source := Flat(40, nbytes=1 << 20), "own")
    source.check(own)

    def has_room():
        return read_memory_limit(group.parent).free_bytes > 12 * STEP_BYTES

    ballast = []
    while onecopy.stats(own).cached or has_room():
        ballast += grow(group, STEP_BYTES)
        # Or the job could take more than the last samples can give back.
        wait_until(lambda: has_room() or not onecopy.stats(own).cached)
    time.sleep(0.5)  # in which it would go on to the other cache
    return len(ballast) and onecopy.stats(dataset).cached


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_cache_that_costs_a_job_nothing_stays_whole(limited_group, name, tmp_path, on_disk):
    """One is charged to the group that has filled it, and the kernel drops the other's pages itself."""
    source = Flat(50, nbytes=1 << 20)
    dataset = onecopy.cache(source, name, **({"keep": True, "directory": tmp_path} if on_disk else {}))
    if on_disk and held(name)[0].in_ram:
        pytest.skip("needs a temporary folder on a disk")

    def job():
        if on_disk:
            enter(limited_group)
            source.check(dataset)
        return run_short(limited_group, dataset)

    if not on_disk:
        source.check(dataset)
    assert forked(job) == 50


def on_a_small_machine(name, shrunk, seen):
    """Needs no privilege: this machine has 400 MB, of which the cache and `others` take theirs."""
    dataset, others = onecopy.cache(source := Flat(400, nbytes=10**6), name), [0]
    descriptor = store_of(dataset).segment.fd

    def machine_ram():
        return MemoryLimit(400 * 10**6, 400 * 10**6 - os.fstat(descriptor).st_blocks * 512 - others[0])

    pressure.machine_ram = budget.machine_ram = machine_ram
    budget.reserved_bytes = int
    with pytest.warns(onecopy.OnecopyWarning, match="is full"):
        source.check(dataset)
    assert 290 <= onecopy.stats(dataset).cached <= 300 and threading.active_count() == 1
    interval, others[0] = sys.getswitchinterval(), 200 * 10**6
    wait_until(lambda: onecopy.stats(dataset).nbytes <= 140 * 10**6)
    shrunk.ring()
    seen.wait()
    source.check(dataset)
    assert 135 <= onecopy.stats(dataset).cached <= 140 and sys.getswitchinterval() == interval


def test_a_machine_that_runs_short_takes_what_it_lacks_and_top_shows_it(name):
    shrunk, seen = Bell(), Bell()
    child = Child(on_a_small_machine, name, shrunk, seen)
    try:
        shrunk.wait()
        shown = CliRunner().invoke(app, ["top", str(child.pid), "--duration", "0.1"], env={"COLUMNS": "300"})
    finally:
        seen.ring()
        child.result()
    assert "MB given back" in shown.output


def watchers():
    return sum((task / "comm").read_text() == "onecopy-aside\n" for task in Path("/proc/self/task").iterdir())


def open_and_close(name):
    pressure._caches.clear()  # those of earlier tests
    for end in lambda datasets: [each.close() for each in datasets], list.clear:
        datasets = [onecopy.cache(Numbered(2, seed), name) for seed in range(3)]
        wait_until(lambda: watchers() == 1)
        assert forked(watchers) == 0
        end(datasets)
        wait_until(lambda: len(os.listdir("/proc/self/task")) == 1)


def test_one_thread_watches_for_as_long_as_a_process_has_caches(name):
    forked(open_and_close, name)


def open_and_grow(group, path, digest):
    enter(group)

    def one_pass():
        found = xxh3_64()
        with onecopy.open(path) as file:
            while part := file.read(3 << 20):
                found.update(part)
        assert found.digest() == digest
        return block_store(Placement.of()).nbytes

    assert one_pass() > LIMIT_BYTES / 2
    ballast = grow(group, LIMIT_BYTES * 5 // 8)
    assert one_pass() < LIMIT_BYTES / 3
    del ballast
    wait_until(lambda: one_pass() > LIMIT_BYTES / 2)


def test_opened_files_make_room_for_their_job_and_grow_again(limited_group, tmp_path):
    assert onecopy.open
    if mount_of(str(tmp_path)).in_ram:
        pytest.skip("a file in RAM is not cached")
    digest = xxh3_64()
    with open(tmp_path / "large", "wb") as file:
        for index in range(300):
            file.write(part := read_flat(index))
            digest.update(part)
    forked(open_and_grow, limited_group, tmp_path / "large", digest.digest())


def read_large(index):
    return np.full(9 << 20, index + 1, np.uint8)


def hold_and_grow(group):
    enter(group)
    read = onecopy.memoize(read_large)
    for index in range(20):
        read(index)
    samples = {index: read(index) for index in (0, 2, 9)}
    ballast = grow(group, LIMIT_BYTES * 5 // 8)
    assert ballast and onecopy.stats(read).given_back_bytes > LIMIT_BYTES / 4
    assert all(sample.min() == sample.max() == index + 1 for index, sample in samples.items())


def test_mapped_samples_stay_right_while_their_cache_makes_room(limited_group):
    assert onecopy.memoize and onecopy.stats
    forked(hold_and_grow, limited_group)
