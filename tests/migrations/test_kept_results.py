"""What the second release kept with `once` and `read_file_list`, the same call finds and does not build."""

import importlib
import os
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import user_code as user
from support.cached_datasets import IMAGES, assert_found_whole, use
from support.stored import KEEP, described, files_read, no_second_copy

import onecopy

NAMES = "data/names.csv"


def once(target, *arguments, named=None, **options):
    return lambda: partial(onecopy.once(target, **options, **KEEP), *arguments, **(named or {}))


def given(make):
    return lambda: once(user.read_beside, NAMES, make())()


def decorated():
    return importlib.import_module("support.decorated")


def with_environment():
    os.environ["PHOTO_SIDE"] = "30"
    return once(user.read_by_environment, NAMES)()


def file_list(*paths, **options):
    return lambda: partial(onecopy.read_file_list, *paths, **options, **KEEP)


def draw(path):
    return user.read_lines(path), torch.rand(3)


def read_shared(path):
    return onecopy.share(user.read_tables(path)), onecopy.read_file_list(path)


# Each prepares a call, which reads a file if it builds.
CALLS = {
    "function": once(user.read_lines, NAMES),
    "Path and keyword": once(user.read_lines, Path(NAMES), named={"times": 40}),
    "version": once(user.read_lines, NAMES, version=("labels", 2), max_bytes="50MB"),
    "global and file in the code": once(user.read_names),
    "environment": with_environment,
    "importing a helper": once(user.read_with_late_import, NAMES),
    "generator": once(user.generate_lines, NAMES),
    "frozen draw": once(draw, NAMES, allow_random=True),
    "partial": once(partial(user.read_lines, times=40), NAMES),
    "lambda": once(lambda path: user.read_lines(path), NAMES),
    "library's function": once(pd.read_csv, NAMES),
    "library's compiled function": once(np.fromfile, NAMES, np.uint8),
    "every kind of value": once(user.read_tables, NAMES),
    "values that are shared already": once(read_shared, NAMES),
    "class": once(user.Lines, NAMES),
    "bound method": lambda: once(user.Lines(NAMES).again, 40)(),
    "class as an argument": once(user.read_as, NAMES, user.Settings),
    "object as an argument": once(user.read_as, NAMES, user.Settings(40)),
    "function as an argument": given(lambda: user.open_small),
    "transform as an argument": given(user.crop),
    "shared values as an argument": given(lambda: onecopy.share(user.read_tables(NAMES))),
    "fused transform as an argument": given(lambda: onecopy.fuse(user.crop())),
    "fused step as an argument": given(lambda: onecopy.fuse(user.crop().transforms[0])),
    "memoized function as an argument": given(lambda: onecopy.memoize(user.open_small)),
    "once function as an argument": given(lambda: onecopy.once(user.read_lines)),
    "our folder as an argument": given(IMAGES["pixels"]),
    "our classes as an argument": given(lambda: [onecopy.ImageFolder, onecopy.SharedList, onecopy.Loader]),
    "decorated function": lambda: partial(decorated().lines, NAMES),
    "decorated class": lambda: partial(decorated().Index, NAMES),
    "decorated method": lambda: partial(decorated().Catalog(NAMES).lines, 40),
    "list with numbers": file_list("data/numbers.txt"),
    "list with class names": file_list(NAMES),
    "list with a named column": file_list(NAMES, label_column="label"),
    "list with several columns": file_list("data/columns.csv", path_column=1, label_column=["day", "weight"]),
    "list with fractions": file_list("data/columns.csv", path_column="name", label_column="weight"),
    "list with a file of labels": file_list(NAMES, "data/numbers.txt", label_column=1),
}


def call(name):
    return observe(CALLS[name]())


def observe(build):
    with files_read() as loaded:
        result = build()
    return bool(loaded), described(result)


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_finds_the_result(name, project, second_release, today):
    was_built, result = second_release(call, name)
    assert was_built
    with no_second_copy(project):
        for _ in range(2):  # The first run may move the data.
            assert today(call, name) == (False, result)


def build_folder(path):
    return onecopy.ImageFolder("data/photos", size=32, version=Path(path).read_text(), **KEEP)


def build_folder_with_a_loader(path):
    return onecopy.ImageFolder("data/photos", loader=user.open_gray, version=Path(path).read_text(), **KEEP)


def build_archive(path):
    return onecopy.ImageFolder("data/photos.tar", version=Path(path).read_text(), **KEEP)


def build_cache(path):
    return onecopy.cache(user.Files(), "train", version=Path(path).read_text(), **KEEP)


def build_split_cache(path):
    return onecopy.cache(user.Masks(user.joint_crop()), "train", version=Path(path).read_text(), **KEEP)


def use_built(build):
    with files_read() as loaded:
        found = use(onecopy.once(build, **KEEP), "data/offset.txt")
    return "offset.txt" in loaded, found


@pytest.mark.parametrize(
    "build", [build_folder, build_folder_with_a_loader, build_archive, build_cache, build_split_cache]
)
def test_a_result_that_is_a_cached_dataset_finds_its_samples(build, project, second_release, today):
    was_built, written = second_release(use_built, build)
    assert was_built
    with no_second_copy(project):
        for _ in range(2):
            was_built, found = today(use_built, build)
            assert not was_built
            assert_found_whole(found, written)


PROGRAM = """
OPTIONS, ARGUMENT, GLOBAL_TIMES = {}, 30, 1

def build(path, times, default=1):
    with open(path) as file:
        return file.readlines() * sum([times, default, GLOBAL_TIMES, 1])
"""


def call_program():
    program = importlib.import_module("program")
    found = observe(once(program.build, NAMES, program.ARGUMENT, **program.OPTIONS)())
    return found, described(program.build(NAMES, program.ARGUMENT))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("program.py", "{}", '{"version": 2}'),
        ("program.py", "30", "31"),
        ("program.py", "30, 1", "30, 5"),
        ("program.py", "default=1", "default=5"),
        ("program.py", "TIMES, 1", "TIMES, 5"),
        (NAMES, "path,label", "file,class name"),
    ],
)
def test_an_edited_call_is_built_again(file, old, new, project, second_release, today):
    (project / "program.py").write_text(PROGRAM)
    second_release(call_program)
    text = (project / file).read_text()
    assert text.count(old) == 1
    (project / file).write_text(text.replace(old, new))
    found, expected = today(call_program)
    assert found == (True, expected)


def test_a_list_that_has_changed_is_read_again(project, second_release, today):
    second_release(call, "list with numbers")
    (project / "data/numbers.txt").write_text("a.jpg 7\n")
    assert today(call, "list with numbers") == (True, described([("a.jpg", 7)]))
