"""What the second release kept with `cache`, the same call finds whole, and no other call does."""

import importlib

import pytest
from support import user_code as user
from support.cached_datasets import CACHES, LIBRARY_CACHES, assert_found_whole, count_sources, use
from support.stored import COUNT, KEEP, no_second_copy, samples_of

import onecopy


def use_cache(name):
    return use((CACHES | LIBRARY_CACHES)[name], **KEEP)


@pytest.mark.parametrize("name", CACHES)
def test_the_same_call_finds_every_sample(name, project, second_release, today):
    written = second_release(use_cache, name)
    assert written["missing"] and written["loaded"]
    with no_second_copy(project):
        for _ in range(2):  # The first run may move the data.
            assert_found_whole(today(use_cache, name), written, sources=count_sources(name))


def use_libraries():
    return [use_cache(name) for name in LIBRARY_CACHES]


def test_the_same_call_finds_the_samples_of_other_libraries_datasets(project, second_release, today):
    written = second_release(use_libraries)
    with no_second_copy(project):
        for found, expected in zip(today(use_libraries), written, strict=True):
            assert_found_whole(found, expected)


def read_some():
    dataset = onecopy.cache(user.Files(user.crop()), "train", **KEEP)
    for index in range(0, COUNT, 3):
        dataset[index]
    return samples_of(user.Files(user.crop()))


def test_a_part_that_was_kept_is_completed(project, second_release, today):
    expected = second_release(read_some)
    found = today(use_cache, "split at the first element")
    assert found["missing"] == len(found["loaded"]) == COUNT - COUNT // 3
    assert found["samples"] == expected
    assert_found_whole(today(use_cache, "split at the first element"), found)


# Each setting bears on sample 1 alone, which is no probe.
PROGRAM = """
from support.stored import photo_paths
from support.user_code import open_array
from torchvision import transforms as T

NAME, OPTIONS, GLOBAL_SIDE = "train", {}, 1

def helper():
    return 1

class Source:
    class_side = 1

    def __init__(self):
        self.paths, self.side, self.rank = photo_paths(), 1, 0
        self.transform = T.Compose([T.ToPILImage(), T.Resize(20), T.RandomCrop(8)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        sides = [self.side, self.class_side, GLOBAL_SIDE, helper(), 1]
        return self.transform(open_array(self.paths[index], 16 + (index == 1) * sum(sides))), index
"""


def use_program():
    program = importlib.import_module("program")
    found = use(onecopy.cache, program.Source(), program.NAME, **program.OPTIONS, **KEEP)
    return found, samples_of(program.Source())


def test_a_source_that_loads_its_batches_itself_is_found(project, second_release, today):
    method = "    def __getitems__(self, batch): return [Source.__getitem__(self, i) for i in batch]"
    (project / "program.py").write_text(PROGRAM + method)
    written, _ = second_release(use_program)
    for _ in range(2):
        assert_found_whole(today(use_program)[0], written)


@pytest.fixture
def after_edit(project, second_release, today):
    def run(old, new):
        assert PROGRAM.count(old) == 1
        (project / "program.py").write_text(PROGRAM)
        second_release(use_program)
        (project / "program.py").write_text(PROGRAM.replace(old, new))
        return today(use_program)

    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"train"', '"validation"'),
        ("{}", '{"version": 2}'),
        ("{}, 1", "{}, 5"),
        ("return 1", "return 5"),
        ("class_side = 1", "class_side = 5"),
        ("photo_paths(), 1", "photo_paths(), 5"),
        ("helper(), 1", "helper(), 5"),
        ("Resize(20)", "Resize(25)"),
        ("self.paths[index]", "self.paths[index + (index == 1)]"),
    ],
)
def test_an_edited_source_is_not_served_the_kept_samples(old, new, after_edit):
    found, expected = after_edit(old, new)
    assert found["missing"] == COUNT
    assert found["samples"] == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [("1, 0", "1, 3"), ("RandomCrop(8)", "RandomCrop(12)"), ("def helper", "# A comment.\ndef helper")],
)
def test_an_edit_that_no_load_depends_on_finds_the_kept_samples(old, new, after_edit):
    found, expected = after_edit(old, new)
    assert_found_whole(found, {"samples": expected})


def use_sources(sides):
    return [use(onecopy.cache, user.Files(read=user.opener(side)), "train", **KEEP) for side in sides]


def test_two_sources_of_one_name_each_find_their_own(project, second_release, today):
    written = second_release(use_sources, [10, 11])
    with no_second_copy(project):
        for found, expected in zip(today(use_sources, [11, 10]), written[::-1], strict=True):
            assert_found_whole(found, expected)
