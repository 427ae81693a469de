"""kill -9 at random moments costs time, and never data, progress or memory."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from support import start
from support.faults import Bell, Child, Numbered, count, forked, held, in_new_interpreter, wait_until

import onecopy
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore


def write_all(open_store, source, seed, started):
    started.ring()
    store = open_store()
    for index in random.Random(seed).sample(range(len(source)), len(source)):
        data = source.expected(index).tobytes()
        store.put(index, [data[:100], data[100:]])


def kill_writers(name, directory, kills):
    rng, source, interrupted = random.Random(0), Numbered(200, nbytes=60_000), 0
    while kills > 0:
        identity = Identity("samples", name, os.urandom(16).hex(), len(source))
        placement = Placement(directory=rng.choice([None, directory]))
        store = RecordStore.open(identity, placement)
        openers = [store.duplicate, lambda s=store: s, lambda i=identity, p=placement: RecordStore.open(i, p)]
        while kills > 0 and store.count()[0] < 150:
            started = Bell()
            writers = [Child(write_all, rng.choice(openers), source, kills + n, started) for n in range(2)]
            for _ in writers:
                started.wait()
            for writer in writers:
                time.sleep(rng.uniform(0, 0.002))
                writer.kill()
            kills -= len(writers)
            interrupted += 0 < store.count()[0] < len(source)
        write_all(openers[1], source, 0, Bell())
        for index in range(len(source)):
            assert store.read(index).tobytes() == source.expected(index).tobytes()
        store.close()
    assert interrupted


def test_killed_writers_leave_only_whole_records(name, tmp_path):
    in_new_interpreter(kill_writers, name, str(tmp_path), count(quick=150, full=7000))
    assert not held(name)
    assert not list(tmp_path.glob("*/*"))


def rows(name, number):
    return ((f"{name}/{row}.jpg", row + number) for row in range(3000))


def build(directory, name, number, started):
    started.ring()
    return list(onecopy.once(directory=directory, version=1)(rows)(name, number)) == list(rows(name, number))


def kill_builders(name, directory, kills):
    rng = random.Random(0)
    assert build(None, name, -1, Bell())
    begun = time.monotonic()
    assert forked(build, None, name, -2, Bell())
    seconds = time.monotonic() - begun
    for number in range(0, kills, 2):
        started = Bell()
        arguments = rng.choice([None, directory]), name, number, started
        *victims, survivor = [Child(build, *arguments) for _ in range(3)]
        started.wait()
        for victim in victims:
            time.sleep(rng.uniform(0, seconds / 2))
            victim.kill()
        assert survivor.result()


def test_a_waiter_takes_over_from_a_killed_builder(name, tmp_path):
    in_new_interpreter(kill_builders, name, str(tmp_path), count(quick=30, full=2700))


def warm(dataset, workers, started):
    started.ring()
    return onecopy.warm(dataset, workers=workers, progress=False).cached


def test_warm_finishes_the_part_of_a_killed_rank(name):
    rng = random.Random(0)
    warm(onecopy.cache(Numbered(), name), 1, Bell())  # Imports, or the victims would die in those.
    for number in range(count(quick=6, full=300)):
        source, started = Numbered(300, seed=number), Bell()
        dataset = onecopy.cache(source, name, thread_safe=number % 3 == 0)
        victim, survivor = [Child(warm, dataset, number % 3 or 2, started) for _ in range(2)]
        started.wait()
        time.sleep(rng.uniform(0, 0.1))
        victim.kill()
        assert survivor.result() == len(source)
        source.loads = 0
        source.check(dataset)
        assert source.loads == 0
        dataset.close()
    wait_until(lambda: not held(name))


def train_for_ever(name, directory, started):
    from torch.utils.data import DataLoader

    dataset = onecopy.cache(Numbered(), name, directory=directory)
    for _ in DataLoader(dataset, batch_size=None, num_workers=2):
        started.ring()
        signal.pause()


@pytest.mark.parametrize("victims", ["every process", "the trainer alone"])
def test_nothing_is_left_after_a_kill(name, victims):
    started = Bell()
    job = Child(train_for_ever, name, None, started)
    try:
        started.wait()
        (entry,) = held(name)
        assert entry.path is None and len(entry.pids) == 3
        (os.killpg if victims == "every process" else os.kill)(job.pid, signal.SIGKILL)
        wait_until(lambda: not held(name))
    finally:
        job.kill()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_our_workers_end_with_a_killed_trainer(name, method):
    script = """
        import sys
        import onecopy
        from support import Values

        dataset = onecopy.cache(Values(range(100)), sys.argv[1])
        batches = iter(onecopy.Loader(dataset, num_workers=1, multiprocessing_context=sys.argv[2]))
        print(next(batches), flush=True)
        input()
    """
    with start(script, name, method, start_new_session=True) as trainer:
        try:
            trainer.stdout.readline()
            (entry,) = held(name)
            assert len(entry.pids) == 2
            trainer.kill()
            wait_until(lambda: not held(name))
        finally:
            os.killpg(trainer.pid, signal.SIGKILL)


def test_the_file_of_a_killed_job_goes_when_its_directory_is_next_used(name, tmp_path):
    started = Bell()
    job = Child(train_for_ever, name, tmp_path, started)
    started.wait()
    job.kill()
    wait_until(lambda: not held(name))
    assert [Path(file).suffix for file in tmp_path.glob("*/*")] == [".live"]
    onecopy.cache(Numbered(), "another", directory=tmp_path).close()
    assert not list(tmp_path.glob("*/*"))
