"""Copies in RAM under each launcher, of `cache`, `memoize`, `once` and `loader=` together.

    python benchmarks/launchers.py [LAUNCHER ...]

Two ranks with one worker each read all samples. Each launcher runs twice, with little data and with much.
The figure is the growth of the job's PSS, with each cache counted whole, over the growth of the data.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
from common import check, finish

from onecopy.memory.inventory import inventory

RANKS = 2
JOB = str(Path(__file__).with_name("launched_job.py"))
LAUNCHERS = (
    *("torchrun", "torch.distributed.launch", "accelerate", "spawn", "fork", "lightning", "fabric"),
    *("mpirun", "ray", "slurm", "by-hand", "file-store", "named"),
)
_PACKAGES = {"accelerate": "accelerate", "lightning": "lightning", "fabric": "lightning", "ray": "ray"}


def is_installed(launcher):
    if launcher == "mpirun":
        return bool(shutil.which("mpirun"))
    return bool(find_spec(_PACKAGES.get(launcher, "torch")))


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def commands(launcher, arguments):
    """Return the command of each process to start, and the variables to give it."""
    python, port = sys.executable, _free_port()
    script = [JOB, launcher, *arguments]
    elastic = ["--nproc-per-node", str(RANKS), "--master-addr", "127.0.0.1", "--master-port", port]
    accelerate = ["--multi_gpu", "--num_processes", str(RANKS), "--main_process_port", port]
    mpi = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(RANKS)]
    starters = {
        "torchrun": [python, "-m", "torch.distributed.run", *elastic],
        "torch.distributed.launch": [python, "-m", "torch.distributed.launch", "--use-env", *elastic],
        "accelerate": [python, "-m", "accelerate.commands.launch", *accelerate],
        "mpirun": ["mpirun", *mpi, python],
    }
    variables = {
        "slurm": lambda rank: {"SLURM_JOB_ID": port, "SLURM_STEP_ID": "0", "SLURM_PROCID": rank},
        "by-hand": lambda rank: {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RANK": rank},
        "file-store": lambda rank: {"NUMBER": rank},
        "named": lambda rank: {"ONECOPY_JOB": f"run {port}"},
    }
    if launcher in variables:
        return [([python, *script], variables[launcher](str(rank))) for rank in range(RANKS)]
    return [([*starters.get(launcher, [python]), *script], {})]


@contextmanager
def launched(launcher, folder, *, samples, side, workers="fork"):
    """Run the job until its ranks have read all, and yield their reports. They end with the block."""
    for number in range(samples):
        Path(folder, "files/a").mkdir(parents=True, exist_ok=True)
        Path(folder, f"files/a/{number:05}.jpg").write_text(str(number))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with open(Path(folder, "output"), "w") as output:
        options = {"cwd": folder, "stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        started = [
            psutil.Popen(command, env=environment | variables, **options)
            for command, variables in commands(launcher, [str(folder), str(side), workers])
        ]
    try:
        deadline = time.monotonic() + 500
        while len(reports := list(Path(folder).glob("report-*"))) < RANKS:
            if time.monotonic() > deadline or any(process.poll() is not None for process in started):
                raise RuntimeError(f"{launcher} failed:\n{Path(folder, 'output').read_text()[-6000:]}")
            time.sleep(0.1)
        yield [json.loads(report.read_text()) for report in reports]
    finally:
        family = [each for one in started if one.poll() is None for each in one.children(recursive=True)]
        Path(folder, "done").touch()
        for process in psutil.wait_procs(started, timeout=30)[1] + family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def caches_of(reports):
    return [entry for entry in inventory() if entry.pids & {report["pid"] for report in reports}]


def job_bytes(launcher, samples, side):
    with tempfile.TemporaryDirectory() as path, launched(launcher, path, samples=samples, side=side) as ranks:
        total = sum(entry.nbytes for entry in caches_of(ranks))
        for rank in (psutil.Process(report["pid"]) for report in ranks):
            for pid in [rank.pid, *(worker.pid for worker in rank.children() if "pt_data" in worker.name())]:
                words = Path(f"/proc/{pid}/smaps_rollup").read_text().split()
                total += 1024 * int(words[words.index("Pss_Anon:") + 1])
        return total


def main(small=16, large=516, side=256):
    for launcher in sys.argv[1:] or LAUNCHERS:
        if not is_installed(launcher):
            print(f"       {launcher} is not installed")
            continue
        growth = job_bytes(launcher, large, side) - job_bytes(launcher, small, side)
        copies = growth / (4 * (large - small) * side * side * 3)
        check(f"copies under {launcher}", f"{copies:.3f}", copies <= 1.03, 1.03)
    finish()


if __name__ == "__main__":
    main()
