import json
import resource

from diagnostics.running import onecopy

from onecopy.diagnostics.checks import logind_removes_ipc

CHECKS = "memfd, discovery, /dev/shm, cgroup limit, open files, kept directory, RemoveIPC, decoders, CUDA"


def test_a_working_machine_passes_and_nothing_is_left_behind(tmp_path):
    results = {
        result["name"]: result for result in json.loads(onecopy("doctor", "--json", "--directory", tmp_path))
    }
    assert list(results) == CHECKS.split(", ")
    assert {results[name]["status"] for name in ("memfd", "discovery", "decoders")} == {"ok"}
    assert all(bool(result["remedy"]) == (result["status"] != "ok") for result in results.values())
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_each_problem_gets_a_remedy(tmp_path):
    (tmp_path / "[red]file").touch()
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    (tmp_path / "torch.py").write_text("import os; os._exit(139)")
    output = onecopy(
        "doctor",
        status=1,
        env={"ONECOPY_DIR": str(tmp_path / "[red]file"), "PYTHONPATH": str(tmp_path), "COLUMNS": "500"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200)),
    )
    lines = output.splitlines()
    for status, cause, remedy in [
        ("warning", "may open 200", "nofile"),
        ("failed", "[red]file", "ONECOPY_DIR"),
        ("failed", "libGL.so.1", "pip install"),
        ("warning", "status 139", "driver"),
    ]:
        number = next(number for number, line in enumerate(lines) if cause in line)
        assert lines[number].startswith(status) and remedy in lines[number + 1]


def test_remove_ipc_is_read_as_logind_reads_it(tmp_path):
    (drop_ins := tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (drop_ins.parent / "logind.conf").write_text("[Login]\n#RemoveIPC=no\n")
    assert logind_removes_ipc(tmp_path)
    (drop_ins / "10-cluster.conf").write_text("[Login]\nRemoveIPC = no\n")
    assert not logind_removes_ipc(tmp_path)
    (drop_ins / "20-site.conf").write_text("[Login]\nRemoveIPC=yes\n")
    assert logind_removes_ipc(tmp_path)
