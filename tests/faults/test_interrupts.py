"""Ctrl-C at random moments ends a job at once, and leaves no lock behind in one that goes on."""

import gc
import os
import random
import signal
import sys
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import support
from support.faults import Bell, Numbered, count, forked, held, in_new_interpreter, wait_until

import onecopy
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.records import RecordStore


class Slow(Numbered):
    def __getitem__(self, index):
        time.sleep(0.002)
        return self.expected(index)[:100], index


def unknown_step(image):
    return image


def interrupt_jobs(name, folder, rounds):
    from torch.utils.data import ConcatDataset
    from torchvision import transforms as T

    def warm(**options):
        dataset = onecopy.cache(Slow(100_000), name, **options)
        return lambda: onecopy.warm(dataset)

    def train(*steps):
        dataset = onecopy.ImageFolder(folder, T.Compose([*steps, T.RandomResizedCrop(64), T.ToTensor()]))
        # Not a tiny epoch: `threading` itself can swallow a Ctrl-C in the microsecond that a thread is freed.
        loader = onecopy.Loader(ConcatDataset([dataset] * 100), 2, shuffle=True, num_workers=2)
        return lambda: [len(list(loader)) for _ in range(100_000)]

    jobs = {
        "warm in processes": warm(),
        "warm on threads": warm(thread_safe=True),
        "Loader on threads": train(),
        "Loader in processes": train(unknown_step),
    }
    rng = random.Random(0)
    gc.freeze()  # Or each child's exit spends a second on copying this process's heap.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for what, job in list(jobs.items()) * rounds:
        started = Bell()
        if (pid := os.fork()) == 0:  # The child ends as a script does, through the interpreter's own exit.
            os.setpgid(0, 0)
            started.ring()
            job()
            sys.exit(0)
        try:
            started.wait()
            time.sleep(rng.uniform(0, 0.4))
            os.killpg(pid, signal.SIGINT)
            seconds = seconds_to_exit(pid)
            assert seconds < 2, f"{what} took {seconds:.1f} s to exit"
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) in (-signal.SIGINT, 1), what
        finally:
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)


def seconds_to_exit(pid):
    """Time a child's exit, less what it spends waiting for a core on a busy machine."""

    def clock():
        with suppress(FileNotFoundError), open(f"/proc/{pid}/schedstat") as file:
            return time.monotonic() - int(file.read().split()[1]) / 1e9
        return time.monotonic()

    begun = clock()
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return clock() - begun


def test_ctrl_c_ends_warm_and_loader_within_two_seconds(name, folder):
    in_new_interpreter(interrupt_jobs, name, str(folder), count(quick=1, full=12))
    wait_until(lambda: not held(name))


def interrupt_writes(name, interrupts):
    store = RecordStore.open(Identity("samples", name, name, 2), Placement())
    other, rng = store.duplicate(), random.Random(0)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(interrupts):
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-4))
            while True:
                store.put(0, [b"sample"])
        except KeyboardInterrupt:
            assert other.put(1, [b"other"])
    store.close()


def test_an_interrupted_write_never_keeps_the_lock(name):
    # Not forked: an interrupt is lost if it strikes in the finalizer of some garbage from an earlier test.
    in_new_interpreter(interrupt_writes, name, count(quick=2000, full=20_000))


def test_dropping_a_batch_runs_no_python_code_that_could_swallow_ctrl_c(name):
    dataset, calls = onecopy.cache(support.Values([np.zeros(5000)] * 2), name, thread_safe=True), []
    batches = list(onecopy.Loader(dataset, num_workers=0))
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    batches.clear()
    sys.setprofile(None)
    assert calls == []


def interrupt_the_fork(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    dataset = onecopy.cache(Numbered(), name)
    os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        onecopy.warm(dataset, workers=1, progress=False)
    assert not psutil.Process().children()


def test_ctrl_c_during_the_fork_of_a_worker_is_not_lost(name):
    forked(interrupt_the_fork, name)
