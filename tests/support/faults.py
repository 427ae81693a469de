"""Processes, namespaces and data for the fault suite. It imports no torch, so that forks stay cheap."""

import ctypes
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from onecopy.memory.inventory import inventory
from onecopy.system.processes import open_files
from support import environment

STRESS = os.environ.get("ONECOPY_STRESS") == "1"
LIMIT_BYTES = 256 << 20  # of the fixture `limited_group`
NAMESPACES = {"mount": 0x20000, "user": 0x10000000, "pid": 0x20000000}
_HANG_SECONDS = 900 if STRESS else 120


def count(*, quick, full):
    return full if STRESS else quick


class Numbered:
    """Ragged samples that follow from their index, so that any process can check any sample."""

    def __init__(self, length=64, seed=0, nbytes=8000):
        self.length, self.seed, self.nbytes = length, seed, nbytes
        self.loads = 0  # without those that check a hit

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loads += threading.current_thread().name != "onecopy-check"
        return self.expected(index), index

    def expected(self, index):
        return np.arange(self.nbytes // 4 + index % 50, dtype=np.uint32) * (index + 1) + self.seed

    def check(self, dataset, indices=None):
        for index in range(self.length) if indices is None else indices:
            array, label = dataset[index]
            assert label == index and np.array_equal(array, self.expected(index)), f"sample {index} is wrong"


class Child:
    """A function that runs in a forked process, which leads a process group of its own."""

    def __init__(self, function, *arguments):
        self._outcome, writer = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                if torch := sys.modules.get("torch"):
                    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
                os.write(writer, pickle.dumps(_outcome(function, arguments)))
            finally:
                os._exit(0)
        os.close(writer)
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)

    def result(self):
        """Return what the function returned. A hang, a signal or an exception fails the test."""
        answered = select.select([self._outcome], [], [], _HANG_SECONDS)[0]
        data = os.read(self._outcome, 1 << 16) if answered else b""
        status = self.kill()
        assert answered, "the process hangs"
        assert data, f"the process ended with status {status}"
        kind, value = pickle.loads(data)
        if kind == "skipped":
            pytest.skip(value)
        assert kind == "returned", value
        return value

    def kill(self):
        """Kill the process and all that it started, and return its exit status."""
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        os.close(self._outcome)
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _outcome(function, arguments):
    try:
        return "returned", function(*arguments)
    except pytest.skip.Exception as reason:
        return "skipped", str(reason)
    except BaseException:
        return "raised", traceback.format_exc()[-4000:]


def forked(function, *arguments):
    return Child(function, *arguments).result()


def in_new_interpreter(function, *arguments):
    """Call a module's function where nothing else has been imported. Arguments go by their repr."""
    module = f"runpy.run_path({function.__code__.co_filename!r})"
    setup = "import multiprocessing, runpy; multiprocessing.set_start_method('fork')"
    code = f"{setup}; {module}[{function.__name__!r}](*{arguments!r})"
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=_HANG_SECONDS,
    )
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]


class Bell:
    """An event between forked processes, which a kill cannot leave locked."""

    def __init__(self):
        self._reader, self._writer = os.pipe()

    def ring(self, times=1):
        os.write(self._writer, bytes(times))

    def wait(self):
        assert select.select([self._reader], [], [], _HANG_SECONDS)[0], "nobody rang"
        os.read(self._reader, 1)

    def __del__(self, close=os.close):
        close(self._reader)
        close(self._writer)


def unshare(*kinds):
    """Move this process, which must be a forked one, to new namespaces."""
    uid, gid = os.geteuid(), os.getegid()
    if ctypes.CDLL(None).unshare(sum(NAMESPACES[kind] for kind in kinds)):
        pytest.skip(f"needs the privilege to make {' and '.join(kinds)} namespaces")
    if "user" in kinds:
        for name, text in ("setgroups", "deny"), ("uid_map", f"7 {uid} 1"), ("gid_map", f"7 {gid} 1"):
            Path("/proc/self", name).write_text(text)
    if "mount" in kinds:
        mount("none", "/", flags=0x44000)  # MS_REC | MS_PRIVATE: no later mount shows outside.


def mount(kind, point, options="", flags=0):
    texts = kind.encode(), os.fsencode(point), kind.encode()
    if ctypes.CDLL(None).mount(*texts, ctypes.c_ulong(flags), options.encode()):
        pytest.skip(f"needs the privilege to mount {kind} on {point}")


def private_tmpfs(point, size):
    unshare("mount")
    mount("tmpfs", point, f"size={size}")


def held(name):
    """List the segments of a name that any process holds, or that lie in the default folder."""
    return [entry for entry in inventory() if name in entry.name]


def own_files():
    """Map this process's descriptors to their targets.

    The thread that watches the RAM briefly opens files in /proc and /sys, so one counts only if it stays.
    """
    for _ in range(100):
        files = dict(open_files(os.getpid()))
        if not any(file.startswith(("/proc/", "/sys/")) for file in files.values()):
            break
        time.sleep(0.005)
    return files


def wait_until(condition, seconds=30):
    """Wait for what no event announces, such as the end of a process that is not our child."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
