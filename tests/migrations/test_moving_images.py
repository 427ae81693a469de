"""The harder ways of an image cache of format 1 into a keyed store, also by way of the second release."""

import os
import sys

import pytest
from support import photo
from support import user_code as user
from support.cached_datasets import ROOT, assert_found_whole, rows, use
from support.stored import COUNT, KEEP, load, samples_of
from torch.utils.data import DataLoader
from torchvision import datasets

import onecopy

PRELUDE = """
import onecopy, torch
from support import user_code as user
from support.cached_datasets import ROOT, rows
from support.stored import KEEP
"""
UNPROBED = "class0/003.jpg"


@pytest.fixture
def first_release(run_first_release, project):
    return lambda code: run_first_release(PRELUDE + code, cwd=project)


def kept_files(project):
    return sorted(project.glob("kept/*/*.kept"))


def labelled_rows():
    return [(path, int(path[5])) for path, _ in rows()]


def use_list():
    return use(onecopy.ImageList, labelled_rows(), ROOT, **KEEP)


def use_folder(**options):
    return use(onecopy.ImageFolder, ROOT, **options, **KEEP)


def stock_samples(loader=user.open_rgb):
    return samples_of(datasets.ImageFolder(ROOT, loader=loader))


@pytest.fixture
def moved_by_the_second_release(first_release, second_release):
    first_release("list(onecopy.ImageList([(p, int(p[5])) for p, _ in rows()], ROOT, **KEEP))")
    written = second_release(use_list)
    assert not written["loaded"]
    return written


def use_list_and_tell():
    return use_list(), "onecopy.migrations.time_stamps" in sys.modules


def test_time_stamps_serve_and_are_replaced_once(moved_by_the_second_release, today):
    for is_first_run in (True, False):
        found, has_migrated = today(use_list_and_tell)
        assert_found_whole(found, moved_by_the_second_release)
        assert has_migrated == is_first_run


@pytest.mark.parametrize("age", ["newer", "older"])
def test_a_time_stamp_does_not_serve_a_changed_file(age, moved_by_the_second_release, project, today):
    photo(99).save(project / ROOT / UNPROBED)
    if age == "older":
        os.utime(project / ROOT / UNPROBED, (1, 1))
    found = today(use_list)
    assert (found["loaded"], found["samples"]) == ({"003.jpg"}, today(stock_samples))


def use_rows(listed):
    return use(onecopy.ImageList, listed, ROOT, **KEEP)


def test_a_time_stamp_outlasts_the_absence_of_its_file(moved_by_the_second_release, project, today):
    listed = today(labelled_rows)
    (project / ROOT / "class1").rename(project / "away")
    assert_found_whole(today(use_rows, listed), moved_by_the_second_release)
    (project / "away").rename(project / ROOT / "class1")
    assert_found_whole(today(use_rows, listed), moved_by_the_second_release)


def use_first_class():
    return use_folder(is_valid_file=lambda path: "class0" in path, allow_empty=True)


def test_a_folder_neither_trusts_time_stamps_nor_removes_them(moved_by_the_second_release, today):
    assert len(today(use_first_class)["loaded"]) == COUNT // 3
    assert_found_whole(today(use_list), moved_by_the_second_release)


def test_a_list_that_is_loaded_away_from_its_data_loses_nothing(first_release, project, today):
    first_release("list(saved := onecopy.ImageList(rows(), ROOT, **KEEP)); torch.save(saved, 'saved.pt')")
    saved = (project / "saved.pt").read_bytes()
    (project / ROOT).rename(project / "away")
    written = today(use, load)
    (project / "away").rename(project / ROOT)
    (project / "saved.pt").write_bytes(saved)
    assert_found_whole(today(use, load), written)
    assert not written["missing"] and len(kept_files(project)) == 1


def fill_unmoved(loader):
    dataset = onecopy.ImageFolder(ROOT, loader=loader, max_bytes=1000, **KEEP).with_transform(None)
    return use(lambda: dataset), len(list(DataLoader(dataset, None, num_workers=1)))


def test_a_loaders_cache_with_no_room_to_move_is_used_as_it_is(first_release, project, today):
    first_release("list(onecopy.ImageFolder(ROOT, loader=user.open_gray, **KEEP))")
    before = kept_files(project)
    found, count = today(fill_unmoved, user.open_gray)
    assert_found_whole(found, {"samples": today(stock_samples, user.open_gray)})
    assert (kept_files(project), count) == (before, COUNT)


def test_only_caches_of_changed_files_are_removed(first_release, project, today):
    def keep(options):
        before = kept_files(project)
        first_release(f"list(onecopy.ImageFolder(ROOT, {options} allow_empty=True, **KEEP))")
        return set(kept_files(project)).difference(before).pop()

    whole, part = keep(""), keep("is_valid_file=lambda path: 'class1' in path,")
    today(open_first_class)
    assert whole.exists() and part.exists()
    photo(99).save(project / ROOT / UNPROBED)
    today(open_first_class)
    assert not whole.exists() and part.exists()


def open_first_class():
    onecopy.ImageFolder(ROOT, is_valid_file=lambda path: "class0" in path, allow_empty=True, **KEEP)
