import json
import re
import resource

import pytest
from support.running import onecopy

from onecopy.cli.diagnostics.doctor.checks import logind_removes_ipc

CHECKS = "memfd,discovery,/dev/shm,cgroup limit,open files,kept directory,RemoveIPC,decoders,kernels,CUDA"


def test_a_working_machine_passes_and_nothing_is_left_behind(tmp_path):
    results = {
        result["name"]: result for result in json.loads(onecopy("doctor", "--json", "--directory", tmp_path))
    }
    assert list(results) == CHECKS.split(",")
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


@pytest.mark.parametrize(
    ("module", "code", "cause"),
    [
        ("numpy", "raise ValueError('dtype size changed')", "libraries +ValueError: dtype size changed"),
        ("sitecustomize", "import os; del os.fstatvfs", "kept directory +the check itself failed.*fstatvfs"),
    ],
)
def test_a_broken_installation_is_a_finding_and_no_traceback(tmp_path, module, code, cause):
    (tmp_path / f"{module}.py").write_text(code)
    (tmp_path / "torch.py").write_text("raise ImportError")  # It is slow to import.
    output = onecopy("doctor", status=1, env={"PYTHONPATH": str(tmp_path), "COLUMNS": "500"})
    assert re.search(f"failed +{cause}", output)


def test_it_says_when_the_compiled_kernels_are_not_used(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    results = json.loads(
        onecopy("doctor", "--json", env={"ONECOPY_KERNELS": "library", "PYTHONPATH": str(tmp_path)})
    )
    (kernels,) = [result for result in results if result["name"] == "kernels"]
    assert kernels["status"] == "warning" and "library kernels" in kernels["detail"]


def test_remove_ipc_is_read_as_logind_reads_it(tmp_path):
    (drop_ins := tmp_path / "etc/systemd/logind.conf.d").mkdir(parents=True)
    (drop_ins.parent / "logind.conf").write_text("[Login]\n#RemoveIPC=no\n")
    assert logind_removes_ipc(tmp_path)
    (drop_ins / "10-cluster.conf").write_text("[Login]\nRemoveIPC = no\n")
    assert not logind_removes_ipc(tmp_path)
    (drop_ins / "20-site.conf").write_text("[Login]\nRemoveIPC=yes\n")
    assert logind_removes_ipc(tmp_path)
