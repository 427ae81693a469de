"""`onecopy run` is the command that it runs, with the hooks in each Python below it."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
from support import ROOT, environment
from support.running import command_line

FACTS = """
import json, os, signal, sys
print(json.dumps({
    "argv": sys.argv, "path": sys.path, "name": __name__, "stdin": sys.stdin.read(),
    "libraries": sorted({"numpy", "torch", "PIL", "cv2", "typer", "rich", "psutil"} & set(sys.modules)),
    "site": getattr(sys.modules.get("sitecustomize"), "__file__", None),
}))
"""
OPTIONS = "from onecopy.hooks import session; print(session.current.options)"


@pytest.fixture
def call(tmp_path):
    def call(command, *, status=0, env=None, **options):
        done = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            cwd=tmp_path,
            env=env or environment(),
            **{"input": "", **options},
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return call


def run(*words):
    return command_line("run", *words)


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"], ["-mtrain"]], ids=" ".join)
@pytest.mark.parametrize("has_site", [False, True])
def test_a_script_sees_what_it_would_alone(start, has_site, call, tmp_path):
    (tmp_path / "train.py").write_text(FACTS)
    (tmp_path / "site").mkdir()
    if has_site:
        (tmp_path / "site" / "sitecustomize.py").write_text("import sys; print('theirs', file=sys.stderr)")
    words = [*start, "--quiet", "--", "--help", "", "--max-bytes", "a b"]
    given = {"env": environment(PYTHONPATH=f"{tmp_path}/site:{ROOT}/src"), "input": "typed"}
    alone, ours = call([sys.executable, *words], **given), call(run("--keep", *words), **given)
    assert json.loads(ours.stdout) == json.loads(alone.stdout)
    assert ours.stderr == 2 * alone.stderr == "theirs\n" * 2 * has_site  # `onecopy` is a Python program too.


def test_a_broken_sitecustomize_is_reported_and_keeps_no_hook_out(call, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("1 / 0")
    variables = environment(PYTHONPATH=f"{tmp_path}/site:{ROOT}/src")
    done = call(run(sys.executable, "-c", OPTIONS), env=variables)
    assert "Options(" in done.stdout and done.stderr.count("ZeroDivisionError") == 2


def test_any_command_keeps_its_arguments_and_status(call):
    assert (
        call(run("--", "sh", "-c", 'echo "$@"; exit 7', "-", "--", "--quiet"), status=7).stdout
        == "-- --quiet\n"
    )


def test_a_command_ignores_the_signals_that_it_would_alone(call):
    command = ["grep", "^Sig[IB]", "/proc/self/status"]
    assert call(["nohup", *run(*command)]).stdout == call(["nohup", *command]).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_command_itself(number):
    code = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = run(sys.executable, "-c", code)
    with subprocess.Popen(command, env=environment(), preexec_fn=as_in_a_terminal, **pipes) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number)
        assert process.wait() == -number


def test_an_inner_run_keeps_the_options_that_it_does_not_name(call, tmp_path):
    code = f"{OPTIONS}; import os; print(os.environ['PYTHONPATH'].count('startup'))"
    inner = run("--max-bytes=2kB", sys.executable, "-c", code)
    done = call(run("--max-bytes", "1kB", "--quiet", "--directory", "here", *inner))
    assert done.stdout == f"Options(max_bytes=2000, keep=False, directory='{tmp_path}/here', quiet=True)\n1\n"


def test_a_python_without_onecopy_runs_as_alone(call, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    command = ["other/bin/python", "-c", FACTS]
    # The tests find onecopy through PYTHONPATH, so `run` is told of it in another way.
    code = f"import sys; sys.path.insert(0, '{ROOT}/src'); from onecopy.cli.app import main; main()"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ours, alone = (
        call(each, env=variables) for each in ([sys.executable, "-c", code, "run", *command], command)
    )
    assert (ours.stdout, ours.stderr) == (alone.stdout, "")


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ([], 2, "give a script"),
        (["-m"], 2, "give a script"),
        (["absent.py"], 2, "cannot find the script 'absent.py'"),
        (["absent\x1b"], 127, r"cannot find the command 'absent\x1b'"),
        ([""], 127, "cannot find the command ''"),
        (["notes"], 127, "Write ./notes"),
        (["./notes"], 126, "Permission denied"),
        (["--lr", "0.1", "train.py"], 2, "unrecognized arguments: --lr"),
        (["--directory"], 2, "expected one argument"),
        (["--max-bytes", "lots", "true"], 1, "'lots' is not a size"),
        (["--help"], 0, "--max-bytes"),
    ],
)
def test_a_wrong_command_line_is_explained(words, status, message, call, tmp_path):
    (tmp_path / "notes").touch()
    done = call(run(*words), status=status)
    assert message in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_ranks_share_one_cache_and_one_report(call, tmp_path, folder):
    script = """
        import os, sys
        import torch.distributed as dist
        from torch.utils.data import DataLoader
        from support.hooked import Files
        from onecopy.hooks import session

        def size(image):
            return len(image.tobytes())

        dist.init_process_group("gloo")
        dataset = Files(sys.argv[1], size)
        for epoch in range(2):  # Each rank reads what the other has read before.
            list(DataLoader(dataset, 3, sampler=range((dist.get_rank() + epoch) % 2, 12, 2), num_workers=1))
            dist.barrier()
        os.write(1, b"%d\\n" % session.current.files().store.segment.inode()[1])
        dist.destroy_process_group()
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    variables = environment(PYTHONPATH=f"{ROOT}/src:{ROOT}/tests:{ROOT}/tests/support/rank_site")
    done = call(run("--directory", "cache", *launcher, "train.py", folder), env=variables)
    first, second = done.stdout.split()
    assert first == second
    assert done.stderr.count("The loop over") == done.stderr.count("over Files at train.py:14 ") == 1
    assert "12 reads by Image.open, 50% hits" in done.stderr and "holds 12 files" in done.stderr
    assert [path for path in (tmp_path / "cache").rglob("*") if path.is_file()] == []
