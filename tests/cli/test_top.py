import json
import os
import pty
import signal
import subprocess
import sys
import termios

import pytest
from PIL import Image
from support.running import command_line, job, onecopy

from onecopy.cli.diagnostics.top.readings import Watch
from onecopy.errors import OnecopyError

HOSTILE = "[red]x[/blue] \x1b[31m:smile:"
SHOWN = "[red]x[/blue] \\x1b[31m:smile:"
HOLD = "cache = store(sys.argv[1], size=10**7); os.fork(); pause()"


@pytest.fixture(scope="module")
def holder():
    with job(HOLD, HOSTILE, pauses=2) as running:
        yield running


def test_json_is_one_reading_and_needs_no_torch(holder):
    command = command_line("top", holder.pid, "--json")
    done = subprocess.run([command[0], "-X", "importtime", *command[1:]], capture_output=True, check=True)
    reading = json.loads(done.stdout)
    parent, child = reading["processes"]
    assert (parent["pid"], child["parent_pid"], child["role"]) == (holder.pid, holder.pid, "worker")
    assert (
        30e6
        < reading["total_bytes"]
        < 30e6 + parent["proportional_bytes"] + child["proportional_bytes"] + 1e6
    )
    (cache,) = reading["caches"]
    assert (cache["name"], cache["cached"], cache["total"]) == (HOSTILE, 3, 10)
    assert b" psutil\n" in done.stderr and b" torch\n" not in done.stderr


def test_a_pipe_gets_one_plain_view_with_names_as_text(holder):
    output = onecopy("top", holder.pid, "--interval", 0.01, env={"COLUMNS": "2000"})
    assert output.count("True total") == 1 and "3 of 10 (30%)" in output
    assert output.count(SHOWN) == 3  # two command lines and the cache
    assert "\x1b" not in output


@pytest.mark.parametrize("columns", [12, 40])
def test_a_narrow_terminal_keeps_the_figures_whole(holder, columns):
    output = onecopy(
        "top", holder.pid, "--duration", 0, env={"COLUMNS": str(columns), "PYTHONIOENCODING": "ascii"}
    )
    assert max(map(len, output.splitlines())) <= columns
    assert "True total" in output
    if columns == 40:
        assert output.splitlines()[1].split()[:2] == [str(holder.pid), "main"]


def test_a_closed_pipe_is_no_traceback(holder):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(command_line("top", holder.pid, "--json"), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.parametrize("ending", ["the job ends", "SIGTERM"])
def test_the_live_view_restores_the_screen_and_saves_its_chart(ending, name, tmp_path):
    chart, (screen, terminal) = tmp_path / "memory.png", pty.openpty()
    if hasattr(termios, "tcsetwinsize"):
        termios.tcsetwinsize(terminal, (24, 80))
    with job(HOLD, name, pauses=2) as running:
        command = command_line("top", running.pid, "--interval", 0.05, "--plot", chart)
        top = subprocess.Popen(command, stdout=terminal, env={**os.environ, "TERM": "xterm"})
        os.close(terminal)
        shown = b""
        while shown.count(b"True total") < 3:
            shown += os.read(screen, 65536)
        if ending == "SIGTERM":
            top.send_signal(signal.SIGTERM)
        else:
            running.process.stdin.close()
        with pytest.raises(OSError):  # How a terminal says that its program has ended.
            while True:
                shown += os.read(screen, 65536)
    os.close(screen)
    assert top.wait() == 0
    after_restoring = shown.partition(b"\x1b[?1049l")[2]
    assert b"True total" in after_restoring
    assert (b"The job has ended" in after_restoring) == (ending == "the job ends")
    with Image.open(chart) as image:
        assert (0, 114, 178) in {colour for _, colour in image.convert("RGB").getcolors(1 << 20)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([1 << 23], "there is no process 8388608"),
        ([10**30, "--json"], "there is no process"),
        (["--interval", "nan"], "--interval"),
        (["--interval", "0"], "above 0"),
        (["--duration", "-1"], "--duration is -1"),
        (["--plot", "x" * 300 + ".png"], "cannot write"),
        (["--plot", "memory.txt"], ".png"),
        (["--plot", "missing/memory.png"], "cannot write"),
    ],
)
def test_bad_input_gets_a_clear_message(arguments, message, tmp_path):
    assert message in onecopy("top", *arguments, status=1, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_another_users_process_is_refused_by_name():
    if os.getuid():
        if os.stat("/proc/1").st_uid == os.getuid():
            pytest.skip("needs a process of another user")
        with pytest.raises(OnecopyError, match="another user"):
            Watch(1)
        return
    # The interpreter's own files may be closed to another user, so a first run imports what it needs.
    code = (
        "import os; from onecopy.cli import app, commands; "
        "commands.app(standalone_mode=False); os.setuid(65534); app.main()"
    )
    command = [sys.executable, "-c", code, "top", str(os.getpid()), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "another user (root)" in done.stderr
