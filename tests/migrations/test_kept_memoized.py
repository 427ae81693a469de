"""What the second release kept with `memoize`, the same calls find, and no other call does."""

import importlib
import os
import shutil
import tarfile

import pytest
from support import photo
from support.memoized_functions import FUNCTIONS, UNSAVED_FUNCTIONS, call_all, paths
from support.stored import COUNT, KEEP, described, files_read, no_second_copy

import onecopy

ALL = FUNCTIONS | UNSAVED_FUNCTIONS


def use(name, step=1):
    function, calls = ALL[name](**KEEP)
    return call_all(function, calls[::step])


@pytest.mark.parametrize("name", ALL)
def test_the_same_calls_find_every_result(name, project, second_release, today):
    written = second_release(use, name)
    assert len(written["loaded"]) >= COUNT
    with no_second_copy(project):
        for _ in range(2):  # The first run may move the data.
            assert today(use, name) == {"cached": COUNT, "loaded": set(), "results": written["results"]}


def warm(name):
    function, calls = ALL[name](**KEEP)
    with files_read() as loaded:
        stats = function.warm([item for (item,) in calls], progress=False)
    return stats.cached, onecopy.stats(function).cached, len(loaded)


@pytest.mark.parametrize("name", ["OpenCV's", "plain", "method of an index", "decorated method"])
@pytest.mark.parametrize("step", [1, 3])
def test_warm_makes_only_the_calls_that_were_not_kept(name, step, second_release, today):
    second_release(use, name, step)
    assert today(warm, name) == (COUNT, COUNT, COUNT - COUNT // step)
    assert today(use, name)["loaded"] == set()


@pytest.mark.parametrize("name", ["OpenCV's", "method of an index"])
def test_what_warm_kept_is_found_by_runs_that_each_make_some_calls(name, second_release, today):
    second_release(warm, name)
    for step in (6, 3, 1):
        assert today(use, name, step)["loaded"] == set()


@pytest.mark.parametrize("name", ["plain", "method of an index"])
def test_only_a_file_that_has_changed_is_read_again(name, project, second_release, today):
    written = second_release(use, name)
    photo(99).save(project / "data/photos/class0/003.jpg")
    found = today(use, name)
    assert found["loaded"] == {"003.jpg"}
    assert [n for n in range(COUNT) if found["results"][n] != written["results"][n]] == [1]


def test_a_file_that_is_later_replaced_with_its_size_and_time_is_read_again(project, second_release, today):
    second_release(use, "pathlib's")
    assert today(use, "pathlib's")["loaded"] == set()
    before = (path := project / "data/photos/class0/003.jpg").stat()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert today(use, "pathlib's")["loaded"] == {"003.jpg"}


def read_member(path):
    archive, _, member = path.partition(".tar/")
    with tarfile.open(archive + ".tar") as tar:
        return tar.extractfile("./" + member).read()


def use_members():
    members = [(path.replace("photos/", "photos.tar/"),) for (path,) in paths()()]
    return call_all(onecopy.memoize(read_member, **KEEP), members)


@pytest.mark.parametrize("runs_before_the_change", [0, 2])
def test_members_are_found_until_their_archive_changes(
    runs_before_the_change, project, second_release, today
):
    from onecopy.memory.libc import birth_ns  # The release imports this file too.

    with open(project / "data/photos.tar") as file:
        if not birth_ns(file.fileno()):
            pytest.skip("needs a file system that notes when a file was made")
    written = second_release(use_members)
    for _ in range(runs_before_the_change):
        assert today(use_members) == {"cached": COUNT, "loaded": set(), "results": written["results"]}
    photo(99).save(project / "data/photos/class0/003.jpg")
    shutil.make_archive(project / "data/photos", "tar", project / "data/photos")
    found = today(use_members)
    assert [n for n in range(COUNT) if found["results"][n] != written["results"][n]] == [1]


PROGRAM = """
from pathlib import Path
from support.user_code import open_array

OPTIONS, GLOBAL_SIDE = {}, 1

def helper():
    return 1

class Reader:
    class_side = 1

    def __init__(self):
        self.side, self.rank = 1, 0

    def read(self, path, default=1):
        from_file = int(Path("data/offset.txt").read_text())
        sides = [self.side, self.class_side, GLOBAL_SIDE, default, from_file, helper(), 1]
        return open_array(path, sum(sides))
"""


def use_program():
    program, calls = importlib.import_module("program"), paths()()
    read = program.Reader().read
    found = call_all(onecopy.memoize(read, **program.OPTIONS, **KEEP), calls)
    return found, [described(read(*arguments)) for arguments in calls]


@pytest.fixture
def after_edit(project, second_release, today):
    def run(old, new, file="program.py"):
        (project / "program.py").write_text(PROGRAM)
        second_release(use_program)
        text = (project / file).read_text()
        assert text.count(old) == 1
        (project / file).write_text(text.replace(old, new))
        return today(use_program)

    return run


@pytest.mark.parametrize(
    "edit",
    [
        ("{}", '{"version": 2}'),
        ("{}, 1", "{}, 5"),
        ("return 1", "return 5"),
        ("class_side = 1", "class_side = 5"),
        ("1, 0", "5, 0"),
        ("default=1", "default=5"),
        ("helper(), 1", "helper(), 5"),
        ("3", "15", "data/offset.txt"),
    ],
    ids=lambda edit: edit[1],
)
def test_an_edited_function_is_not_served_the_kept_results(edit, after_edit):
    found, expected = after_edit(*edit)
    assert len(found["loaded"] - {"offset.txt"}) == COUNT
    assert found["results"] == expected


@pytest.mark.parametrize(("old", "new"), [("1, 0", "1, 3"), ("def helper", "# A comment.\ndef helper")])
def test_an_edit_that_no_call_depends_on_finds_the_kept_results(old, new, after_edit):
    found, expected = after_edit(old, new)
    assert found == {"cached": COUNT, "loaded": set(), "results": expected}


def use_instances(sides):
    found = {}
    for side in sides:
        mosaics = importlib.import_module("support.decorated").Mosaics()
        mosaics.side = side
        calls = call_all(mosaics.by_index, [(index,) for index in range(COUNT)])
        found[side] = len(calls["loaded"]), calls["results"]
    return found


def test_instances_under_one_decorated_method_each_find_their_own(second_release, today):
    written = second_release(use_instances, [10, 11])
    for side in (11, 10):
        assert today(use_instances, [side]) == {side: (0, written[side][1])}
