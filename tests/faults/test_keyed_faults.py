"""The store with open-ended keys under kills, races, stops and a full disk."""

import os
import random
import signal
import time
import warnings
from contextlib import closing, suppress
from pathlib import Path

import pytest
from support.faults import Bell, Child, count, forked, held, in_new_interpreter, private_tmpfs
from support.stores import Rows, fill, key_of, new_identity, payload_of, read

from onecopy import OnecopyWarning
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore, ListedStore

ENTRIES = 1500  # The index grows twice on the way.


def write_all(identity, placement, seed, started, stamp=1):
    store = KeyedStore.open(identity, placement)
    started.ring()
    fill(store, random.Random(seed).sample(range(ENTRIES), ENTRIES), size=300, stamp=stamp)


def stored_numbers(store, stamps=(1,)):
    """Check every entry, and return the numbers that have one."""
    found = {number: read(store, number) for number in range(ENTRIES)}
    for number, payload in found.items():
        assert payload in (None, *(payload_of(number, 300, stamp) for stamp in stamps))
    return {number for number, payload in found.items() if payload}


def kill_writers(name, directory, kills):
    warnings.simplefilter("error")
    rng, interrupted = random.Random(0), 0
    while kills > 0:
        identity, placement = new_identity(name), Placement(directory=rng.choice([None, directory]))
        store, before = KeyedStore.open(identity, placement), set()
        while kills > 0 and len(before) < ENTRIES * 0.9:
            started = Bell()
            writers = [Child(write_all, identity, placement, kills + n, started) for n in range(2)]
            for _ in writers:
                started.wait()
            for writer in writers:
                time.sleep(rng.uniform(0, 0.003))
                writer.kill()
            kills -= len(writers)
            earlier, before = before, stored_numbers(store)
            assert earlier <= before
            interrupted += 0 < len(before) < ENTRIES
        write_all(identity, placement, 0, Bell())
        assert len(stored_numbers(store)) == store.count() == ENTRIES
        store.close()
    assert interrupted


def test_killed_writers_cost_space_and_never_an_entry(name, tmp_path):
    in_new_interpreter(kill_writers, name, str(tmp_path), count(quick=80, full=5000))
    assert not held(name) and not list(tmp_path.glob("*/*"))


def open_kept(identity, placement, started):
    started.ring()
    KeyedStore.open(identity, placement).close()


def kill_upkeep(name, directory, kills):
    """Half of the file is dead each time, so the victim is compacting it."""
    warnings.simplefilter("error")
    rng, identity, placement = random.Random(0), new_identity(name), Placement(directory=directory, keep=True)
    for stamp in range(1, kills + 1):
        forked(write_all, identity, placement, stamp, Bell(), stamp)
        victim = Child(open_kept, identity, placement, started := Bell())
        started.wait()
        time.sleep(rng.uniform(0, 0.015))
        victim.kill()
        with closing(KeyedStore.open(identity, placement)) as store:
            assert len(stored_numbers(store, [stamp])) == ENTRIES
        (file,) = Path(directory).glob("*/*")
        assert file.stat().st_size < 2 * ENTRIES * 384, "the next user has not finished the compaction"


def test_a_kill_while_a_kept_file_is_compacted_loses_nothing(name, tmp_path):
    in_new_interpreter(kill_upkeep, name, str(tmp_path), count(quick=15, full=1000))


def read_while_it_grows(store, started):
    started.ring()
    while store.count() < 20_000:
        for number in range(100):
            assert read(store, number) == payload_of(number, 20), "a reader has missed an entry"


def race(name):
    warnings.simplefilter("error")
    store, started = KeyedStore.open(new_identity(name), Placement()), Bell()
    fill(store, range(100), size=20)
    reader = Child(read_while_it_grows, store, started)
    started.wait()
    for child in [*(Child(fill, store, range(20_000)[::step], 20) for step in (1, -1, 1)), reader]:
        child.result()
    assert store.count() == 20_000 and store.nbytes == 20_000 * 64


def test_racing_writers_store_each_key_once_and_readers_never_miss(name):
    in_new_interpreter(race, name)


def stop_a_writer(name, rounds):
    rng = random.Random(0)
    while rounds:
        identity, started = new_identity(name), Bell()
        store = KeyedStore.open(identity, Placement())
        writer = Child(write_all, identity, Placement(), rounds, started)
        started.wait()
        time.sleep(rng.uniform(0, 0.01))
        os.kill(writer.pid, signal.SIGSTOP)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            stored_numbers(store)
            assert not caught, "a hit has waited"
            write_all(identity, Placement(), 0, Bell())
        assert all(f"PID {writer.pid} is stopped" in str(warning.message) for warning in caught)
        rounds -= bool(caught)  # Otherwise it was stopped outside the lock.
        os.kill(writer.pid, signal.SIGCONT)
        writer.result()
        assert len(stored_numbers(store)) == store.count() == ENTRIES


def test_a_stopped_writer_blocks_nobody_and_does_no_harm_when_it_resumes(name):
    in_new_interpreter(stop_a_writer, name, count(quick=2, full=100))


def fill_the_disk(name, directory):
    private_tmpfs(directory, "8m")
    identity, placement = new_identity(name), Placement(directory=str(directory), keep=True)
    forked(write_all, identity, placement, 0, Bell())
    with suppress(OSError), open(directory / "ballast", "wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
    store = KeyedStore.open(identity, placement)
    with pytest.warns(OnecopyWarning, match="is full"):
        assert not store.put(key_of(-1), [bytes(10_000)])
    assert len(stored_numbers(store)) == ENTRIES
    listing = ListedStore.over(store, new_identity(name, 10), Rows(range(10)))
    assert listing.read(7).tobytes() == payload_of(7, 300, 1)


def test_a_kept_store_opens_whole_on_a_full_disk(name, tmp_path):
    forked(fill_the_disk, name, tmp_path)


def test_deleting_the_file_harms_no_running_job(name, tmp_path):
    identity, placement = new_identity(name), Placement(directory=str(tmp_path), keep=True)
    with closing(KeyedStore.open(identity, placement)) as store:
        fill(store, range(100), size=300, stamp=1)
        next(tmp_path.glob("*/*")).unlink()
        fill(store, range(ENTRIES), size=300, stamp=1)
        assert len(stored_numbers(store)) == ENTRIES
        with closing(KeyedStore.open(identity, placement)) as newcomer:
            assert newcomer.count() == 0
