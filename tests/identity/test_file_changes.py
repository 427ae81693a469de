"""Which files have been rewritten, as inotify tells."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest
from support.watches import failing_inotify

from onecopy import OnecopyWarning
from onecopy.identity.file_changes import file_changes


@pytest.fixture
def changes():
    return file_changes()


def watched(changes, path):
    """Make a file, and return a function that tells whether it is still the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("old")
    changes.poll()
    changes.watch(str(path), is_link=path.is_symlink())
    since = time.monotonic_ns()

    def is_unchanged():
        changes.poll()
        return changes.is_unchanged(str(path), since)

    return is_unchanged


def test_a_write_counts_and_a_read_or_a_deletion_does_not(changes, tmp_path):
    is_unchanged = watched(changes, path := tmp_path / "a")
    path.read_text()
    path.unlink()
    assert is_unchanged()
    path.write_text("new")
    assert not is_unchanged()


def test_folders_that_trade_places_are_followed_again(changes, tmp_path):
    for _ in range(3):
        files = [watched(changes, tmp_path / name / "inner/file") for name in "ab"]
        for old, new in ("ac", "ba", "cb"):
            (tmp_path / old).rename(tmp_path / new)
        assert not any(is_unchanged() for is_unchanged in files)
        is_unchanged = watched(changes, tmp_path / "a/inner/file")
        (tmp_path / "a/inner").rename(tmp_path / "a/away")
        (tmp_path / "a/away").rename(tmp_path / "a/inner")
        assert not is_unchanged()


def test_a_new_folder_beside_watched_ones_outdates_nothing(changes, tmp_path):
    files = [watched(changes, tmp_path / f"class {number}/a") for number in range(1000)]
    for number in range(1000):
        (tmp_path / f"run {number}").mkdir()
    assert all(is_unchanged() for is_unchanged in files)


def test_more_events_than_the_kernel_holds_outdate_everything(changes, tmp_path):
    is_unchanged = watched(changes, path := tmp_path / "a")
    most = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    with open(tmp_path / "b", "wb", 0) as first, open(tmp_path / "c", "wb", 0) as second:
        for _ in range(min(most, 1 << 17) // 2 + 1):  # By turns, since equal events are merged.
            first.write(b"x"), second.write(b"x")
    path.write_text("new")
    assert not is_unchanged()


def take_the_events():
    file_changes().poll()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_what_a_child_has_taken_from_the_queue_is_known_to_its_parent(changes, tmp_path, method):
    is_unchanged = watched(changes, path := tmp_path / "a")
    before = changes.poll()
    path.write_text("new")
    child = multiprocessing.get_context(method).Process(target=take_the_events)
    child.start()
    child.join()
    ended = time.monotonic_ns()
    assert child.exitcode == 0 and before < changes.poll() < ended and not is_unchanged()


def test_watches_are_given_back_when_none_is_left(tmp_path):
    with failing_inotify("inotify_add_watch", "ENOSPC", after=len(tmp_path.parts) + 1):
        changes = file_changes()
        is_unchanged = watched(changes, tmp_path / "a/file")
        assert is_unchanged()
        with pytest.warns(OnecopyWarning, match="no inotify watches are left") as caught:
            assert not any(watched(changes, tmp_path / name / "file")() for name in "bc")
    assert len(caught) == 1 and changes.is_blind and not is_unchanged()
    assert "inotify wd" not in Path(f"/proc/{os.getpid()}/fdinfo/{changes._events}").read_text()
