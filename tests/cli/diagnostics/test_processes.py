import os
import subprocess

import psutil
import pytest
from support.running import job

from onecopy.cli.diagnostics.top import processes
from onecopy.cli.diagnostics.top.processes import measure

MB = 10**6


def family(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        ("b'x' * 80_000_000", "None"),
        ("store(sys.argv[1], cached=8, size=10**7)", "None"),
        (
            "store(sys.argv[1], cached=8, size=10**7)",
            "[data.view(index, Views()).max() for index in range(8)]",
        ),
        ("mmap.mmap(-1, 80_000_000)", "[data.write(bytes(1000)) for _ in range(80_000)] and None"),
    ],
    ids=["heap", "cache never mapped", "cache mapped by all", "other shared memory"],
)
def test_memory_that_three_processes_share_counts_once(make, use, name):
    code = f"""
        import mmap
        from onecopy.memory.stores.views import Views
        pause()
        data = {make}
        os.fork() and os.fork()
        {use}
        pause()
    """
    with job(code, name) as running:
        before = measure([running.pid]).total_bytes
        running.resume()
        running.wait_for(3)
        assert 78 * MB < measure(family(running.pid)).total_bytes - before < 95 * MB


def test_mapped_files_do_not_count():
    code = """
        import importlib.util, mmap, pathlib
        folder = pathlib.Path(importlib.util.find_spec("torch").origin).parent
        file = open(folder / "lib" / "libtorch_cpu.so", "rb")
        pause()
        data = mmap.mmap(file.fileno(), 50_000_000, prot=mmap.PROT_READ)
        data[::4096]
        pause()
    """
    with job(code) as running:
        before, resident = measure([running.pid]).total_bytes, psutil.Process(running.pid).memory_info().rss
        running.resume()
        running.wait_for()
        assert psutil.Process(running.pid).memory_info().rss - resident > 40 * MB
        assert measure([running.pid]).total_bytes - before < 5 * MB


def test_kernels_without_a_rollup_get_the_same_figures():
    with job("data = b'x' * 50_000_000; os.fork(); pause()", pauses=2) as running:
        summed, rollup = processes._sum_mappings(running.pid), processes._rollup(running.pid)
    assert summed[b"Pss_Anon"] == pytest.approx(rollup[b"Pss_Anon"], rel=0.05)
    assert summed[b"Anonymous"] == rollup[b"Anonymous"]


def test_processes_that_have_ended_are_left_out():
    with subprocess.Popen(["true"]) as zombie:
        os.waitid(os.P_PID, zombie.pid, os.WEXITED | os.WNOWAIT)
        assert list(measure([zombie.pid, 1 << 23, os.getpid()]).usage) == [os.getpid()]
