import json
import os
import re
from contextlib import closing

import pytest
from support.running import job, onecopy
from support.stores import Rows, fill, new_identity

from onecopy.memory.inventory import inventory
from onecopy.memory.segments.header import Identity
from onecopy.memory.segments.placement import Placement
from onecopy.memory.stores.keyed import KeyedStore, ListedStore
from onecopy.memory.stores.records import RecordStore


def keep(name, directory, *, total=10, cached=3):
    identity = Identity("samples", name, os.urandom(16).hex(), total)
    with closing(RecordStore.open(identity, Placement.of(keep=True, directory=directory))) as store:
        for index in range(cached):
            store.put(index, [bytes(100_000)])


def kept_files(directory):
    return sorted(directory.glob("onecopy-*/*.kept"))


def listed(name, *arguments, **options):
    return [
        entry for entry in json.loads(onecopy("ls", "--json", *arguments, **options)) if entry["name"] == name
    ]


def test_ls_finds_a_kept_cache_by_option_or_variable(name, tmp_path):
    keep(name, tmp_path)
    (entry,) = listed(name, "--directory", tmp_path)
    assert (entry["cached"], entry["total"], entry["kept"], entry["pids"]) == (3, 10, True, [])
    assert 300_000 < entry["nbytes"] < 500_000
    assert listed(name, env={"ONECOPY_DIR": str(tmp_path)}) == [entry]
    assert listed(name) == []


@pytest.mark.parametrize("env", [{}, {"COLUMNS": "30"}], ids=["pipe", "narrow"])
def test_ls_shows_a_name_whole_and_as_text(env, name, tmp_path):
    keep(f"[red]\x1b[2J{name}" + "x" * 200, tmp_path)
    output = onecopy("ls", "--directory", tmp_path, env=env)
    assert f"[red]\\x1b[2J{name}" + "x" * 200 in output and "3 of 10 (30%)" in output
    assert "\x1b" not in output


def test_rm_removes_every_cache_of_the_name_and_no_other(name, tmp_path):
    for each in (name, name, f"{name}-other"):
        keep(each, tmp_path)
    assert onecopy("rm", name, env={"ONECOPY_DIR": str(tmp_path)}).count("Removed") == 2
    (left,) = kept_files(tmp_path)
    assert f"{name}-other".encode() in left.read_bytes()


def test_rm_takes_a_relative_path_to_an_image_root(tmp_path):
    (root := tmp_path / "data" / "train").mkdir(parents=True)
    keep(str(root), tmp_path)
    onecopy("rm", "data/train/", "--directory", ".", cwd=tmp_path)
    assert kept_files(tmp_path) == [] and root.is_dir()


def test_rm_takes_a_url_as_warm_took_it_and_shows_no_credentials(name, tmp_path):
    keep(f"s3://{name}/train", tmp_path)
    command = "rm", f"s3://me:hunter2@{name}/train/", "--directory", tmp_path
    assert "hunter2" not in onecopy(*command) + onecopy(*command, status=1) and kept_files(tmp_path) == []


def test_rm_refuses_a_cache_in_use_unless_forced(name, tmp_path):
    code = "cache = store(sys.argv[1], keep=True, directory=sys.argv[2]); pause(); cache.read(0)[0]; pause()"
    with job(code, name, tmp_path) as user:
        refusal = onecopy("rm", name, "--directory", tmp_path, status=1)
        assert f"PID {user.pid}" in refusal and "--force" in refusal and kept_files(tmp_path)
        assert "is in" in onecopy("rm", name, "--force", "--directory", tmp_path.parent, status=1)
        onecopy("rm", name, "--force", "--directory", tmp_path)
        assert kept_files(tmp_path) == []
        user.resume()
        user.wait_for()


def test_a_cache_with_no_file_is_listed_and_rm_says_who_holds_it(name):
    with job("cache = store(sys.argv[1]); pause()", name) as user:
        (entry,) = listed(name)
        assert user.pid in entry["pids"] and not entry["kept"]
        refusal = onecopy("rm", name, "--force", status=1)
        assert str(user.pid) in refusal and "no file" in refusal


def test_a_damaged_file_is_listed_and_can_be_removed(name, tmp_path):
    keep(name, tmp_path)
    (file,) = kept_files(tmp_path)
    os.truncate(file, 100)
    assert listed(file.name, "--directory", tmp_path)[0]["kind"] == "unreadable"
    onecopy("rm", file.name, "--directory", tmp_path)
    assert not file.exists()


def test_a_missing_name_or_folder_is_a_clear_error(name, tmp_path):
    assert f"no cache named '{name}'" in onecopy("rm", name, status=1)
    assert "is not a folder" in onecopy("ls", "--directory", tmp_path / "missing", status=1)


def test_the_fill_of_a_huge_index_is_estimated(name, tmp_path):
    identity = Identity("samples", name, os.urandom(16).hex(), 20_000_000)
    with closing(RecordStore.open(identity, Placement.of(directory=tmp_path))) as store:
        store._words()[:5_000_000] = 2
        (entry,) = [entry for entry in inventory(str(tmp_path)) if entry.name == name]
    assert entry.cached == pytest.approx(5_000_000, rel=0.01)


def test_ls_top_and_rm_take_a_keyed_store_and_its_listing_as_one(name, tmp_path):
    keyed = KeyedStore.open(new_identity(name, form="pixels"), Placement.of(keep=True, directory=tmp_path))
    fill(keyed, range(30), size=1000 - 40)
    line = next(line for line in onecopy("ls").splitlines() if name in line)
    assert line.split()[1:5] == ["30", "pixels", "1.0", "kB"]
    assert re.search(f"Cache {name}: .*samples 30\n", onecopy("top", os.getpid(), "--duration", 0))
    with closing(ListedStore.over(keyed, new_identity(name, 40), Rows(range(40)))):
        (entry,) = listed(name, "--directory", tmp_path)
        assert (entry["cached"], entry["total"], entry["form"], entry["sample_bytes"]) == (
            30,
            40,
            "pixels",
            1024,
        )
        assert "in use" in onecopy("rm", name, "--directory", tmp_path, status=1)
    assert "Removed" in onecopy("rm", name, "--directory", tmp_path)
    assert not list(tmp_path.glob("*/*"))


def test_a_memoized_function_is_one_entry_and_rm_removes_it(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    code = """
        import onecopy
        def size_for_rm(path):  # `rm` goes by name, so no other test may use this one.
            return os.path.getsize(path)
        read = onecopy.memoize(size_for_rm, keep=True, directory=sys.argv[1])
        read(sys.argv[2])
        pause()
    """
    with job(code, tmp_path / "caches", tmp_path / "a.txt") as running:
        (entry,) = [entry for entry in inventory() if running.pid in entry.pids]
    assert (entry.cached, entry.total, entry.kept) == (1, None, True)
    assert "Removed" in onecopy("rm", entry.name, "--directory", tmp_path / "caches")
    assert not list(tmp_path.glob("caches/*/*"))
