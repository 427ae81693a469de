"""Files that vanish, namespaces that hide a process, and paths that another user has taken."""

import os
import shutil
from pathlib import Path

import pytest
from support.faults import Bell, Child, Numbered, forked, mount, private_tmpfs, unshare
from torch.utils.data import DataLoader

import onecopy
from onecopy.memory.segments.folder import folder_path

STRANGER = 54321


@pytest.fixture(autouse=True)
def _one_job(name, monkeypatch):
    monkeypatch.setenv("ONECOPY_JOB", name)


def count_cached(name, placement):
    return onecopy.stats(onecopy.cache(Numbered(), name, **placement)).cached


def delete_in_mid_epoch(name, placement):
    private_tmpfs("/dev/shm", "64m")
    go = Bell()
    newcomer = Child(lambda: go.wait() or count_cached(name, placement))
    source = Numbered()
    dataset = onecopy.cache(source, name, **placement)
    for array, label in DataLoader(dataset, batch_size=None, num_workers=2):
        assert (array.numpy() == source.expected(label)).all()
        if label == 10:
            shutil.rmtree(folder_path(None))
    source.loads = 0
    source.check(dataset)
    assert source.loads == 0
    go.ring()
    seen = newcomer.result()
    dataset.close()
    return seen


@pytest.mark.parametrize(
    ("placement", "seen_by_a_newcomer"), [({}, 64), ({"keep": True}, 0), ({"directory": "/dev/shm"}, 0)]
)
def test_deleting_our_files_in_mid_epoch_harms_no_running_job(name, placement, seen_by_a_newcomer):
    assert forked(delete_in_mid_epoch, name, placement) == seen_by_a_newcomer


def rank_in_namespaces(name, kinds, directory, go):
    def rank():
        if "pid" in kinds:
            mount("proc", "/proc")
        try:
            return count_cached(name, {"directory": directory})
        except onecopy.OnecopyError as error:
            return str(error)

    unshare(*kinds)
    go.wait()
    return forked(rank)  # Only a child enters a new PID namespace.


@pytest.mark.parametrize("in_directory", [False, True])
@pytest.mark.parametrize("kinds", [("mount",), ("user",), ("pid", "mount")], ids="+".join)
def test_a_rank_in_another_namespace_shares_or_names_the_way_to(name, tmp_path, kinds, in_directory):
    go, directory, source = Bell(), tmp_path if in_directory else None, Numbered()
    rank = Child(rank_in_namespaces, name, kinds, directory, go)
    dataset = onecopy.cache(source, name, directory=directory)
    source.check(dataset)
    go.ring()
    outcome = rank.result()
    if in_directory or kinds == ("mount",):
        assert outcome == len(source)
    else:
        assert "ONECOPY_DIR" in outcome


def give_away(path):
    try:
        os.chown(path, STRANGER, STRANGER)
    except OSError:
        pytest.skip("needs the privilege to give a file to another user")


def link_in_its_place(path):
    path.rename(moved := path.with_name("moved"))
    path.symlink_to(moved)


def pipe_in_its_place(path):
    path.unlink()
    os.mkfifo(path, 0o600)


@pytest.mark.parametrize(
    ("target", "tamper"),
    [
        ("file", give_away),
        ("file", link_in_its_place),
        ("file", pipe_in_its_place),
        ("file", lambda path: path.chmod(0o666)),
        ("folder", give_away),
        ("folder", link_in_its_place),
    ],
)
def test_what_is_not_ours_alone_is_never_read_or_written(name, tmp_path, target, tamper):
    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    source = Numbered()
    dataset = onecopy.cache(source, name, directory=tmp_path, keep=True)
    source.check(dataset, range(5))
    dataset.close()
    (file,) = Path(folder_path(tmp_path)).iterdir()
    tamper(file if target == "file" else file.parent)
    before = contents()
    for keep in (False, True):
        with pytest.raises(onecopy.OnecopyError, match=str(file.parent)):
            onecopy.cache(source, name, directory=tmp_path, keep=keep)
    assert contents() == before
