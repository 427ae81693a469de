import json
import os
import shutil
import subprocess

import psutil
import pytest
from support import run, running
from support.faults import wait_until
from support.running import command_line, job
from support.servers import web_server
from support.shards import write_shards
from typer.testing import CliRunner

import onecopy
from onecopy.cli.commands import app
from onecopy.cli.compare import _stage
from onecopy.cli.compare_rank import ram_bytes
from onecopy.cli.files import list_images
from onecopy.cli.output import make_progress


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_help_lists_every_command_without_importing_torch():
    report = "atexit.register(lambda: print('torch' in sys.modules))"
    output = run("-c", f"import atexit, sys, onecopy.cli.app as cli; {report}; cli.main()", "--help")
    assert output.endswith("False\n")
    assert all(
        command in output for command in ("run", "compare", "plan", "warm", "ls", "rm", "top", "doctor")
    )


def test_compare_measures_three_ways_on_its_own_photos():
    report = json.loads(invoke("compare", "--samples", 64, "--epochs", 2, "--workers", 1, "--json"))
    assert (report["ranks"], report["samples"], report["in_page_cache"]) == (2, 64, True)
    assert [result.pop("way") for result in report["results"]] == ["stock", "list", "onecopy"]
    assert all(len(result) == 3 and min(result.values()) > 0 for result in report["results"])


@pytest.mark.parametrize("command", ["compare", "plan", "warm"])
def test_a_missing_or_empty_folder_is_named(command, tmp_path):
    for folder in (tmp_path / "nowhere", tmp_path / ("x" * 300), tmp_path):
        with pytest.raises(onecopy.OnecopyError, match="ROOT/CLASS/IMAGE"):
            invoke(command, folder)


def test_compare_counts_a_cache_that_is_in_a_file(name, tmp_path):
    with job(
        "pause(); cache = store(sys.argv[1], size=10**7, directory=sys.argv[2]); pause()", name, tmp_path
    ) as rank:
        before = ram_bytes([rank.pid])
        rank.resume()
        rank.wait_for()
        assert 30e6 < ram_bytes([rank.pid]) - before < 45e6


def test_a_terminated_compare_leaves_no_files_and_no_ranks(folder, tmp_path):
    command = command_line("compare", folder, "--samples", 64, "--epochs", 100)
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(tmp_path)}) as compare:
        launchers = []
        wait_until(lambda: launchers.extend(_launchers(compare.pid)) or launchers)
        compare.terminate()
    assert not launchers[0].is_running() and list(tmp_path.glob("onecopy-compare-*")) == []


def _launchers(pid):
    children = (child for child in psutil.process_iter(["ppid", "cmdline"]) if child.info["ppid"] == pid)
    return [child for child in children if "torch.distributed.run" in (child.info["cmdline"] or ())]


def test_compare_names_a_broken_file(folder):
    (folder / "class1/001.jpg").write_text("")
    with pytest.raises(onecopy.OnecopyError, match="001.jpg.*empty"):
        invoke("compare", folder)


def test_plan_foresees_each_caches_size_and_its_line_runs(folder):
    report = json.loads(invoke("plan", folder, "--size", 48, "--json"))
    assert len(report["options"]) == 4
    for option in report["options"]:
        actual = onecopy.warm(
            onecopy.ImageFolder(folder, size=option["size"], store=option["store"]), progress=False
        )
        assert option["nbytes"] == pytest.approx(actual.nbytes, rel=0.05)
    exec(report["line"], names := {"onecopy": onecopy, "transform": None})
    assert min(names["dataset"][0][0].size) == 48


def test_plan_says_what_does_not_fit(folder, monkeypatch):
    monkeypatch.setattr("onecopy.memory.budget.spare_ram_bytes", lambda: 20_000)
    output = invoke("plan", folder, "--size", 32)
    assert "% of it" in output and "store='jpeg'" in output


@pytest.mark.parametrize("from_list", [False, True])
def test_warm_keeps_a_cache_that_its_line_finds(folder, tmp_path, from_list):
    (tmp_path / "list.txt").write_text(
        "".join(f"{path.relative_to(folder)} 0\n" for path in folder.rglob("*.jpg"))
    )
    source = [tmp_path / "list.txt", "--root", folder] if from_list else [folder]
    output = run("-m", "onecopy", "warm", *source, "--size", "20x30", "--directory", tmp_path / "kept")
    exec(output.splitlines()[-1], names := {"onecopy": onecopy, "transform": None})
    assert onecopy.stats(names["dataset"]).cached == 12
    assert names["dataset"][0][0].size == (30, 20)


def test_warms_line_reads_past_the_files_that_warm_went_past(folder, tmp_path):
    (folder / "class0/000.jpg").write_text("")
    with pytest.warns(onecopy.OnecopyWarning):
        output = invoke("warm", folder, "--on-error", "substitute", "--directory", tmp_path / "kept")
        exec(output.splitlines()[-1], names := {"onecopy": onecopy, "transform": None})
        assert names["dataset"][0][0].mode == "RGB"


def test_warms_errors_name_its_own_options(folder, tmp_path):
    command = ["warm", folder, "--directory", tmp_path / "kept"]
    (folder / "empty").mkdir()
    assert "Pass --allow-empty" in running.onecopy(*command, status=1)
    (folder / "class0/000.jpg").write_text("")
    assert "Pass --on-error substitute" in running.onecopy(*command, "--allow-empty", status=1)


def test_warm_says_that_a_folder_takes_no_root(folder, tmp_path):
    with pytest.warns(onecopy.OnecopyWarning, match="--root"):
        invoke("warm", folder, "--root", tmp_path, "--directory", tmp_path / "kept")


@pytest.mark.parametrize("packing", ["zip", "gztar"])
def test_plan_and_warm_read_an_archive(folder, tmp_path, packing):
    root = shutil.make_archive(str(tmp_path / "data"), packing, tmp_path, "photos") + "/photos"
    assert json.loads(invoke("plan", root, "--json"))["samples"] == 12
    assert ("can only be warmed" in invoke("plan", root)) == (packing == "gztar")
    output = invoke("warm", root, "--directory", tmp_path / "kept")
    exec(output.splitlines()[-1], names := {"onecopy": onecopy, "transform": None})
    assert list(names["dataset"]) == list(onecopy.ImageFolder(folder))


def test_plan_names_the_root_where_the_classes_lie_one_level_down(folder, tmp_path):
    archive = shutil.make_archive(str(tmp_path / "data"), "zip", tmp_path, "photos")
    with pytest.warns(onecopy.OnecopyWarning, match="pass '.*data.zip/photos' as the root"):
        invoke("plan", archive)


def test_the_commands_read_a_url_and_print_no_credentials(folder, tmp_path):
    with web_server(folder) as server:
        url = server.url.replace("//", "//me:hunter2@")
        outputs = invoke("plan", url), invoke("warm", url, "--directory", tmp_path / "kept")
        storage, files = list_images(url)
        with make_progress() as progress:
            staged = _stage(storage, files, 24, tmp_path / "staged", progress)
    assert all(server.url in output and "hunter2" not in output for output in outputs)
    assert {path.read_bytes() for path in staged.glob("*/*")} == {p.read_bytes() for p in folder.glob("*/*")}


def test_warm_takes_a_lists_columns_and_suffix(folder, tmp_path):
    rows = "".join(f"7,{path.relative_to(folder).with_suffix('')},1,0\n" for path in folder.rglob("*.jpg"))
    (tmp_path / "list.csv").write_text("id,name,cat,dog\n" + rows)
    command = ["warm", tmp_path / "list.csv", "--root", folder, "--directory", tmp_path / "kept"]
    command += ["--path-column=-3", "--label-column", "dog", "--label-column", "cat"]
    with pytest.raises(onecopy.OnecopyError, match="Pass --suffix .jpg"):
        invoke(*command)
    exec(
        invoke(*command, "--suffix", ".jpg").splitlines()[-1],
        names := {"onecopy": onecopy, "transform": None},
    )
    assert onecopy.stats(names["dataset"]).cached == 12 and names["dataset"][0][1].tolist() == [0, 1]


def test_plan_and_warm_take_shards(tmp_path):
    pattern, kept = write_shards(tmp_path / "shards"), tmp_path / "kept"
    planned = json.loads(invoke("plan", tmp_path / "shards", "--size", 20, "--json"))
    assert planned["samples"] == 24 and "Shards(" in planned["line"]
    line = invoke("warm", pattern, "--fields", "jpg cls", "--size", 20, "--directory", kept).splitlines()[-1]
    exec(line, scope := {"onecopy": onecopy, "transform": None})
    stats = onecopy.stats(scope["dataset"])
    estimate = next(each["nbytes"] for each in planned["options"] if each["size"] == 20)
    assert stats.cached == 24 and 0.7 < estimate / stats.nbytes < 1.3
    assert invoke("plan", pattern, "--size", 20).startswith("About 24 images")


def test_warm_names_a_lists_options_as_flags(tmp_path):
    (tmp_path / "rows.txt").write_text("absent.jpg 0\n")
    with pytest.raises(onecopy.OnecopyError, match=r"Pass --root, .* --path-column"):
        invoke("warm", tmp_path / "rows.txt", "--directory", tmp_path / "kept")
