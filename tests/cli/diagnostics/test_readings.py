import os
import signal
import subprocess
import sys

from support.running import Job, job

from onecopy.cli.diagnostics.top.advice import advise
from onecopy.cli.diagnostics.top.readings import Watch, common_limit_bytes


def follow(step):
    """Return the advice on two forked workers from a watch that saw `step`, and from one that came late."""
    code = f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        rows = [f"{{index:0100d}}" for index in range(500_000)]
        if not (os.fork() and os.fork()):
            os.write(1, b"\\n")
            signal.sigtimedwait([signal.SIGUSR1], 120)
            kept = {step}
        pause()
    """
    with job(code, pauses=3) as running:
        watch = Watch(running.pid)
        first = watch.read()
        for row in first.rows[1:]:
            os.kill(row.process.pid, signal.SIGUSR1)
        running.wait_for(2)
        second = watch.read()
        late = advise(Watch(running.pid).read())
    assert advise(first) == []
    assert [row.growth_bytes_per_minute > 10**7 for row in second.rows[1:]] == [True, True]
    return " ".join(advise(second)), " ".join(late)


def test_workers_that_read_a_list_are_said_to_grow_by_copy_on_write():
    watched, late = follow("sum(map(len, rows))")
    assert "2 workers are growing by copy-on-write" in watched
    assert "2 workers have probably grown by copy-on-write" in late


def test_a_leak_is_not_taken_for_copy_on_write():
    for advice in follow("b'x' * 100_000_000"):
        assert "made after the fork" in advice and "copy-on-write" not in advice


def test_ranks_with_similar_heaps_are_pointed_to_once():
    code = """
        import subprocess
        rank = "import os, sys; data = b'x' * int(sys.argv[1]); print(flush=True); os.read(0, 1)"
        for number, size in enumerate([100_000_000, 104_000_000, 1000]):
            subprocess.Popen([sys.executable, "-c", rank, str(size)], env={**os.environ, "RANK": str(number)})
        pause()
    """
    with job(code, pauses=4) as running:
        (note,) = advise(Watch(running.pid).read())
    assert "2 ranks hold similar private copies" in note and "onecopy.once" in note


def test_the_total_of_two_jobs_is_not_held_against_the_limit_of_one(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    for group, limit in [(tmp_path, 100), (first, 30), (second, 40)]:
        group.mkdir(exist_ok=True)
        (group / "memory.max").write_text(f"{limit}\n")
        (group / "memory.current").write_text("0\n")
    assert common_limit_bytes([{first, tmp_path}, set()]) == 30
    assert common_limit_bytes([{first, tmp_path}, {second, tmp_path}]) == 100
    assert common_limit_bytes([{first}, {second}]) is None


def test_processes_that_end_during_a_reading_do_no_harm():
    code = """
        import select
        os.write(1, b"\\n")
        while not select.select([0], [], [], 0)[0]:
            if not os.fork():
                os._exit(0)
            os.wait()
    """
    with job(code) as running:
        watch = Watch(running.pid)
        for _ in range(40):
            reading = watch.read()
            assert reading.rows[0].process.pid == running.pid
            assert advise(reading) == []


def test_a_torchrun_job_is_found_and_shown_as_launcher_rank_and_workers(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os\n"
        "from torch.utils.data import DataLoader\n"
        "batches = iter(DataLoader(range(100), num_workers=2, multiprocessing_context='fork'))\n"
        "next(batches), next(batches), os.write(1, b'\\n'), os.read(0, 1)\n"
    )
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1", str(script)]
    in_slurm = {**os.environ, "SLURM_PROCID": "0"}  # The launcher then has a rank's number too.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=in_slurm) as launcher:
        Job(launcher).wait_for()
        rows = Watch(launcher.pid).read().rows
        found = {row.process.pid for row in Watch().read().rows}
    tree = [(row.process.role, row.process.depth) for row in rows]
    assert tree == [("launcher", 0), ("rank", 1), ("worker", 2), ("worker", 2)]
    assert {row.process.pid for row in rows} <= found
